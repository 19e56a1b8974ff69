"""Which array library a call's arguments belong to. None is imported here that the caller has not."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stridewise.errors import DeviceError
from stridewise.frontend.capture.library import Library, Session
from stridewise.frontend.capture.session import Trace
from stridewise.frontend.numpy import NumpyTracing
from stridewise.frontend.numpy.calls import Dialect, NumpyCallee
from stridewise.frontend.products import Products
from stridewise.ir.graph import Alias, Callee
from stridewise.runtime.arrays import NDARRAYS, Arrays

Tracer = Callable[[Callable[[Session], Library]], Trace]
"""Traces one call with a library."""


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_cupy(value: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and type(value) is cupy.ndarray


def is_foreign(value: Any) -> bool:
    """Whether it is an array whose layout the native signature can't read."""
    return is_tensor(value) or is_cupy(value)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_foreign(value)


def is_plain_array(value: Any) -> bool:
    """Whether it is an array of no subclass with a meaning of its own, and its strides say where it lies."""
    if is_tensor(value):
        torch = sys.modules["torch"]
        is_strided = value.layout is torch.strided and not value.is_nested
        return is_strided and type(value) in (torch.Tensor, torch.nn.Parameter)
    return type(value) in (np.ndarray, np.memmap) or is_cupy(value)


def layout_of(array: Any) -> Alias:
    """Of any library's array."""
    if is_tensor(array):
        from stridewise.pytorch import hosting

        return hosting.layout_of(array)
    return Alias(array.dtype, array.shape, array.strides, 0, is_cupy(array) or array.flags.writeable)


def foreign_signature(array: Any) -> tuple[Any, ...]:
    """What the native signature would hold, and the device."""
    if is_tensor(array):
        return array.dtype, array.shape, array.stride(), array.device
    return layout_of(array), array.data.device_id if is_cupy(array) else None


def place_of(array: Any) -> str:
    if is_tensor(array):
        return f"tensors on {array.device}"
    return f"CuPy arrays on cuda:{array.data.device_id}" if is_cupy(array) else "NumPy arrays"


@dataclass(frozen=True, eq=False)
class Host:
    """The library and device of a call's arrays, for a graph that was traced on others."""

    arrays: Arrays
    dialect: Dialect

    @property
    def overlaps(self) -> Callable[..., Any]:
        return self.arrays.overlaps

    def callee(self, callee: Callee) -> Callee:
        if type(self.dialect) is Dialect or not isinstance(callee, NumpyCallee):
            return callee
        return replace(callee, function=callee.call.bind(callee.name, self.dialect))

    def placed(self, constant: Any) -> Any:
        on_device = getattr(self.arrays, "on_device", lambda function: function)
        return on_device(self.dialect.placed)(constant)

    def wrapped(self, run: Callable[..., Any], written: Sequence[int]) -> Callable[..., Any]:
        """A linked program, with whatever the library needs around each call."""
        return run


class _TensorHost(Host):
    @property
    def overlaps(self) -> Callable[..., Any]:
        from stridewise.pytorch import hosting

        return hosting.overlaps

    def wrapped(self, run: Callable[..., Any], written: Sequence[int]) -> Callable[..., Any]:
        from stridewise.pytorch import hosting

        return hosting.wrapped(run, written)


NUMPY = Host(NDARRAYS, Dialect())


def host_of(arrays: Sequence[Any], device: str | None) -> Host:
    """For a call of a graph that was traced on NumPy's arrays, or on tensors on a `device`."""
    if device:
        for array in arrays:  # A number comes as a tensor with no axes, in host memory.
            if place_of(array) != f"tensors on {device}" and not (
                is_tensor(array) and not array.ndim and array.is_cpu
            ):
                raise DeviceError(
                    f"expected tensors on {device}, as the program was compiled for, found {place_of(array)}"
                )
        return tensor_host(sys.modules["torch"].device(device))
    places = list(dict.fromkeys(map(place_of, arrays)))
    if len(places) > 1:
        raise DeviceError(
            f"expected arrays of one library on one device, found {' and '.join(places)}. An array that the "
            "function captures counts too, until the program is saved and loaded."
        )
    if arrays and is_tensor(arrays[0]):
        return tensor_host(arrays[0].device)
    return (
        _cupy_host(sys.modules["cupy"], arrays[0].data.device_id) if arrays and is_cupy(arrays[0]) else NUMPY
    )


@functools.cache
def tensor_host(device: Any) -> Host:
    from stridewise.pytorch.hosting import TensorDialect
    from stridewise.runtime.tensors import tensors_on

    if device.type not in ("cpu", "cuda"):
        raise DeviceError(f"expected tensors on the CPU or a GPU, found them on {device}")
    return _TensorHost(tensors_on(device), TensorDialect(device))


@functools.cache
def _cupy_host(cupy: Any, ordinal: int) -> Host:
    from stridewise.frontend.numpy.cupy import CupyDialect
    from stridewise.runtime.gpu.cupy import CupyArrays

    return Host(CupyArrays(ordinal), CupyDialect())


def trace_arrays(trace: Tracer, values: Sequence[Any], products: Products) -> tuple[Trace, Arrays]:
    """Trace a call on NumPy's or CuPy's arrays."""
    ordinals = {value.data.device_id for value in values if is_cupy(value)}
    if not ordinals:
        return trace(lambda session: NumpyTracing(session, products)), NDARRAYS
    from stridewise.frontend.numpy.cupy import CupyTracing
    from stridewise.runtime.gpu.cupy import CupyArrays

    places = [f"cuda:{ordinal}" for ordinal in sorted(ordinals)]
    places += ["the host"] * any(isinstance(value, np.ndarray) for value in values)
    if len(places) > 1:
        raise DeviceError(
            f"expected all arrays on one device, found them on {' and '.join(places)}. Move them with "
            "cupy.asarray."
        )
    arrays = CupyArrays(ordinals.pop())
    return arrays.on_device(trace)(lambda session: CupyTracing(session, products)), arrays
