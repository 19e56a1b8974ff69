"""The pointwise functions that are no ufuncs: `where`, `select`, `choose`, `clip`, `round` and `copyto`."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from numpy._core import umath

from stridewise.frontend import composites
from stridewise.frontend.composites import Term
from stridewise.frontend.numpy import geometry
from stridewise.frontend.numpy.geometry import NumpyDType, Unsupported, element_type, memoised
from stridewise.frontend.numpy.numbers import PythonNumber, promotes_as, specimen
from stridewise.frontend.numpy.operands import (
    asarray,
    deliver,
    destination,
    fitted,
    mask_of,
    node_of,
    operand,
)
from stridewise.frontend.numpy.overlap import require_copy_first
from stridewise.frontend.numpy.selection import nonzero
from stridewise.frontend.numpy.trace import Trace, rule
from stridewise.frontend.numpy.tracer import Array
from stridewise.frontend.numpy.ufuncs import iteration, store
from stridewise.ir.dtypes import BOOL, DType
from stridewise.ir.graph import Failure, Node


@rule(np.where)
def where(trace: Trace, condition: Any, /, *choices: Any) -> Any:
    if not choices:
        return nonzero(trace, condition)
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    graph, inputs = trace.graph, [operand(trace, x) for x in (condition, *choices)]
    dtype = element_type(np.where(True, specimen(inputs[1]), specimen(inputs[2])).dtype)
    shape, order = iteration(inputs)
    convert = _wrapped if _where_wraps() else node_of
    nodes = [node_of(trace, inputs[0], BOOL), *(convert(trace, x, dtype) for x in inputs[1:])]
    return trace.new(graph.apply("select", *(graph.broadcast(x, shape) for x in nodes)), order)


@functools.cache
def _where_wraps() -> bool:
    """Newer NumPys raise OverflowError instead."""
    try:
        return np.where(True, np.int8(0), 300).dtype == np.int8
    except OverflowError:
        return False


@rule(np.select)
def select(trace: Trace, condlist: Any, choicelist: Any, default: Any = 0) -> Array:
    masks = [asarray(trace, x) for x in condlist]
    choices = [operand(trace, x) for x in (*choicelist, default)]
    if not masks or len(masks) != len(choices) - 1 or any(mask.dtype.kind != "b" for mask in masks):
        raise Unsupported("its conditions do not match its choices")
    graph, dtype = trace.graph, element_type(np.result_type(*map(specimen, choices)))
    shape = iteration([*masks, *choices])[0]
    *values, result = (graph.broadcast(_wrapped(trace, x, dtype), shape) for x in choices)
    for mask, value in zip(masks[::-1], values[::-1], strict=True):
        result = graph.apply("select", graph.broadcast(mask.read(), shape), value, result)
    return trace.new(result)


@rule(np.choose, np.ndarray.choose)
def choose(trace: Trace, a: Any, choices: Any, /, *args: Any, **options: Any) -> Any:
    index: Any = asarray(trace, a)
    if (
        args
        or options
        or index.dtype.kind not in "iu"
        or index.dtype == np.uint64
        or not index.ndim
        or not 0 < len(choices) <= 32
    ):
        raise Unsupported("it calls choose with unusual arguments")
    valid = trace.call(np.logical_and, index >= 0, index < len(choices))
    trace.graph.check(valid.read(), Failure(ValueError, "invalid entry in choice array"))
    return select(trace, [index == k for k in range(len(choices))], list(choices), choices[0])


def _wrapped(trace: Trace, value: Any, dtype: DType) -> Node:
    """Unlike a ufunc, `select` lets a Python int wrap around."""
    wraps = _is_known_int(value) and dtype.kind in "iu"
    return node_of(trace, asarray(trace, value) if wraps else value, dtype)


@rule(np.clip, np.ndarray.clip)
def clip(trace: Trace, a: Any, *args: Any, **options: Any) -> Any:
    x, padded = asarray(trace, a), (*args, None, None, None)
    low = options.pop("min", options.pop("a_min", padded[0]))
    high = options.pop("max", options.pop("a_max", padded[1]))
    options.setdefault("out", padded[2])
    if x.dtype.kind in "iu":  # A Python int beyond the dtype's range is no bound at all.
        info = np.iinfo(x.dtype)
        low = None if _is_known_int(low) and low <= info.min else low
        high = None if _is_known_int(high) and high >= info.max else high
    ufunc = ((umath.clip, np.maximum), (np.minimum, np.positive))[low is None][high is None]  # type: ignore[attr-defined]
    return trace.call(ufunc, x, *(bound for bound in (low, high) if bound is not None), **options)


def _is_known_int(value: Any) -> bool:
    return type(value) is not PythonNumber and value.__class__ is int


@rule(np.round, np.around, np.ndarray.round)
def round_(trace: Trace, a: Any, decimals: Any = 0, out: Any = None) -> Any:
    x, decimals = asarray(trace, a), operator.index(decimals)
    if x.dtype.kind == "f" and not decimals:
        return trace.call(np.rint, x, out=out)
    if x.dtype.kind in "iu" and decimals >= 0:
        if out is None and x.ndim and np.round(sample := np.ones(1, x.dtype)) is sample:  # Until NumPy 2.4.
            return x
        return deliver(trace, x.read(), geometry.order_like(x.alias), out)
    if x.dtype.kind != "f" or not x.dtype.isnative or abs(decimals) > 22:  # 1e22 is the last exact power.
        raise Unsupported(f"it rounds {x.dtype} to {decimals} decimals")
    rounded = composites.round_decimals(Term(trace.graph, x.read()), decimals)
    return deliver(trace, rounded.node, geometry.order_like(x.alias, "A"), out)


@rule(np.ndarray.conj, np.ndarray.conjugate)
def conjugate(trace: Trace, x: Array, /) -> Any:
    return x if x.dtype.kind in "biuf" else trace.call(np.conjugate, x)


@rule(np.copyto)
def copyto(trace: Trace, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    target, source = destination(dst), operand(trace, src)
    _check_copy(target.dtype, promotes_as(source), casting)
    value = fitted(trace, node_of(trace, source, element_type(target.dtype)), target.shape)
    store(trace, value, target, mask_of(trace, where))
    require_copy_first(target, source)


@memoised
def _check_copy(target: NumpyDType, source: Any, casting: Any) -> None:
    np.copyto(np.empty(1, target), source() if isinstance(source, type) else np.zeros(1, source), casting)
