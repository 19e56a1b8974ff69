"""Functions that make arrays: from nothing, by copying, and by joining. All stay formulas of the index."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from stridewise.errors import NeedsSize
from stridewise.frontend import composites
from stridewise.frontend.composites import Term
from stridewise.frontend.numpy import geometry
from stridewise.frontend.numpy.geometry import NumpyDType, Order, Unsupported, element_type, order_letter
from stridewise.frontend.numpy.numbers import acts_as_number, specimen
from stridewise.frontend.numpy.operands import asarray, deliver, fitted, node_of, operand
from stridewise.frontend.numpy.trace import Trace, rule
from stridewise.frontend.numpy.tracer import Array, Scalar
from stridewise.ir import dtypes, sizes
from stridewise.ir.dtypes import BF16, I64
from stridewise.ir.index import positions
from stridewise.ir.layout import Shape


def _require_defaults(device: Any = None, like: Any = None) -> None:
    if device not in (None, "cpu") or like is not None:
        raise Unsupported("it asks for an array of another library or device")


def _filled(trace: Trace, shape: Shape, dtype: NumpyDType, order: Order | None, fill: Any) -> Array:
    kind = element_type(dtype)
    if fill is None:
        return trace.new(trace.graph.undefined(kind, shape), order, dtype)
    return trace.new(fitted(trace, node_of(trace, operand(trace, fill), kind), shape), order, dtype)


def _blank(fill: Any, trace: Trace, shape: Any, dtype: Any = None, order: Any = "C", **options: Any) -> Array:
    _require_defaults(**options)
    shape, letter = geometry.checked_shape(trace.sized(shape)), order_letter(order, "C")
    if letter not in "CF":
        raise ValueError("only 'C' or 'F' order is permitted")
    axes = geometry.fortran_order(len(shape)) if letter == "F" else None
    return _filled(trace, shape, trace.dtype(dtype, float), axes, fill)


def _blank_like(
    fill: Any,
    trace: Trace,
    a: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    **options: Any,
) -> Array:
    _require_defaults(**options)
    x, letter = asarray(trace, a), order_letter(order, "K")
    shape = x.shape if shape is None else geometry.checked_shape(trace.sized(shape))
    axes = geometry.order_like(x.alias, letter)
    if len(shape) != x.ndim:
        axes = geometry.fortran_order(len(shape)) if axes is not None and letter != "K" else None
    return _filled(trace, shape, trace.dtype(dtype, x.dtype), axes, fill)


for _name, _fill in {"empty": None, "zeros": 0, "ones": 1}.items():
    rule(getattr(np, _name), maker=True)(functools.partial(_blank, _fill))
    rule(getattr(np, f"{_name}_like"))(functools.partial(_blank_like, _fill))


@rule(np.full, maker=True)
def full(trace: Trace, shape: Any, fill_value: Any, dtype: Any = None, *args: Any, **options: Any) -> Array:
    dtype = asarray(trace, fill_value).dtype if dtype is None else dtype
    return _blank(operand(trace, fill_value), trace, shape, dtype, *args, **options)


@rule(np.full_like)
def full_like(trace: Trace, a: Any, fill_value: Any, *args: Any, **options: Any) -> Array:
    return _blank_like(operand(trace, fill_value), trace, a, *args, **options)


@rule(np.ndarray.fill)
def fill(trace: Trace, x: Array, value: Any) -> None:
    if trace.call(np.ndim, value):
        raise ValueError("setting an array element with a sequence.")
    x[...] = value


# Sequences


@rule(np.arange, maker=True)
def arange(
    trace: Trace, *args: Any, dtype: Any = None, device: Any = None, like: Any = None, **named: Any
) -> Any:
    _require_defaults(device, like)
    given = dict(zip(("start", "stop", "step"), args, strict=False)) | named
    if len(args) == 1 and not named:
        given = {"stop": args[0]}
    bounds = trace.sized(tuple(({"start": 0, "stop": None, "step": 1} | given).values()))
    if len(args) > 3 or len(bounds) > 3 or not all(map(acts_as_number, sizes.hint(bounds))):
        raise Unsupported("it calls arange with unusual arguments")
    start, stop, step = bounds
    kind = element_type(trace.dtype(dtype, np.result_type(np.intp, *map(np.asarray, sizes.hint(bounds)))))
    if kind.is_half or kind.kind == "b" or not (dtype is None or trace.dtype(dtype).isnative):
        raise Unsupported(f"it counts in {kind}")
    shape = (_length(start, stop, step),)
    if not sizes.is_static((start, step)):
        if kind is not I64:
            raise NeedsSize
        return trace.new(trace.graph.iota(shape, positions(shape)[0] * step + start))
    # NumPy stores the first two elements, and continues in steps of their difference.
    first, second = ends = np.array([start, start + step], kind.numpy)
    (delta,) = np.diff(ends)
    if kind.is_float and (first + delta != second or (first == 0 and np.signbit(first))):
        raise Unsupported("its arange is not a formula of the index")
    (i,), graph = positions(shape), trace.graph
    if kind.is_float:
        steps = Term(graph, graph.iota(shape, i)).cast(kind)
        return trace.new((steps if (first, delta) == (0, 1) else steps * float(delta) + float(first)).node)
    return trace.new(
        graph.cast(graph.iota(shape, i * (int(second) - int(first)) + int(I64.represent(first))), kind)
    )


def _length(start: Any, stop: Any, step: Any) -> int:
    if sizes.is_static((start, stop, step)):
        return int(max(math.ceil((stop - start) / step), 0))
    if not all(isinstance(bound, (int, np.integer, sizes.Size)) for bound in (start, stop, step)):
        raise NeedsSize
    return geometry.count_of(start, stop, step)


def _count(trace: Trace, number: Any) -> int:
    number = trace.sized(number)
    return operator.index(number) if sizes.is_static(number) or number < 0 else geometry.extent_of(number)


@rule(np.linspace, maker=True)
def linspace(
    trace: Trace,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: Any = True,
    retstep: Any = False,
    dtype: Any = None,
    axis: Any = 0,
    **options: Any,
) -> Any:
    _require_defaults(**options)
    graph, ends, num = trace.graph, [operand(trace, start), operand(trace, stop)], _count(trace, num)
    gaps = num - bool(endpoint)
    if axis not in (0, -1) or gaps < 1 or any(type(x) is Array and x.ndim for x in ends):
        raise Unsupported("its linspace has several axes, or no interval")
    kind = element_type(np.result_type(*map(specimen, ends), 0.0))
    low, high = (Term(graph, node_of(trace, x, kind)) for x in ends)
    step = (high - low) / gaps
    low, high, steps = (Term(graph, graph.broadcast(x.node, (num,))) for x in (low, high, step))
    count = Term(graph, graph.iota((num,), positions((num,))[0]))
    i = count.cast(kind)
    points = (i * steps).replace(steps.equals(0), i / gaps * (high - low)) + low  # The step may underflow.
    points = points.replace(count.equals(gaps), high) if endpoint else points
    wanted = trace.dtype(dtype, kind.numpy)
    points = points.apply("floor") if wanted.kind in "iu" else points
    result = trace.new(points.cast(element_type(wanted)).node, None, wanted)
    return (result, trace.scalar(step.node)) if retstep else result


@rule(np.eye, maker=True)
def eye(trace: Trace, N: Any, M: Any = None, k: Any = 0, *args: Any, **options: Any) -> Array:
    result = _blank(None, trace, (N, N if M is None else M), *args, **options)
    row, column = positions(result.shape)
    on_diagonal = Term(trace.graph, trace.graph.iota(result.shape, column - row)).equals(operator.index(k))
    result.write(on_diagonal.cast(element_type(result.dtype)).node)
    return result


# Copies


def _converted(trace: Trace, x: Array, dtype: NumpyDType, letter: str) -> Array:
    value = trace.graph.cast(x.read(), element_type(dtype))
    return trace.new(value, geometry.order_like(x.alias, letter), dtype)


def _lies_in(x: Array, letter: str) -> bool:
    return letter == "K" or bool(x.flags["forc" if letter == "A" else letter])


@rule(np.array, maker=True)
def array(
    trace: Trace,
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = None,
    subok: bool = False,
    ndmin: Any = 0,
    **options: Any,
) -> Array:
    _require_defaults(**options)
    dtype, letter = dtype if dtype is None else trace.dtype(dtype), order_letter(order, "K")
    x = asarray(trace, object, dtype)
    dtype = x.dtype if dtype is None else dtype
    if x.dtype != dtype:
        letter = "K" if letter == "A" and not geometry.is_fortran(x.alias) else letter
    needed = x.dtype != dtype or (letter in "CF" and not _lies_in(x, letter))
    if copy is False and (needed or x is not object):
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    # Anything but an array is new by now, apart from `flat`, which NumPy never copies.
    if needed or (copy and type(object) in (Array, np.ndarray)):
        x = _converted(trace, x, dtype, letter)
    missing = operator.index(ndmin) - x.ndim
    return x[(*[None] * missing, ...)] if missing > 0 else x


@rule(np.asarray, np.asanyarray, maker=True)
def as_array(trace: Trace, a: Any, dtype: Any = None, order: Any = None, **options: Any) -> Array:
    options.setdefault("copy", None)
    return array(trace, a, dtype, order=order, **options)


rule(np.ascontiguousarray)(functools.partial(as_array, order="C", ndmin=1))
rule(np.asfortranarray)(functools.partial(as_array, order="F", ndmin=1))


@rule(np.copy)
def copy(trace: Trace, a: Any, order: Any = "K", subok: bool = False) -> Array:
    return array(trace, a, order=order)


@rule(np.ndarray.copy)
def copy_method(trace: Trace, x: Array, order: Any = "C") -> Array:
    return _converted(trace, x, x.dtype, order_letter(order, "C"))


@rule(np.ndarray.astype)
def astype(
    trace: Trace,
    x: Array,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Array:
    dtype, letter = trace.dtype(dtype), order_letter(order, "K")
    if casting != "unsafe" and (casting == "same_value" or not np.can_cast(x.dtype, dtype, casting)):
        raise Unsupported(f"it casts by the rule {casting!r}")
    return x if not copy and dtype == x.dtype and _lies_in(x, letter) else _converted(trace, x, dtype, letter)


def _construct(kind: type, trace: Trace, value: Any, /) -> Any:
    dtype: NumpyDType = np.dtype(kind)
    x = asarray(trace, value, dtype)
    x = x if x.dtype == dtype else _converted(trace, x, dtype, "C" if dtype.name == BF16.name else "K")
    return x if x.ndim else x[()]


def scalar_type_rule(function: Any) -> Callable[..., Any] | None:
    """For `np.float32(value)` and the like. They are in no table, as bfloat16 is imported on demand."""
    known = (
        isinstance(function, type)
        and issubclass(function, np.generic)
        and function.__name__ in dtypes.BY_NAME
    )
    return functools.partial(_construct, function) if known else None


# Joins


def _concatenation(*parts: Any, **options: Any) -> Any:
    return np.concatenate(parts, **options)


@rule(np.concatenate)
def concatenate(
    trace: Trace,
    arrays: Any,
    /,
    axis: Any = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Any:
    if axis is None and any(map(acts_as_number, arrays)):
        raise Unsupported("it concatenates Python numbers")
    parts = [asarray(trace, x).ravel() if axis is None else asarray(trace, x) for x in arrays]
    values, axis = [part.read() for part in parts], trace.concrete(0 if axis is None else axis)
    patterns = [geometry.pattern_of(part.alias, may_grow=True) for part in parts]
    dtype = dtype if dtype is None else trace.dtype(dtype)
    expected = geometry.forecast(_concatenation, *patterns, axis=axis, dtype=dtype, casting=casting)
    axis, kind = normalize_axis_index(axis, parts[0].ndim), element_type(expected.dtype)
    first, *others = (part.shape[:axis] + part.shape[axis + 1 :] for part in parts)
    if not all(sizes.same_shape(first, other) for other in others):
        raise ValueError(
            "all the input array dimensions except for the concatenation axis must match exactly"
        )
    joined = composites.concatenate(trace.graph, [trace.graph.cast(x, kind) for x in values], axis)
    if out is None:
        return trace.new(joined, expected.order, expected.dtype)
    return deliver(trace, joined, None, out)


@rule(np.repeat, np.ndarray.repeat)
def repeat(trace: Trace, a: Any, repeats: Any, axis: Any = None) -> Array:
    x = asarray(trace, a)
    if not acts_as_number(repeats) and type(repeats) is not Scalar:
        raise Unsupported("it repeats each element a different number of times")
    if (times := _count(trace, repeats)) < 0:
        raise ValueError("negative dimensions are not allowed")
    x = x.ravel() if axis is None or not x.ndim else x
    axis = normalize_axis_index(0 if axis is None else axis, x.ndim)
    return trace.new(composites.repeat(trace.graph, x.read(), times, axis), None, x.dtype)
