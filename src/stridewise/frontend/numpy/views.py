"""Functions that return views. They read no element, so they work on every dtype."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.lib import stride_tricks

from stridewise.errors import Untraceable
from stridewise.frontend.capture.trees import leaves, map_leaves
from stridewise.frontend.numpy import dynamic, geometry
from stridewise.frontend.numpy.geometry import Unsupported, alias_of_ghost, ghost, order_letter
from stridewise.frontend.numpy.numbers import PythonNumber
from stridewise.frontend.numpy.operands import asarray
from stridewise.frontend.numpy.trace import Trace, rule
from stridewise.frontend.numpy.tracer import Array, Scalar
from stridewise.ir import dtypes, sizes
from stridewise.ir.graph import Alias

_FUNCTIONS = (
    "transpose matrix_transpose swapaxes moveaxis rollaxis flip fliplr flipud rot90 squeeze expand_dims "
    "diagonal broadcast_to split array_split hsplit vsplit dsplit"
)
_METHODS = "transpose swapaxes squeeze diagonal"


def through_ghost(function: Any, trace: Trace, a: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Let NumPy make the view, of an array that has no data."""
    x, args, kwargs = asarray(trace, a), trace.sized(args), {k: trace.sized(v) for k, v in kwargs.items()}
    if geometry.is_dynamic(x.alias) or not sizes.is_static(tuple(leaves((args, kwargs)))):
        views = dynamic.viewed(function, x.alias, *args, **kwargs)
        return (
            x if views is x.alias else list(map(x.viewed, views)) if type(views) is list else x.viewed(views)
        )
    source = ghost(x.alias)

    def traced(view: Any) -> Array:
        if type(view) is not np.ndarray:
            raise Unsupported("it takes an element where a view was expected")
        return x if view is source else x.viewed(alias_of_ghost(view, x.dtype))

    result = map_leaves(traced, function(source, *args, **kwargs))
    return result[()] if type(a) is Scalar and function in _KEEP_SCALARS and not result.ndim else result


_KEEP_SCALARS = (np.transpose, np.squeeze)
for _function in (
    *(getattr(np, name) for name in _FUNCTIONS.split()),
    *(getattr(np.ndarray, name) for name in _METHODS.split()),
    stride_tricks.sliding_window_view,
):
    rule(_function)(functools.partial(through_ghost, _function))


@rule(stride_tricks.as_strided)
def as_strided(trace: Trace, x: Any, *args: Any, **kwargs: Any) -> Array:
    view: Array = through_ghost(stride_tricks.as_strided, trace, x, *args, **kwargs)
    whole = view.storage.whole
    (low, high), (start, end) = geometry.byte_bounds(view.alias), geometry.byte_bounds(whole)
    if view.size and (low < start or high > end):
        raise Untraceable("it makes a view that reaches outside its array")
    if not geometry.is_gapless(whole) or not all(sizes.divides(view.itemsize, s) for s in view.strides):
        view.storage.expose_bytes()
    return view


def _traversal(x: Array, order: Any) -> Any:
    """C or F: the order in which a reshape counts elements."""
    letter = order_letter(order, "C")
    x.tracing.sees_layouts |= letter in "AK"
    return ("F" if geometry.is_fortran(x.alias) else "C") if letter == "A" else letter


@rule(np.reshape)
def reshape(trace: Trace, a: Any, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    x = asarray(trace, a)
    shape, letter = geometry.resolved_shape(trace.sized(shape), x.size), _traversal(x, order)
    try:
        view = dynamic.reshaped(x.alias, shape, letter)
    except ValueError:
        if copy is False or letter == "K":
            raise
        copy = True
    if copy:
        return reshape(trace, x.copy(letter), shape, letter)
    result = x.viewed(view)
    return result[()] if type(a) is Scalar and not shape else result


@rule(np.ndarray.reshape)
def reshape_method(trace: Trace, x: Array, first: Any, /, *rest: Any, **options: Any) -> Any:
    return reshape(trace, x, (first, *rest) if rest else first, **options)


def _in_traversal_order(x: Array, order: Any) -> Array:
    """A transpose whose C order is the given order of `x`."""
    letter = _traversal(x, order)
    axes = geometry.broadcast(x.alias)[1] if letter == "K" else geometry.order_like(x.alias, letter)
    return x if axes is None else x.transpose(axes)


@rule(np.ravel, np.ndarray.ravel)
def ravel(trace: Trace, a: Any, order: Any = "C") -> Any:
    x = _in_traversal_order(asarray(trace, a), order)
    if not geometry.is_contiguous(x.alias):
        return flatten(trace, x)
    return x.viewed(x.alias._replace(shape=(x.size,), strides=(x.itemsize,)))


@rule(np.ndarray.flatten)
def flatten(trace: Trace, x: Array, order: Any = "C") -> Array:
    return trace.new(trace.graph.reshape(_in_traversal_order(x, order).read(), (x.size,)), None, x.dtype)


@rule(np.ndarray.view)
def view(trace: Trace, x: Array, dtype: Any = None, type: Any = np.ndarray) -> Array:
    new = x.dtype if dtype is np.ndarray else trace.dtype(dtype, x.dtype)
    if type is not np.ndarray or new.hasobject or x.dtype.hasobject or new.shape or not new.itemsize:
        raise Untraceable("it views an array as another class, or as objects")
    alias = x.alias._replace(dtype=new)
    if new.itemsize != x.itemsize:
        adjacent = x.ndim and (x.shape[-1] == 1 or x.strides[-1] == x.itemsize)
        if not adjacent or not sizes.equal(x.shape[-1] * x.itemsize % new.itemsize, 0):
            raise ValueError("To change to a dtype of a different size, the last axis must be contiguous")
        shape = (*x.shape[:-1], geometry.extent_of(x.shape[-1] * x.itemsize // new.itemsize))
        alias = alias._replace(shape=shape, strides=(*x.strides[:-1], new.itemsize))
    if new.itemsize != x.itemsize or (new != x.dtype and not dtypes.from_numpy(new)):
        x.storage.expose_bytes()
    return x.viewed(alias)


def field(x: Array, name: str) -> Array:
    """One field of a record array."""
    if x.dtype.fields is None or name not in x.dtype.fields:
        raise (IndexError if x.dtype.fields is None else ValueError)(f"no field of name {name}")
    dtype, offset = x.dtype.fields[name][:2]
    inner = geometry.dense_alias(dtype.base, dtype.shape)
    shape, strides = x.shape + inner.shape, x.strides + inner.strides
    return x.viewed(Alias(dtype.base, shape, strides, x.alias.offset + offset, x.alias.writeable))


def _part(which: int, trace: Trace, val: Any) -> Any:
    """The real part (0) or the imaginary part (1)."""
    if type(val) is PythonNumber:
        raise Untraceable("it takes the real or imaginary part of a Python number")
    x = asarray(trace, val)
    if x.dtype.kind == "c":
        half = np.empty(0, x.dtype).real.dtype
        x = x.viewed(x.alias._replace(dtype=half, offset=x.alias.offset + which * half.itemsize))
    elif which:
        x = trace.call(np.zeros_like, x, order="A")
        x = x.viewed(x.alias._replace(writeable=False))
    return x[()] if type(val) is Scalar else x


rule(np.real)(functools.partial(_part, 0))
rule(np.imag)(functools.partial(_part, 1))
