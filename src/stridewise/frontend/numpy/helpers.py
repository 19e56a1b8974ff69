"""NumPy's helper functions: those whose own Python source is traced, and those that read only metadata."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from stridewise.errors import Untraceable
from stridewise.frontend.capture.script import Symbol, is_size
from stridewise.frontend.capture.trees import leaves, map_leaves
from stridewise.frontend.numpy.geometry import Unsupported, broadcast_shapes
from stridewise.frontend.numpy.numbers import PythonNumber, acts_as_number
from stridewise.frontend.numpy.trace import Trace, rule
from stridewise.frontend.numpy.tracer import Array, Flat, Scalar
from stridewise.ir import sizes
from stridewise.ir.graph import Failure

_INLINED = (
    "angle astype atleast_1d atleast_2d atleast_3d block column_stack cross cumulative_prod "
    "delete diagflat ediff1d insert piecewise polyder require "
    "cumulative_sum diag diff dstack fill_diagonal fix gradient hstack isclose iscomplex isfortran isneginf "
    "isposinf isreal ix_ kron logspace meshgrid nan_to_num nancumprod nancumsum nanprod nansum outer "
    "polyval ptp put_along_axis resize roll sinc take_along_axis tile trapezoid tril triu unstack "
    "unwrap vander vstack"
)
_INLINED_MAKERS = "fromfunction identity indices"
_INLINED_LINALG = "cross diagonal matmul matrix_norm matrix_transpose norm outer trace vector_norm"
_METADATA = "can_cast common_type iscomplexobj isrealobj isscalar iterable ndim result_type shape size"
_RAISING_BRANCHES = {np.average: Failure(ZeroDivisionError, "Weights sum to zero, can't be normalized")}
"""Functions whose only branch on data raises this error."""


def _inline(function: Any, trace: Trace, /, *args: Any, **kwargs: Any) -> Any:
    """Trace NumPy's source. If that fails before it has changed an argument, NumPy can still be called."""
    storages = [leaf.storage for leaf in leaves((args, kwargs)) if type(leaf) is Array]
    versions = [storage.version for storage in storages]
    outer, trace.raising_branch = trace.raising_branch, _RAISING_BRANCHES.get(function)
    try:
        return trace.session.inline(getattr(function, "_implementation", function))(*args, **kwargs)
    except (Untraceable, Exception) as error:
        if versions != [storage.version for storage in storages]:
            raise
        raise Unsupported(str(error)) from error
    finally:
        trace.raising_branch = outer


def _blank(trace: Trace, value: Any) -> Any:
    """A real object of the same type, dtype and shape."""
    kind = type(value)
    if kind is Symbol or kind is PythonNumber:
        return value.example if kind is Symbol else value.kind()
    if kind is Array or kind is Scalar:
        zero = np.zeros((), value.dtype)
        return np.broadcast_to(zero, sizes.hint(value.shape)) if kind is Array else zero[()]
    return _blank(trace, value.base).flat if kind is Flat else trace.concrete(value)


def _measure(function: Any, trace: Trace, a: Any, axis: Any = None) -> Any:
    """`np.shape` or `np.size`, where an axis may be dynamic."""
    shape = trace.call(np.asarray, a).shape
    if axis is not None:
        shape = [shape[k] for k in normalize_axis_tuple(trace.concrete(axis), len(shape))]
    return trace.shown(shape if function is np.shape else math.prod(shape))


def _describe(function: Any, trace: Trace, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function in (np.shape, np.size) and trace.graph.symbols:
        return _measure(function, trace, subject, *args, **kwargs)
    blank = functools.partial(map_leaves, functools.partial(_blank, trace))
    rest = trace.concrete if function is np.size else blank  # Its axis counts by value.
    return function(blank(subject), *rest(args), **rest(kwargs))


for _module, _names, _rule, _maker in (
    (np, _INLINED, _inline, False),
    (np, _INLINED_MAKERS, _inline, True),
    (np.linalg, _INLINED_LINALG, _inline, False),
    (np.polynomial.polynomial, "polyval", _inline, False),
    (np, _METADATA, _describe, True),
):
    for _function in (getattr(_module, name) for name in _names.split()):
        rule(_function, maker=_maker)(functools.partial(_rule, _function))


@rule(np.allclose)
def allclose(trace: Trace, *args: Any, **kwargs: Any) -> Any:
    return trace.call(np.isclose, *args, **kwargs).all().item()


@rule(np.array_equal)
def array_equal(trace: Trace, a1: Any, a2: Any, equal_nan: Any = False) -> Any:
    a, b = trace.call(np.asarray, a1), trace.call(np.asarray, a2)
    if not sizes.same_shape(a.shape, b.shape):
        return False
    return ((a == b) | ((a != a) & (b != b)) if equal_nan else a == b).all().item()


@rule(np.pad)
def pad(trace: Trace, array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    """NumPy fills each border in turn. One fill with the array over it is a mask, which can fuse."""
    x, fill = trace.call(np.asarray, array), options.get("constant_values", 0)
    widths = np.array(trace.sized(pad_width), object)
    plain = mode == "constant" and options.keys() <= {"constant_values"} and acts_as_number(fill)
    counts = all(type(n) in (int, sizes.Size) or isinstance(n, np.signedinteger) for n in widths.flat)
    if not plain or not counts or widths.ndim > 2 or any(n < 0 for n in widths.flat) or not x.ndim:
        return _inline(np.pad, trace, array, pad_width, mode, **options)
    pairs = np.broadcast_to(widths, (x.ndim, 2)).tolist()
    sides = [
        (n, [w if type(w) is sizes.Size else int(w) for w in pair])
        for n, pair in zip(x.shape, pairs, strict=True)
    ]
    order = "F" if x.flags.f_contiguous and not x.flags.c_contiguous else "C"
    padded = trace.call(np.empty, [n + before + after for n, (before, after) in sides], x.dtype, order)
    saw_layouts = trace.sees_layouts
    padded[...] = trace.call(np.asarray, fill)[()]
    padded[tuple(slice(before, before + n) for n, (before, _) in sides)] = x
    trace.sees_layouts = saw_layouts  # Nothing else can be a view of it yet.
    return padded


@rule(np.tri, maker=True)
def tri(trace: Trace, N: Any, M: Any = None, k: Any = 0, dtype: Any = float, **options: Any) -> Any:
    """NumPy's source picks an integer type by the size, which would split a dynamic axis into ranges."""
    if options or k.__class__ is not int or not (is_size(N) or is_size(M)):
        return _inline(np.tri, trace, N, M, k, dtype, **options)
    rows, columns = (trace.call(np.arange, n) for n in (N, N if M is None else M))
    return (rows[:, None] + k >= columns).astype(dtype)


@rule(np.average)
def average(
    trace: Trace, a: Any, axis: Any = None, weights: Any = None, returned: Any = False, **options: Any
) -> Any:
    """Without weights, NumPy's source makes a scalar of the count, which a dynamic axis does not have."""
    if weights is None and returned is False and trace.graph.symbols:
        return trace.call(np.mean, a, axis, **options)
    return _inline(np.average, trace, a, axis, weights, returned, **options)


@rule(np.stack)
def stack(trace: Trace, arrays: Any, axis: Any = 0, *args: Any, **options: Any) -> Any:
    """NumPy's source puts the shapes in a set, which a dynamic axis can't be in."""
    if type(arrays) not in (list, tuple) or not trace.graph.symbols:
        return _inline(np.stack, trace, arrays, axis, *args, **options)
    parts = [trace.call(np.expand_dims, trace.call(np.asarray, x), axis) for x in arrays]
    return trace.call(np.concatenate, parts, axis, *args, **options)


@rule(np.append)
def append(trace: Trace, arr: Any, values: Any, axis: Any = None) -> Any:
    return trace.call(np.concatenate, [trace.call(np.asarray, x) for x in (arr, values)], axis)


@rule(np.flatnonzero)
def flatnonzero(trace: Trace, a: Any) -> Any:
    return trace.call(np.nonzero, trace.call(np.ravel, a))[0]


@rule(np.broadcast_arrays)
def broadcast_arrays(trace: Trace, *args: Any, subok: bool = False) -> tuple[Any, ...]:
    """NumPy's expanded results warn when they are written; these refuse, which runs the function plainly."""
    arrays = [trace.call(np.asarray, x) for x in args]
    shape = broadcast_shapes(*(x.shape for x in arrays))
    return tuple(
        x if sizes.same_shape(x.shape, shape) else trace.call(np.broadcast_to, x, shape) for x in arrays
    )
