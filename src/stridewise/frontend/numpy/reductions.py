"""Reductions and scans. NumPy's own function, run on miniatures, gives each one's dtype, order and errors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from stridewise.frontend import composites
from stridewise.frontend.composites import Axes, Term
from stridewise.frontend.numpy.geometry import Pattern, Unsupported, element_type, forecast, pattern_of
from stridewise.frontend.numpy.operands import asarray, deliver, fitted, mask_of, operand, stored
from stridewise.frontend.numpy.trace import Trace, rule
from stridewise.frontend.numpy.tracer import Array
from stridewise.frontend.numpy.ufuncs import BUILDERS
from stridewise.ir.dtypes import BOOL, F16, F32, DType
from stridewise.ir.graph import Failure, Node

_ABSENT: Any = object()
_COMBINERS: dict[Any, str] = {np.add: "add", np.multiply: "mul"}
_COMBINERS |= {np.minimum: "min", np.maximum: "max", np.fmin: "min", np.fmax: "max"}
_BOOLEAN_COMBINERS: dict[Any, str] = {
    **dict.fromkeys((np.add, np.maximum, np.fmax, np.logical_or, np.bitwise_or), "max"),
    **dict.fromkeys((np.multiply, np.minimum, np.fmin, np.logical_and, np.bitwise_and), "min"),
}


def combiner_of(ufunc: Any, dtype: DType) -> str:
    combiner = (_BOOLEAN_COMBINERS if dtype is BOOL else _COMBINERS).get(ufunc)
    if combiner is None:
        raise Unsupported(f"it folds {dtype} with {ufunc.__name__}")
    return combiner


def _skips_nan(ufunc: Any, dtype: DType) -> bool:
    return ufunc in (np.fmin, np.fmax) and dtype.is_float


class _Reduction:
    """What all reductions share: axes, `where`, `keepdims`, and the dtype and order of the result."""

    def __init__(
        self,
        trace: Trace,
        model: Callable[..., Any],
        a: Any,
        axis: Any,
        keepdims: Any,
        where: Any = True,
        warns_if_empty: bool = False,
        **options: Any,
    ) -> None:
        self.trace, self.keepdims = trace, bool(keepdims)
        x, mask, axis = asarray(trace, a), mask_of(trace, where), trace.concrete(axis)
        self.value = x.read()
        self.mask = None if mask is None else fitted(trace, mask.read(), x.shape)

        def pattern(array: Any) -> Pattern:
            found = pattern_of(array.alias)
            return found._replace(shape=tuple(n or 1 for n in found.shape)) if warns_if_empty else found

        options |= {} if mask is None else {"where": pattern(mask)}
        expected = forecast(model, pattern(x), axis=axis, keepdims=self.keepdims, **options)
        self.dtype, self.order = element_type(expected.dtype), expected.order
        self.axes: Axes = tuple(range(x.ndim))
        if axis is not None and x.ndim:
            self.axes = normalize_axis_tuple(axis, x.ndim)

    def exclude_nan(self) -> None:
        graph = self.trace.graph
        present = graph.apply("eq", self.value, self.value)
        self.mask = graph.apply("and", present, self.mask) if self.mask else present

    def finish(self, folded: Node, out: Any) -> Any:
        graph = self.trace.graph
        folded = graph.cast(folded, self.dtype)
        if self.keepdims:
            shape = tuple(1 if axis in self.axes else n for axis, n in enumerate(self.value.shape))
            folded = composites.keep_axes(graph, folded, shape, self.axes)
        return deliver(self.trace, folded, self.order, out)


def _dtype_option(trace: Trace, dtype: Any) -> dict[str, Any]:
    return {} if dtype is None else {"dtype": trace.dtype(dtype)}


@rule(np.ufunc.reduce)
def reduce(
    trace: Trace,
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = _ABSENT,
    where: Any = True,
) -> Any:
    if initial is None or ufunc not in BUILDERS:
        raise Unsupported(f"it reduces with {ufunc.__name__}")
    options: dict[str, Any] = _dtype_option(trace, dtype) | ({} if initial is _ABSENT else {"initial": 0})
    graph, job = trace.graph, _Reduction(trace, ufunc.reduce, array, axis, keepdims, where, **options)
    fold = composites.extreme_number if _skips_nan(ufunc, job.dtype) else composites.fold
    folded = fold(graph, combiner_of(ufunc, job.dtype), graph.cast(job.value, job.dtype), job.axes, job.mask)
    if initial is not _ABSENT:
        start = fitted(trace, stored(trace, operand(trace, initial), job.dtype), ())
        folded = BUILDERS[ufunc](graph, graph.broadcast(start, folded.shape), folded)
    return job.finish(folded, out)


def _total(ufunc: np.ufunc, trace: Trace, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    return reduce(trace, ufunc, a, axis, *args, **options)


def _extreme(ufunc: np.ufunc, trace: Trace, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    return reduce(trace, ufunc, a, axis, None, *args, **options)


def _truth(ufunc: np.ufunc, trace: Trace, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    if args:
        raise Unsupported("it passes `out` by position")  # The function and the method disagree on its place.
    return reduce(trace, ufunc, a, axis, bool, **options)


for _names, _style, _ufunc in (
    ("sum", _total, np.add),
    ("prod", _total, np.multiply),
    ("min amin", _extreme, np.minimum),
    ("max amax", _extreme, np.maximum),
    ("nanmin", _extreme, np.fmin),
    ("nanmax", _extreme, np.fmax),
    ("any", _truth, np.logical_or),
    ("all", _truth, np.logical_and),
):
    for _name in _names.split():
        rule(getattr(np, _name), getattr(np.ndarray, _name, getattr(np, _name)))(
            functools.partial(_style, _ufunc)
        )


@rule(np.count_nonzero)
def count_nonzero(trace: Trace, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return reduce(trace, np.add, asarray(trace, a).astype(bool, copy=False), axis, keepdims=keepdims)


@rule(np.trace, np.ndarray.trace)
def diagonal_sum(
    trace: Trace, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None
) -> Any:
    return reduce(trace, np.add, asarray(trace, a).diagonal(offset, axis1, axis2), -1, dtype, out)


# Moments


def _moment(trace: Trace, model: Any, a: Any, axis: Any, dtype: Any, keepdims: Any, where: Any) -> _Reduction:
    job = _Reduction(trace, model, a, axis, keepdims, where, True, **_dtype_option(trace, dtype))
    if not job.dtype.is_float or not np.can_cast(job.value.dtype.numpy, job.dtype.numpy):
        raise Unsupported(f"it computes {model.__name__} in a narrower type")
    if model.__name__.startswith("nan") and job.value.dtype.numpy.kind == "f":
        job.exclude_nan()
    return job


def _mean(
    model: Any,
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    graph, job = trace.graph, _moment(trace, model, a, axis, dtype, keepdims, where)
    widens = job.dtype is F16 and dtype is None and model is np.mean
    value = graph.cast(job.value, F32 if widens else job.dtype)
    return job.finish(composites.mean(graph, value, job.axes, job.mask), out)


def _spread(
    model: Any,
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    correction: Any = None,
    mean: Any = None,
) -> Any:
    if mean is not None or (correction is not None and ddof != 0):
        raise Unsupported(f"it gives {model.__name__} a mean, or two corrections")
    graph, job = trace.graph, _moment(trace, model, a, axis, dtype, keepdims, where)
    lost = float(trace.concrete(ddof if correction is None else correction))
    spread = Term(
        graph, composites.variance(graph, graph.cast(job.value, job.dtype), job.axes, job.mask, lost)
    )
    if model in (np.nanvar, np.nanstd) and job.value.dtype.numpy.kind == "f":
        count = Term(graph, composites.count(graph, job.value.shape, job.axes, job.mask))
        spread = spread.replace(count <= math.floor(lost), math.nan)
    return job.finish((spread.apply("sqrt") if model in (np.std, np.nanstd) else spread).node, out)


# Positions


def _position(
    model: Any, trace: Trace, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False
) -> Any:
    graph, job = trace.graph, _Reduction(trace, model, a, axis, keepdims)
    value, combiner = Term(graph, job.value), model.__name__[-3:]
    if model.__name__.startswith("nan") and value.dtype.numpy.kind == "f":
        present = value.equals(value)
        graph.check(
            graph.reduce("max", present.node, job.axes), Failure(ValueError, "All-NaN slice encountered")
        )
        value = value.replace(~present, math.inf if combiner == "min" else -math.inf)
    return job.finish(composites.extreme_position(graph, combiner, value.node, job.axes), out)


_FAMILIES: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "var": _spread,
    "std": _spread,
    "argmin": _position,
    "argmax": _position,
}
for _name, _family in _FAMILIES.items():
    _plain, _skipping = getattr(np, _name), getattr(np, f"nan{_name}")
    rule(_plain, getattr(np.ndarray, _name))(functools.partial(_family, _plain))
    rule(_skipping)(functools.partial(_family, _skipping))


# Scans


@rule(np.ufunc.accumulate)
def accumulate(
    trace: Trace, ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Any:
    x, axis = asarray(trace, array), trace.concrete(axis)
    value = x.read()
    expected = forecast(ufunc.accumulate, pattern_of(x.alias), axis=axis, **_dtype_option(trace, dtype))
    kind = element_type(expected.dtype)
    if _skips_nan(ufunc, kind):
        raise Unsupported(f"it accumulates with {ufunc.__name__}")
    along = normalize_axis_tuple(axis or 0, x.ndim)[0]
    scanned = trace.graph.scan(combiner_of(ufunc, kind), trace.graph.cast(value, kind), along)
    return deliver(trace, scanned, expected.order, out)


def _running(ufunc: np.ufunc, trace: Trace, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    x: Array = asarray(trace, a)
    x = x.ravel() if axis is None or not x.ndim else x
    return accumulate(trace, ufunc, x, 0 if axis is None else axis, *args, **options)


rule(np.cumsum, np.ndarray.cumsum)(functools.partial(_running, np.add))
rule(np.cumprod, np.ndarray.cumprod)(functools.partial(_running, np.multiply))
