"""PyTorch's tensors as a program's arrays: read through DLPack, made over pooled storages."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from stridewise.errors import StridewiseError
from stridewise.ir import dtypes, sizes
from stridewise.ir.graph import Alias
from stridewise.ir.layout import Layout, Shape
from stridewise.runtime import pool
from stridewise.runtime.arrays import Arrays, GpuArrays, Recipe
from stridewise.runtime.native import capsule_words

TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
_DESCRIBE = 5  # The place of `dltensor_from_py_object_no_sync` in DLPack's exchange table.
_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads")
_SOFT_PAUSE = 1
_SMALLEST = 512 << 10  # malloc keeps smaller blocks well enough.
_ALWAYS_KEPT = 8 << 20
_HUGE = 4 << 20
_guards: Any = torch._C._dynamo.guards
_empty, _view = _guards._empty_strided_cpu, _guards._reinterpret_tensor
_use_count = torch._C._storage_Use_Count
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)
_Kept = tuple[int, int, Any, Any]  # A size and an address, an empty tensor over a storage, and that.


class StoragePool:
    """Remembers the storages of the latest large results, and reuses one once nothing else refers to it."""

    def __init__(self) -> None:
        self._storages: list[_Kept] = []  # By age.
        self._limit = pool.limit()

    @property
    def size(self) -> int:
        return sum(kept[0] for kept in self._storages)

    def empty(self, shape: Shape, strides: Shape, dtype: torch.dtype, size: int) -> Any:
        if size < _SMALLEST:
            return _empty(shape, strides, dtype)
        # Other threads find the pool empty meanwhile. A lock could be left held by a fork or by Ctrl-C.
        storages, self._storages = self._storages, []
        try:
            for position in reversed(range(len(storages))):
                if storages[position][0] == size and self._is_free(storages[position]):
                    kept = storages.pop(position)
                    if kept[2].dtype is not dtype:
                        kept = _keep(_empty((0,), (1,), dtype).set_(kept[-1]))
                    storages.append(kept)
                    return _view(kept[2], shape, strides, 0)
            try:
                tensor = _empty(shape, strides, dtype)
            except RuntimeError:  # What is kept here may be all that stands in the way.
                storages.clear()
                tensor = _empty(shape, strides, dtype)
            return self._remember(storages, tensor, size) if size <= self._limit else tensor
        finally:
            self._storages = storages

    @staticmethod
    def _is_free(kept: _Kept) -> bool:
        """No other tensor uses it, nobody holds the storage object, and it is still the memory we made."""
        if _use_count(kept[-1]._cdata) > 2 or _references(kept) > _POOL_REFERENCES:
            return False
        size, address, _, storage = kept
        return bool(storage.data_ptr() == address and storage.nbytes() == size and storage.resizable())

    def _remember(self, storages: list[_Kept], tensor: Any, size: int) -> Any:
        room = min(max(_ALWAYS_KEPT, 3 * size), self._limit) - size
        while sum(kept[0] for kept in storages) > room:
            del storages[0]
        address = tensor.data_ptr()
        if size >= _HUGE and hasattr(mmap, "MADV_HUGEPAGE"):
            _madvise(address & -mmap.PAGESIZE, size, mmap.MADV_HUGEPAGE)
        storages.append(_keep(tensor))
        return tensor


def _references(kept: _Kept) -> int:
    """Counted inside the tuple, since what an argument or a variable adds depends on Python's version."""
    return sys.getrefcount(kept[-1])


def _keep(tensor: torch.Tensor) -> _Kept:
    storage = tensor.untyped_storage()
    return storage.nbytes(), storage.data_ptr(), _view(tensor, (0,), (1,), 0), storage


_POOL_REFERENCES = _references(_keep(_empty((1,), (1,), torch.uint8)))


class Tensors(Arrays):
    def __init__(self) -> None:
        self.pool = StoragePool()
        exchange = capsule_words(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
        if (major := ctypes.c_uint32.from_buffer(exchange.contents).value) != 1:  # It fixes the layout.
            raise StridewiseError(
                f"expected PyTorch to offer version 1 of DLPack, found {major}. Update Stridewise."
            )
        self.input_kind = exchange[_DESCRIBE]

    @functools.cached_property
    def openmp(self) -> tuple[int, ...]:  # type: ignore[override]
        """PyTorch's threads spin between its own ops, so a second pool would fight them for the cores."""
        library = ctypes.CDLL(torch._C.__file__)
        if pause := getattr(library, "omp_pause_resource_all", None):
            # Otherwise a child would wait for ever for the threads that its parent had.
            os.register_at_fork(before=functools.partial(pause, _SOFT_PAUSE))
        found = [getattr(library, name, None) for name in _OPENMP]
        return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found)  # type: ignore[arg-type]

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def new(self, layout: Layout) -> Recipe:
        if sizes.is_static(size := layout.span) and size < _SMALLEST:
            return _empty, _described(layout)
        return self.pool.empty, (*_described(layout), size)

    def view(self, alias: Alias) -> Recipe:
        size = alias.dtype.itemsize
        return _view, (alias.shape, tuple(stride // size for stride in alias.strides), alias.offset // size)


class CudaTensors(Tensors, GpuArrays):
    """PyTorch's allocator orders reuse by stream, and knows about CUDA graphs, so nothing is pooled here."""

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self.ordinal, self.hip_library = ordinal, torch._C.__file__ if torch.version.hip else None

    def new(self, layout: Layout) -> Recipe:
        return _guards._empty_strided_cuda, _described(layout)

    def stream(self) -> Recipe:
        return torch._C._cuda_getCurrentRawStream, (self.ordinal,)

    def devices(self) -> tuple[int, Callable[[], int], Callable[[int], Any]]:
        return torch.cuda.device_count(), torch._C._cuda_getDevice, torch.cuda.device


def _described(layout: Layout) -> tuple[Shape, Shape, torch.dtype]:
    strides = tuple(stride // layout.dtype.size for stride in layout.strides)
    return layout.shape, strides, TORCH_DTYPES[layout.dtype]


@functools.cache
def tensors_on(device: torch.device) -> Tensors:
    if device.type == "cpu":
        return Tensors()
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return CudaTensors(device.index)
