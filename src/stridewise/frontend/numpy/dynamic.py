"""Views whose shapes or strides may be symbolic. Where nothing is, NumPy makes them of a ghost.

Every comparison that involves a Size becomes a guard, so each answer is NumPy's wherever the guards hold.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from stridewise.frontend.numpy.geometry import (
    alias_of_ghost,
    broadcast_shapes,
    checked_shape,
    count_of,
    dense_alias,
    extent_of,
    ghost,
    is_dynamic,
)
from stridewise.ir import sizes
from stridewise.ir.graph import Alias
from stridewise.ir.layout import Shape
from stridewise.ir.sizes import Size, hint


def _with_axes(alias: Alias, axes: list[tuple[int, int]], shift: int = 0) -> Alias:
    """A view with these extents and strides."""
    shape, strides = zip(*axes, strict=True) if axes else ((), ())
    return alias._replace(shape=shape, strides=strides, offset=alias.offset + shift)


def _axes(alias: Alias) -> list[tuple[int, int]]:
    return list(zip(alias.shape, alias.strides, strict=True))


def _number(value: Any) -> int:
    return value if type(value) is Size else operator.index(value)  # type: ignore[return-value]


# Subscripts


def subscripted(alias: Alias, key: tuple[Any, ...]) -> Alias:
    """The view for a key of ints, slices and new axes, with one ellipsis."""
    parts = [p for k in key for p in ((k.start, k.stop, k.step) if type(k) is slice else (k,))]
    if not is_dynamic(alias) and Size not in map(type, parts):
        return alias_of_ghost(ghost(alias)[key], alias.dtype)
    np.empty((1,) * len(alias.shape))[tuple(map(_harmless, key))]  # NumPy's errors for a malformed key.
    skipped = len(alias.shape) - sum(item is not None and item is not ... for item in key)
    source, axes, shift = iter(enumerate(_axes(alias))), [], 0
    for item in (each for k in key for each in ([slice(None)] * skipped if k is ... else [k])):
        if item is None:
            axes.append((1, 0))
            continue
        axis, (extent, stride) = next(source)
        if type(item) is slice:
            start, count, step = _sliced(extent, item)
            axes.append((count, stride * step))
        elif not 0 <= (start := item + extent if item < 0 else item) < extent:
            raise IndexError(f"index {item} is out of bounds for axis {axis} with size {extent}")
        shift += start * stride
    return _with_axes(alias, axes, shift)


def _harmless(item: Any) -> Any:
    return item if item is None or item is ... else slice(None)


def _sliced(extent: int, cut: slice) -> tuple[int, int, int]:
    """The first index, the count and the step."""
    step = 1 if cut.step is None else _number(cut.step)
    if sizes.compare(step, "==", 0):
        raise ValueError("slice step cannot be zero")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        bound = _number(bound)
        return max(bound + extent, low) if bound < 0 else min(bound, high)

    start, stop = clamped(cut.start, low if step > 0 else high), clamped(cut.stop, high if step > 0 else low)
    count = count_of(start, stop, step)
    return (start, count, step) if count else (0, 0, 1)


# Reshapes


def reshaped(alias: Alias, shape: Shape, letter: str) -> Alias:
    """The view of another shape, counting in C or F order. Raises ValueError where that takes a copy."""
    if not is_dynamic(alias) and sizes.is_static(shape):
        return alias_of_ghost(ghost(alias).reshape(shape, order=letter, copy=False), alias.dtype)  # type: ignore[call-overload]
    if letter == "K":
        raise ValueError("order 'K' is not permitted for reshaping")
    if 0 in shape:
        return alias._replace(shape=shape, strides=dense_alias(alias.dtype, shape).strides)
    fastest_first = slice(None, None, 1 if letter == "F" else -1)
    old, new = [axis for axis in _axes(alias)[fastest_first] if axis[0] != 1], shape[fastest_first]
    strides: list[int] = []
    while old:
        strides += _reshaped_run(old, new[len(strides) :])
    strides += [strides[-1] * new[len(strides) - 1] if strides else alias.dtype.itemsize] * (
        len(new) - len(strides)
    )
    return alias._replace(shape=shape, strides=tuple(strides[fastest_first]))


def _reshaped_run(old: list[tuple[int, int]], new: Shape) -> list[int]:
    """Take the fewest old axes that hold as many elements as some new ones, and give the strides of those."""
    boundaries = list(itertools.accumulate(new, operator.mul, initial=1))
    run = [old.pop(0)]
    held, step = run[0]
    while hint(held) not in hint(tuple(boundaries)):
        run.append(old.pop(0))
        if not sizes.equal(run[-1][1], step * held, False):
            for a, b in [*((extent, 1) for extent, _ in run), *((held, boundary) for boundary in boundaries)]:
                sizes.equal(a, b, False)  # Where one of these is equal, a view may do after all.
            raise ValueError("Unable to avoid creating a copy while reshaping.")
        held *= run[-1][0]
    count = hint(tuple(boundaries)).index(hint(held))
    sizes.equal(held, boundaries[count])
    return [step * boundary for boundary in boundaries[:count]]


# NumPy's functions that give views


def viewed(function: Any, alias: Alias, /, *args: Any, **kwargs: Any) -> Any:
    """What a function makes of an array: an Alias, or a list of them. The same Alias is the same array."""
    if function.__name__ == "squeeze" and not any(x is not None for x in (*args, *kwargs.values())):
        for extent in alias.shape:
            sizes.equal(extent, 1)
    if function.__name__ in _VIEWS:
        return _VIEWS[function.__name__](alias, *args, **kwargs)
    return _rearranged(lambda array: function(array, *args, **kwargs), alias)


def _rearranged(function: Callable[[Any], Any], alias: Alias) -> Alias:
    """For a function that moves, reverses, adds and drops whole axes. On a ghost, each stride names one."""
    shape = tuple(1 if n == 1 else 2 for n in alias.shape)
    source = ghost(alias._replace(shape=shape, strides=tuple(1 << k for k in range(len(shape))), offset=0))
    view, axes, shift = function(source), [], 0
    if view is source:
        return alias
    for count, code in zip(view.shape, view.strides, strict=True):
        extent, stride = _axes(alias)[abs(code).bit_length() - 1] if count > 1 else (1, 0)
        axes.append((extent, stride if code > 0 else -stride))
        shift += (extent - 1) * stride if code < 0 and extent else 0
    return _with_axes(alias, axes, shift)


def _broadcast_to(alias: Alias, shape: Any, subok: bool = False) -> Alias:
    shape = checked_shape(shape)
    if not sizes.same_shape(broadcast_shapes(shape, alias.shape), shape):
        raise ValueError(f"an array of shape {alias.shape} can't be broadcast to {shape}")
    strides = [0] * (len(shape) - len(alias.shape)) + [0 if n == 1 else s for n, s in _axes(alias)]
    return alias._replace(shape=shape, strides=tuple(strides), writeable=False)


def _diagonal(alias: Alias, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Alias:
    axes, offset = _axes(alias), _number(offset)
    chosen = normalize_axis_tuple((axis1, axis2), len(axes))
    (rows, down), (columns, across) = (axes[axis] for axis in chosen)
    row, column = (0, offset) if offset >= 0 else (-offset, 0)
    count = extent_of(min(rows - row, columns - column))
    others = [each for axis, each in enumerate(axes) if axis not in chosen]
    view = _with_axes(alias, [*others, (count, down + across)], row * down + column * across if count else 0)
    return view._replace(writeable=False)


def _array_split(alias: Alias, indices_or_sections: Any, axis: int = 0, evenly: bool = False) -> list[Alias]:
    axis = normalize_axis_index(axis, len(alias.shape))
    if isinstance(indices_or_sections, (list, tuple, np.ndarray)):
        cuts = [0, *indices_or_sections, None]
    elif (sections := operator.index(indices_or_sections)) <= 0:
        raise ValueError("number sections must be larger than 0.")
    else:
        each, extra = divmod(alias.shape[axis], sections)
        if evenly and not sizes.equal(extra, 0):
            raise ValueError("array split does not result in an equal division")
        cuts = [k * each + (0 if evenly else min(k, extra)) for k in range(sections + 1)]
    return [
        subscripted(alias, (*[slice(None)] * axis, slice(*pair), ...)) for pair in itertools.pairwise(cuts)
    ]


def _sliding_windows(
    alias: Alias, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Alias:
    axes, windows = _axes(alias), checked_shape(window_shape)
    chosen = range(len(axes)) if axis is None else normalize_axis_tuple(axis, len(axes), allow_duplicate=True)
    for number, window in zip(chosen, windows, strict=True):
        extent, stride = axes[number]
        if extent < window:
            raise ValueError("window shape cannot be larger than input array shape")
        axes[number] = extent_of(extent - window + 1), stride
        axes.append((window, stride))
    return _with_axes(alias, axes)._replace(writeable=alias.writeable and writeable)


def _as_strided(
    alias: Alias, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True
) -> Alias:
    shape = alias.shape if shape is None else checked_shape(shape)
    strides = alias.strides if strides is None else map(_number, strides)
    view = _with_axes(alias, list(zip(shape, strides, strict=True)))
    return view._replace(writeable=alias.writeable and writeable)


_VIEWS: dict[str, Callable[..., Any]] = {
    "broadcast_to": _broadcast_to,
    "diagonal": _diagonal,
    "array_split": _array_split,
    "split": lambda alias, indices_or_sections, axis=0: _array_split(alias, indices_or_sections, axis, True),
    "vsplit": lambda alias, parts: _array_split(alias, parts, 0, True),
    "hsplit": lambda alias, parts: _array_split(alias, parts, int(len(alias.shape) > 1), True),
    "dsplit": lambda alias, parts: _array_split(alias, parts, 2, True),
    "sliding_window_view": _sliding_windows,
    "as_strided": _as_strided,
}
