"""Where a tensor's elements lie in memory: `Layout` inside the compiler, `TensorSpec` for users."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from stridewise.errors import LayoutError
from stridewise.ir import dtypes
from stridewise.ir.dtypes import DType
from stridewise.ir.index import Index, dot, positions
from stridewise.ir.sizes import hint

Shape = tuple[int, ...]


def dense_strides(shape: Sequence[int], unit: int = 1, order: Sequence[int] | None = None) -> Shape:
    """The strides of a gapless array whose axes lie in `order`, slowest first; C order by default."""
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = unit
        unit *= max(shape[axis], 1)
    return tuple(strides)


def overlapping_axis(shape: Shape, strides: Shape, unit: int) -> int | None:
    """An axis that steps into the span of the faster axes, or None if the axes nest, so that no
    two elements can share an address."""
    if 0 in shape:
        return None
    span = unit
    for axis in sorted(range(len(shape)), key=lambda axis: abs(hint(strides[axis]))):
        if shape[axis] != 1:
            if abs(strides[axis]) < span:
                return axis
            span += abs(strides[axis]) * (shape[axis] - 1)
    return None


@dataclass(frozen=True, slots=True)
class Layout:
    """Strides and offset count bytes from an array's data pointer. No alignment is assumed."""

    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0
    swapped: bool = False

    @staticmethod
    def dense(dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> Layout:
        return Layout(dtype, shape, dense_strides(shape, dtype.size, order))

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return self.dtype.numpy.newbyteorder() if self.swapped else self.dtype.numpy

    @property
    def span(self) -> int:
        """Bytes from the lowest element to the end of the highest."""
        if 0 in self.shape:
            return 0
        address = self.address()
        return address.high - address.low + self.dtype.size

    @property
    def may_overlap(self) -> bool:
        return overlapping_axis(self.shape, self.strides, self.dtype.size) is not None

    def address(self, index: Sequence[Index] | None = None) -> Index:
        """The byte offset of the element at `index`; by default, as a map of the layout's own axes."""
        return dot(positions(self.shape) if index is None else index, self.strides, self.offset)

    def locate(self, address: Index) -> tuple[Index, ...]:
        """The inverse of `address`, at an element. Axes other than broadcast ones must nest."""
        index = [Index.of(0)] * len(self.shape)
        address -= self.address().low
        for axis in sorted(range(len(self.shape)), key=lambda axis: -abs(hint(self.strides[axis]))):
            stride, extent = self.strides[axis], self.shape[axis]
            if stride and extent not in (0, 1):
                steps = address // abs(stride)
                address -= steps * abs(stride)
                index[axis] = steps if stride > 0 else steps * -1 + (extent - 1)
        return tuple(index)


Extents = tuple[int | None, ...]


@dataclass(frozen=True, init=False)
class TensorSpec:
    """The shape, dtype and strides of an array, without its data. Strides count elements.

    None in the shape is a dynamic axis. A stride of None spans the next faster axis, whatever its extent.
    `order` lists the axes from slowest to fastest. By default, those with a stride of None are the slowest,
    in C order.
    """

    shape: Extents
    dtype: str
    strides: Extents
    order: tuple[int, ...] = field(repr=False)  # Empty unless a stride is None.

    def __init__(
        self,
        shape: Sequence[int | None],
        dtype: Any,
        strides: Sequence[int | None] | None = None,
        *,
        order: Sequence[int] | None = None,
    ) -> None:
        shape = _extents(shape)
        strides = (None,) * len(shape) if strides is None else _extents(strides)
        if any(extent is not None and extent < 0 for extent in shape):
            raise LayoutError(
                f"expected extents of 0 or more, or None for a dynamic axis, found shape {shape}"
            )
        if len(strides) != len(shape):
            raise LayoutError(f"expected one stride for each axis of shape {shape}, found {strides}")
        order = tuple(order) if order is not None and len(order) else None
        if order and sorted(order) != list(range(len(shape))):
            raise LayoutError(f"expected each axis of shape {shape} once in order, found {order}")
        dtype = dtypes.BF16.numpy if isinstance(dtype, str) and dtype == "bfloat16" else dtype
        known = dtypes.from_numpy(np.dtype(dtype))
        if known is None or not np.dtype(dtype).isnative:
            names = ", ".join(dtype.name for dtype in dtypes.ALL)
            raise LayoutError(f"expected one of {names} in native byte order, found {np.dtype(dtype)}")
        strides, order = _settled(shape, strides, order)
        self.__dict__.update(shape=shape, dtype=known.name, strides=strides, order=order)
        least = self.layout_at([1 if n is None else n for n in shape])
        reach = sum(abs(s) // known.size * n for s, n in zip(least.strides, least.shape, strict=True))
        if (math.prod(least.shape) + reach) >> 59:
            raise LayoutError(f"shape {shape} with strides {strides} does not fit in an address space")

    @property
    def is_dynamic(self) -> bool:
        return None in self.shape

    def layout_at(self, shape: Sequence[int]) -> Layout:
        """The layout for one shape, which may be symbolic."""
        dtype = dtypes.BY_NAME[self.dtype]
        strides = _spanning(self.shape, shape, self.strides, self.order)
        return Layout(dtype, tuple(shape), tuple(stride * dtype.size for stride in strides))

    @property
    def layout(self) -> Layout:
        if self.is_dynamic:
            raise LayoutError(f"expected a size for every axis, found shape {self.shape}")
        return self.layout_at(cast(Shape, self.shape))

    @property
    def broadcast_axes(self) -> tuple[int, ...]:
        """The axes whose stride is 0, and that are dynamic or longer than 1."""
        return tuple(axis for axis, n in enumerate(self.shape) if n not in (0, 1) and self.strides[axis] == 0)

    @property
    def has_broadcast(self) -> bool:
        return bool(self.broadcast_axes)

    @property
    def unexpanded_shape(self) -> Extents:
        """The shape with every broadcast axis set to 1."""
        return tuple(1 if axis in self.broadcast_axes else extent for axis, extent in enumerate(self.shape))

    @property
    def physical_order(self) -> tuple[int, ...]:
        """Broadcast and unit axes in place, and the others in the remaining places by falling stride."""
        stored = [axis for axis, extent in enumerate(self.unexpanded_shape) if extent != 1]
        strides = self.layout_at([2 if n is None else n for n in self.shape]).strides
        falling = iter(sorted(stored, key=lambda axis: -abs(strides[axis])))
        return tuple(next(falling) if axis in stored else axis for axis in range(len(self.shape)))

    @property
    def physical_shape(self) -> Extents:
        return tuple(self.unexpanded_shape[axis] for axis in self.physical_order)

    @property
    def is_dense(self) -> bool:
        """Whether the unexpanded array is a permutation of a gapless, forward one, at every size."""
        shape = self.unexpanded_shape
        expected, _ = _settled(shape, (None,) * len(shape), self.physical_order)
        return all(self.strides[axis] == expected[axis] for axis, n in enumerate(shape) if n not in (0, 1))

    def require_writable(self, name: str) -> None:
        """Raise LayoutError unless every element has an address of its own, at every size."""
        layout = self.layout_at([1 << 59 if n is None else n for n in self.shape])
        axis = overlapping_axis(layout.shape, layout.strides, layout.dtype.size)
        if axis is not None:
            fault = "is broadcast" if self.strides[axis] == 0 else "overlaps the faster axes"
            raise LayoutError(
                f"{name}: axis {axis} {fault} (shape {self.shape}, strides {self.strides}), so a kernel "
                "would write several elements to one address. Give each axis a stride that spans the "
                "faster ones, or leave the strides out."
            )


def _extents(numbers: Sequence[int | None]) -> Extents:
    return tuple(None if number is None else operator.index(number) for number in numbers)


def _spanning(declared: Extents, shape: Sequence[int], strides: Extents, order: Sequence[int]) -> Shape:
    """The strides, with each None replaced by the span of the next faster axis that takes up memory."""
    filled, span = [stride or 0 for stride in strides], 1
    for axis in reversed(order):
        if strides[axis] is None:
            filled[axis] = span
        if filled[axis] and declared[axis] not in (0, 1):
            span = abs(filled[axis]) * max(shape[axis], 1)
    return tuple(filled)


def _settled(shape: Extents, strides: Extents, order: Sequence[int] | None) -> tuple[Extents, Shape]:
    """The strides with None only where they vary, and the order that gives those."""
    if order is None:
        order = sorted(range(len(shape)), key=lambda k: -math.inf if (s := strides[k]) is None else -abs(s))
    small, large = (
        _spanning(shape, [size if n is None else n for n in shape], strides, order) for size in (2, 3)
    )
    settled = tuple(a if a == b else None for a, b in zip(small, large, strict=True))
    return settled, tuple(order) if None in settled else ()
