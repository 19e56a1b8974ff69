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
from stridewise.frontend.products import Library
from stridewise.ir import dtypes, sizes
from stridewise.ir.dtypes import BOOL


def library_of(trace: Trace) -> Library:
    return Library(on_gpu=trace.array_type is not np.ndarray, has_halves=False)


def _product(function: Any, trace: Trace, a: Any, b: Any, /, *args: Any, **options: Any) -> Any:
    x, y = asarray(trace, a), asarray(trace, b)
    ranks = sorted((x.ndim, y.ndim))
    if args or options or not ranks[0] or (function is not np.matmul and ranks[1] > 2):
        raise Unsupported("its product is not a plain matrix product")
    if x.dtype.hasobject or y.dtype.hasobject or not sizes.equal(x.shape[-1], y.shape[-min(y.ndim, 2)]):
        raise Unsupported("its matrices do not match")
    expected = geometry.forecast(function, geometry.pattern_of(x.alias), geometry.pattern_of(y.alias))
    graph, kind = trace.graph, dtypes.from_numpy(expected.dtype)
    if expected.is_scalar and kind and kind is not BOOL:
        factors = (
            composites.widen(graph, graph.cast(graph.broadcast(z.read(), x.shape), kind)) for z in (x, y)
        )
        return trace.scalar(graph.cast(graph.reduce("add", graph.apply("mul", *factors), (0,)), kind))
    columns = y.shape[-1:] if y.ndim > 1 else ()
    shape = (*geometry.broadcast_shapes(x.shape[:-2], y.shape[:-2]), *x.shape[-2:-1], *columns)
    why = "kernels do not compute in its type"
    if kind and all(dtypes.from_numpy(z.dtype) for z in (x, y)):
        rank = max(x.ndim, y.ndim, 2)
        left, right = (z[(None,) * (rank - z.ndim)] for z in (x, y if y.ndim > 1 else y[:, None]))
        if (
            x.dtype != y.dtype or not x.dtype.isnative
        ):  # Two bfloat16 factors give float32, and stay as they are.
            left, right = (z.astype(kind.numpy, copy=False) for z in (left, right))
        layouts = geometry.layout_of(left.alias), geometry.layout_of(right.alias)
        if not (why := trace.products.refusal(*layouts, library_of(trace))):
            product = trace.products.multiply(graph, left.read(), right.read(), layouts[1], library_of(trace))
            return trace.new(graph.reshape(graph.cast(product, kind), shape), expected.order)
    alias = geometry.dense_alias(expected.dtype, shape, expected.order)
    storage = call_known(trace, function, (x, y), {}, alias, why)
    return as_kind(trace, storage, np.generic if expected.is_scalar else np.ndarray)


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
    if depth != [y.shape[axis] for axis in theirs]:
        raise Unsupported("its operands do not match")
    rows, columns = ([k for k in range(z.ndim) if k not in used] for z, used in ((x, ours), (y, theirs)))
    above, across = [x.shape[k] for k in rows], [y.shape[k] for k in columns]
    left = x.transpose([*rows, *ours]).reshape(math.prod(above), math.prod(depth))
    right = y.transpose([*theirs, *columns]).reshape(math.prod(depth), math.prod(across))
    return trace.call(np.dot, left, right).reshape([*above, *across])


rule(np.matmul)(functools.partial(_product, np.matmul))
rule(np.dot, np.ndarray.dot)(functools.partial(_product, np.dot))
