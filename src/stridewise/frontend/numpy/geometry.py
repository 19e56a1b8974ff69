"""Shapes and strides as NumPy would give them, learnt without touching any data.

NumPy answers most questions itself, on one of two kinds of stand-in. A *ghost* has an array's true
shape and strides, but elements of no size, so it can be sliced and never dereferenced. A *miniature*
is a real array of at most two elements an axis, whose strides rank as the original's do; what NumPy
makes of it has the dtype and the axis order of the true result, whatever the size.

Neither can have a dynamic axis, so `dynamic` works out the views of such arrays. A miniature stands for
every size, under guards.

An *order* lists axes from the slowest in memory to the fastest.
"""

from __future__ import annotations

import functools
import itertools
import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stridewise.errors import NeedsSize, Untraceable
from stridewise.ir import dtypes, sizes
from stridewise.ir.dtypes import DType
from stridewise.ir.graph import Alias
from stridewise.ir.interpret import array_view
from stridewise.ir.layout import Layout, Shape, dense_strides, overlapping_axis
from stridewise.ir.sizes import Size, hint

NumpyDType = np.dtype[Any]
NumpyArray = np.ndarray[Any, NumpyDType]
Order = tuple[int, ...]

_NOTHING = np.dtype("V0")
_ANCHOR = np.empty(0, _NOTHING)
memoised = functools.lru_cache(maxsize=2048)


class Unsupported(Untraceable):
    """Kernels can't do this operation, though NumPy can be called for it."""


@dataclass(frozen=True, eq=False)
class Blank:
    """An argument that has a layout, which may be symbolic, and no data."""

    alias: Alias
    may_overlap: bool = False  # With any other array.

    dtype = property(lambda self: self.alias.dtype)
    shape = property(lambda self: hint(self.alias.shape))


class Placeholder(mmap.mmap):
    """The memory of an array that only stands for a TensorSpec."""


def may_share_memory(a: NumpyArray | Blank, b: NumpyArray | Blank) -> bool:
    if isinstance(a, Blank) or isinstance(b, Blank):
        return any(isinstance(x, Blank) and x.may_overlap for x in (a, b))
    return np.may_share_memory(a, b)


def is_dynamic(alias: Alias) -> bool:
    return Size in map(type, (*alias.shape, *alias.strides, alias.offset))


@memoised
def element_type(dtype: NumpyDType) -> DType:
    known = dtypes.from_numpy(dtype)
    if known is None:
        raise Unsupported(f"it computes in {dtype}")
    return known


@memoised
def layout_of(alias: Alias) -> Layout:
    return Layout(
        element_type(alias.dtype), alias.shape, alias.strides, alias.offset, not alias.dtype.isnative
    )


def address_of(array: NumpyArray) -> int:
    return int(array.__array_interface__["data"][0])


def alias_of(array: NumpyArray | Blank, offset: int = 0) -> Alias:
    if isinstance(array, Blank):
        return array.alias
    return Alias(array.dtype, array.shape, array.strides, offset, array.flags.writeable)


@memoised
def dense_alias(dtype: NumpyDType, shape: Shape, order: Order | None = None) -> Alias:
    """A new array. NumPy gives an empty one strides of 0, which a sum over its empty axis goes by."""
    return Alias(dtype, shape, dense_strides(shape, dtype.itemsize * (0 not in shape), order), 0, True)


def significant_strides(array: Alias | NumpyArray) -> Shape:
    """The strides that locate elements: none of an empty array, and none of a unit axis."""
    return (
        ()
        if 0 in array.shape
        else tuple(s for n, s in zip(array.shape, array.strides, strict=True) if n != 1)
    )


@memoised
def may_overlap(alias: Alias) -> bool:
    return overlapping_axis(alias.shape, alias.strides, alias.dtype.itemsize) is not None


def is_gapless(alias: Alias) -> bool:
    """Whether the array is a transposed contiguous one."""
    return is_contiguous(alias, order_of(alias))


def byte_bounds(alias: Alias) -> tuple[int, int]:
    reaches = [(extent - 1) * stride for extent, stride in zip(alias.shape, alias.strides, strict=True)]
    low = alias.offset + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + alias.dtype.itemsize


def zeros_as(alias: Alias) -> NumpyArray:
    """A new, writeable array with these strides."""
    low, high = byte_bounds(alias._replace(offset=0)) if 0 not in alias.shape else (0, 0)
    return array_view(np.zeros(high - low + 1, np.uint8), alias._replace(offset=-low, writeable=True))


# Orders


def fortran_order(rank: int) -> Order:
    return tuple(reversed(range(rank)))


@memoised
def is_contiguous(alias: Alias, order: Order | None = None) -> bool:
    axes = zip(alias.shape, alias.strides, dense_alias(alias.dtype, alias.shape, order).strides, strict=True)
    return 0 in alias.shape or all(
        n == 1 or sizes.equal(found, dense, False) or sizes.equal(n, 1, False) for n, found, dense in axes
    )


def is_fortran(alias: Alias) -> bool:
    """Whether the array is contiguous in Fortran order only."""
    return is_contiguous(alias, fortran_order(len(alias.shape))) and not is_contiguous(alias)


def order_of(array: Alias | NumpyArray) -> Order:
    """A unit axis, whose stride equals its slower neighbour's, stays after that neighbour."""
    shape, strides = array.shape, _ranked(array.shape, array.strides)
    return tuple(sorted(range(len(shape)), key=lambda axis: (-abs(strides[axis]), shape[axis] == 1)))


def _ranked(shape: Shape, strides: Shape, may_grow: bool = False) -> Shape:
    """Plain ints for the strides, with guards under which NumPy orders the axes as it does for those."""
    if sizes.is_static(shape + strides):
        return strides
    steps = [abs(stride) for n, stride in zip(shape, strides, strict=True) if n != 1]
    falling = sorted(filter(None, steps), key=hint, reverse=True)
    for slow, fast in itertools.pairwise(falling):
        sizes.compare(slow, ">=", fast, False)
    # A unit axis has no say in the order. With one other axis, that matters only if the unit one grows.
    if (len(steps) > 2 or may_grow) and falling != list(filter(None, steps)):
        for extent in shape:
            sizes.equal(extent, 1, False)
    return hint(strides)  # type: ignore[no-any-return]


def order_letter(order: Any, default: str) -> str:
    if order is None:
        return default
    if not isinstance(order, str) or order.upper() not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    return order.upper()


def order_like(alias: Alias, letter: str = "K") -> Order | None:
    """The order of a copy. None is C order."""
    if letter == "K" and is_dynamic(alias):  # The same, without asking for contiguity.
        return order_of(alias)
    if letter == "C" or (letter != "F" and is_contiguous(alias)):
        return None
    if letter == "F" or is_fortran(alias):
        return fortran_order(len(alias.shape))
    return order_of(alias) if letter == "K" else None


# Ghosts


@memoised
def ghost(alias: Alias) -> NumpyArray:
    if is_dynamic(alias):
        raise NeedsSize
    return array_view(_ANCHOR, alias._replace(dtype=_NOTHING))


def alias_of_ghost(view: NumpyArray, dtype: NumpyDType, _origin: int = address_of(_ANCHOR)) -> Alias:
    return Alias(dtype, view.shape, view.strides, address_of(view) - _origin, view.flags.writeable)


# Shapes


def extent_of(number: int) -> int:
    """A size as a shape may hold it: a Size only where it is positive, and is not 1 in the traced call."""
    return 0 if number <= 0 else 1 if hint(number) == 1 and sizes.equal(number, 1) else number


def count_of(start: int, stop: int, step: int) -> int:
    """`len(range(start, stop, step))`."""
    reach = (stop - start) * (1 if step > 0 else -1)
    return extent_of(sizes.ceil_div(reach, abs(step))) if reach > 0 else 0


def _extents(shape: Any) -> Shape:
    return tuple(shape) if type(shape) in (tuple, list) else (shape,)


def checked_shape(shape: Any) -> Shape:
    """A shape, in any of its spellings."""
    extents = _extents(shape)
    if sizes.is_static(extents):
        return tuple(np.empty(shape, _NOTHING).shape)
    checked = checked_shape([n if sizes.is_static(n) else -(n < 0) for n in extents])
    return tuple(
        plain if sizes.is_static(n) else extent_of(n) for n, plain in zip(extents, checked, strict=True)
    )


def resolved_shape(shape: Any, size: int) -> Shape:
    """A shape of `size` elements, in which one extent may be left as -1."""
    extents = _extents(shape)
    if sizes.is_static((*extents, size)):
        return tuple(np.empty(size, _NOTHING).reshape(shape).shape)
    known = checked_shape([n for n in extents if n >= 0])
    resolved = known
    if len(known) == len(extents) - 1 and 0 not in known:
        place = [n >= 0 for n in extents].index(False)
        resolved = (*known[:place], extent_of(size // math.prod(known)), *known[place:])
    if len(resolved) < len(extents) or not sizes.equal(math.prod(resolved), size):
        raise ValueError(f"cannot reshape array of size {size} into shape {extents}")
    return resolved


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """`np.broadcast_shapes`. A dynamic axis stretches only in a trace in which it is 1."""
    if sizes.is_static(tuple(map(tuple, shapes))):
        return np.broadcast_shapes(*shapes)
    result = []
    for column in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        first, *others = sorted((n for n in column if n != 1), key=lambda n: len(repr(n))) or [1]
        if not all(sizes.equal(first, other) for other in others):
            listed = " ".join(map(str, shapes))
            raise ValueError(f"operands could not be broadcast together with shapes {listed}")
        result.append(first)
    return tuple(result[::-1])


# Miniatures


class Pattern(NamedTuple):
    """What a miniature keeps of an array."""

    dtype: NumpyDType
    shape: Shape
    ranks: Shape

    def miniature(self) -> NumpyArray:
        """An array of ones."""
        strides = tuple(rank * self.dtype.itemsize for rank in self.ranks)
        return array_view(
            np.ones(sum(self.ranks) + 1, self.dtype), Alias(self.dtype, self.shape, strides, 0, False)
        )


@memoised
def pattern_of(alias: Alias, may_grow: bool = False) -> Pattern:
    shape, strides = hint(alias.shape), _ranked(alias.shape, alias.strides, may_grow)
    steps = [abs(stride) * (extent != 1) for extent, stride in zip(shape, strides, strict=True)]
    ranking = sorted({0, *steps})
    return Pattern(alias.dtype, tuple(min(n, 2) for n in shape), tuple(map(ranking.index, steps)))


class Forecast(NamedTuple):
    dtype: NumpyDType
    order: Order
    is_scalar: bool


@memoised
def forecast(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Forecast:
    """What `function` returns, or raises, when each Pattern among its arguments is an array."""

    def realise(value: Any) -> Any:
        return value.miniature() if type(value) is Pattern else value

    result = function(*map(realise, args), **{name: realise(value) for name, value in kwargs.items()})
    return Forecast(result.dtype, order_of(result), not isinstance(result, np.ndarray))


def _allocate_beside(*operands: NumpyArray) -> NumpyArray:
    inputs: Any = [*operands, None]
    kinds: Any = [*(x.dtype for x in operands), np.uint8]
    return np.nditer(inputs, ["zerosize_ok"], op_dtypes=kinds).operands[-1]


@memoised
def broadcast(*operands: Alias) -> tuple[Shape, Order | None]:
    """The shape and order of a pointwise result."""
    shapes = dict.fromkeys(alias.shape for alias in operands if alias.shape)
    shape = broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
    if len(shape) < 2:
        return shape, None
    return shape, forecast(_allocate_beside, *map(pattern_of, operands)).order
