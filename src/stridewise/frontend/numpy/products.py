"""NumPy's matrix products. They are costly, so a rule gives their result without running them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from stridewise.frontend import composites
from stridewise.frontend.numpy import einsum, geometry  # noqa: F401 (rules)
from stridewise.frontend.numpy.geometry import Unsupported
from stridewise.frontend.numpy.library_calls import as_kind, call_known
from stridewise.frontend.numpy.operands import asarray
from stridewise.frontend.numpy.trace import Trace, rule
from stridewise.frontend.numpy.tracer import Array
from stridewise.frontend.products import Library
from stridewise.ir import dtypes, sizes
from stridewise.ir.dtypes import BOOL, F32, F64, DType
from stridewise.ir.graph import Node


def library_of(trace: Trace) -> Library:
    return Library(on_gpu=trace.array_type is not np.ndarray, has_halves=False)


def _product(function: Any, trace: Trace, a: Any, b: Any, /, *args: Any, **options: Any) -> Any:
    x, y = asarray(trace, a), asarray(trace, b)
    fewest, most = sorted((x.ndim, y.ndim))
    if args or options or not fewest or (function is not np.matmul and most > 2):
        raise Unsupported("its product is not a plain matrix product")
    if x.dtype.hasobject or y.dtype.hasobject or not sizes.equal(x.shape[-1], y.shape[-min(y.ndim, 2)]):
        raise Unsupported("its matrices do not match")
    expected = geometry.forecast(function, geometry.pattern_of(x.alias), geometry.pattern_of(y.alias))
    graph, dtype = trace.graph, dtypes.from_numpy(expected.dtype)
    if function is np.dot and dtype in (F32, F64) and x.size == 1 and y.size == 1:
        # It multiplies these as scalars, and so keeps the sign of a zero.
        return trace.call(np.multiply, x[..., 0], y[(0,) * y.ndim]).reshape((*x.shape[:-1], *y.shape[1:]))[()]
    if expected.is_scalar and dtype and dtype is not BOOL:
        return trace.scalar(_dot_product(trace, x, y, dtype))
    columns = y.shape[-1:] if y.ndim > 1 else ()
    shape = (*geometry.broadcast_shapes(x.shape[:-2], y.shape[:-2]), *x.shape[-2:-1], *columns)
    why = "kernels do not compute in its type"
    if dtype and dtypes.from_numpy(x.dtype) and dtypes.from_numpy(y.dtype):
        left, right = _as_stacks(x, y, dtype)
        layouts, library = [geometry.layout_of(z.alias) for z in (left, right)], library_of(trace)
        if not (why := trace.products.refusal(layouts[0], layouts[1], library)):
            product = trace.products.multiply(graph, left.read(), right.read(), layouts[1], library)
            return trace.new(graph.reshape(graph.cast(product, dtype), shape), expected.order)
    alias = geometry.dense_alias(expected.dtype, shape, expected.order)
    storage = call_known(trace, function, (x, y), {}, alias, why)
    return as_kind(trace, storage, np.generic if expected.is_scalar else np.ndarray)


def _dot_product(trace: Trace, x: Array, y: Array, dtype: DType) -> Node:
    graph = trace.graph
    factors = (composites.widen(graph, graph.cast(graph.broadcast(z.read(), x.shape), dtype)) for z in (x, y))
    return graph.cast(graph.reduce("add", graph.apply("mul", *factors), (0,)), dtype)


def _as_stacks(x: Any, y: Any, dtype: DType) -> list[Array]:
    """The factors as stacks of matrices, of one rank and one type."""
    rank = max(x.ndim, y.ndim, 2)
    stacks = [z[(None,) * (rank - z.ndim)] for z in (x, y if y.ndim > 1 else y[:, None])]
    if x.dtype == y.dtype and x.dtype.isnative:  # Two of bfloat16 stay so, although they give float32.
        return stacks
    return [z.astype(dtype.numpy, copy=False) for z in stacks]


@rule(np.tensordot)
def tensordot(trace: Trace, a: Any, b: Any, axes: Any = 2) -> Any:
    x, y, axes = asarray(trace, a), asarray(trace, b), trace.concrete(axes)
    if isinstance(axes, int) and not 0 <= axes <= min(x.ndim, y.ndim):
        raise Unsupported("it sums over axes that it lacks")
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    try:
        ours, theirs = (normalize_axis_tuple(each, z.ndim) for each, z in zip(pair, (x, y), strict=True))
    except (TypeError, ValueError) as error:
        raise Unsupported(str(error)) from error
    depth = [x.shape[axis] for axis in ours]
    if not sizes.same_shape(depth, [y.shape[axis] for axis in theirs]):
        raise Unsupported("its operands do not match")
    rows, columns = ([k for k in range(z.ndim) if k not in used] for z, used in ((x, ours), (y, theirs)))
    above, across = [x.shape[k] for k in rows], [y.shape[k] for k in columns]
    left = x.transpose([*rows, *ours]).reshape(math.prod(above), math.prod(depth))
    right = y.transpose([*theirs, *columns]).reshape(math.prod(depth), math.prod(across))
    return trace.call(np.dot, left, right).reshape([*above, *across])


rule(np.matmul)(functools.partial(_product, np.matmul))
rule(np.dot, np.ndarray.dot)(functools.partial(_product, np.dot))
