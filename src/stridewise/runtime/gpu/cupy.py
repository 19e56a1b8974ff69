"""CuPy's arrays as a program's arrays. Their memory comes from CuPy's current allocator."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from stridewise.ir.graph import Alias
from stridewise.ir.layout import Layout, dense_strides
from stridewise.runtime.arrays import GpuArrays, Recipe
from stridewise.runtime.entry import InputKind


class CupyArrays(GpuArrays):
    input_kind, operand = InputKind.INTEGER, "{}.data.ptr"

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self._cupy = ordinal, sys.modules["cupy"]
        if (bindings := sys.modules.get("cupy_backends.cuda.api.runtime")) and bindings.is_hip:
            self.hip_library = bindings.__file__

    @property
    def signature(self) -> Callable[..., Any]:
        return lambda *arrays: [(type(x), x.dtype, x.shape, x.strides, x.data.device_id) for x in arrays]

    @property
    def overlaps(self) -> Callable[..., Any]:
        return lambda array, *others: any(map(functools.partial(self._cupy.may_share_memory, array), others))

    def new(self, layout: Layout) -> Recipe:
        ndarray, alloc, dtype = self._cupy.ndarray, self._cupy.cuda.alloc, layout.dtype.numpy
        if layout.strides == dense_strides(layout.shape, layout.dtype.size):
            return ndarray, (layout.shape, dtype)
        return lambda shape, strides, size: ndarray(shape, dtype, alloc(size), strides), (
            layout.shape,
            layout.strides,
            layout.span,
        )

    def view(self, alias: Alias) -> Recipe:
        ndarray, dtype = self._cupy.ndarray, alias.dtype
        return lambda base, shape, strides, at: ndarray(shape, dtype, base.data + at, strides), alias[1:4]

    def stream(self) -> Recipe:
        current = self._cupy.cuda.get_current_stream
        return lambda: current().ptr, ()

    def devices(self) -> tuple[int, Callable[[], int], Callable[[int], Any]]:
        cuda = self._cupy.cuda
        return cuda.runtime.getDeviceCount(), cuda.runtime.getDevice, cuda.Device
