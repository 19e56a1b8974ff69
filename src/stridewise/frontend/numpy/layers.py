"""The rules of `stridewise.nn` for NumPy arrays. Each takes all of its function's arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from stridewise.frontend import composites, layers
from stridewise.frontend.attention import Attention, Multiply
from stridewise.frontend.composites import Term
from stridewise.frontend.layers import Rows
from stridewise.frontend.numpy.geometry import broadcast_shapes, layout_of, order_like
from stridewise.frontend.numpy.operands import asarray, fitted, node_of, operand
from stridewise.frontend.numpy.products import library_of
from stridewise.frontend.numpy.trace import Trace
from stridewise.frontend.numpy.tracer import Array
from stridewise.ir import dtypes, sizes
from stridewise.ir.dtypes import F32, F64, I64
from stridewise.ir.graph import Node
from stridewise.ir.layout import Shape


class _Input:
    """The first operand, which decides the result's dtype and layout. Integers give float64."""

    def __init__(self, trace: Trace, value: Any) -> None:
        self.trace, self.array = trace, _real(trace, value)
        given = self.array.read().dtype
        self.dtype, self.shape = given if given.is_float else F64, self.array.shape
        self.x = self.term(self.array)

    def term(self, value: Any, shape: Shape | None = None) -> Term:
        node = node_of(self.trace, operand(self.trace, value), F32 if self.dtype.is_half else self.dtype)
        return Term(self.trace.graph, fitted(self.trace, node, self.shape if shape is None else shape))

    def optional(self, value: Any, shape: Shape | None = None) -> Term | None:
        return None if value is None else self.term(_real(self.trace, value), shape)

    def rows(self, *axes: Any) -> Rows:
        found = (normalize_axis_index(self.trace.concrete(axis), len(self.shape)) for axis in axes)
        return Rows(self.trace.graph, self.shape, tuple(found))

    def trailing(self, weight: Any, eps: Any) -> tuple[Rows, Term]:
        """The rows that a norm's weight spans, and `eps` for each."""
        rows = self.rows(*range(-1 if weight is None else -_real(self.trace, weight).ndim, 0))
        return rows, self.term(eps, self.shape[: len(self.shape) - len(rows.axes)])

    def result(self, value: Term) -> Any:
        order = order_like(self.array.alias) if value.node.shape == self.shape else None
        return self.trace.result(value.cast(self.dtype).node, order)


def _real(trace: Trace, value: Any) -> Array:
    array = asarray(trace, value)
    if dtypes.from_numpy(array.dtype) is None:
        raise TypeError(
            f"expected an array of floats or integers, found {array.dtype}; convert it with astype"
        )
    return array


def _pointwise(formula: Callable[..., Term]) -> Callable[..., Any]:
    def trace_formula(trace: Trace, x: Any, *settings: Any) -> Any:
        given = _Input(trace, x)
        return given.result(formula(given.x, *map(given.term, settings)))

    return trace_formula


def _by_rows(formula: Callable[[Term, Rows], Term]) -> Callable[..., Any]:
    def trace_formula(trace: Trace, x: Any, axis: Any) -> Any:
        given = _Input(trace, x)
        return given.result(formula(given.x, given.rows(axis)))

    return trace_formula


def _one_of(name: str, found: Any, *choices: str) -> Any:
    if found not in choices:
        raise ValueError(f"expected {' or '.join(map(repr, choices))} for {name}, found {found!r}")
    return found


erf = _pointwise(lambda x: x.apply("erf"))
sigmoid = _pointwise(lambda x: x.through(composites.sigmoid))
silu, softplus, elu = _pointwise(layers.silu), _pointwise(layers.softplus), _pointwise(layers.elu)
softmax, log_softmax = map(_by_rows, (layers.softmax, layers.log_softmax))


def gelu(trace: Trace, x: Any, approximate: str) -> Any:
    given = _Input(trace, x)
    return given.result(layers.gelu(given.x, _one_of("approximate", approximate, "none", "tanh") == "tanh"))


def layer_norm(trace: Trace, x: Any, weight: Any, bias: Any, eps: Any) -> Any:
    given = _Input(trace, x)
    standard, _, _ = layers.standardize(given.x, *given.trailing(weight, eps))
    return given.result(layers.affine(standard, given.optional(weight), given.optional(bias)))


def rms_norm(trace: Trace, x: Any, weight: Any, eps: Any) -> Any:
    given = _Input(trace, x)
    normal = layers.rms_normalize(given.x, *given.trailing(weight, eps))
    return given.result(layers.affine(normal, given.optional(weight), None))


def batch_norm(trace: Trace, x: Any, mean: Any, variance: Any, weight: Any, bias: Any, eps: Any) -> Any:
    given = _Input(trace, x)
    rows, channels = given.rows(1).others, given.shape[1:2]
    if (mean is None) != (variance is None):
        raise ValueError("expected both a mean and a variance, or neither, found only one")
    if mean is None:
        centre = rows.mean(given.x)
        spread = given.x.through(lambda g, x: composites.variance(g, x, rows.axes))
    else:
        centre, spread = given.term(mean, channels), given.term(variance, channels)
    scale, shift = given.optional(weight, channels), given.optional(bias, channels)
    return given.result(
        layers.batch_norm(given.x, rows, centre, spread, scale, shift, given.term(eps, channels))
    )


def cross_entropy(trace: Trace, logits: Any, target: Any, reduction: str) -> Any:
    given, classes = _Input(trace, logits), _real(trace, target)
    if classes.dtype.kind not in "iu" or not sizes.same_shape(classes.shape, given.shape[:-1]):
        raise ValueError(
            f"expected integer targets of shape {given.shape[:-1]}, "
            f"found {classes.dtype} of shape {classes.shape}"
        )
    losses = layers.cross_entropy(given.x, given.rows(-1), Term(trace.graph, node_of(trace, classes, I64)))
    batch = Rows(trace.graph, classes.shape, tuple(range(classes.ndim)))
    if _one_of("reduction", reduction, "mean", "sum", "none") != "none":
        losses = batch.mean(losses) if reduction == "mean" else batch.fold("add", losses)
    return given.result(losses)


def attention(trace: Trace, query: Any, key: Any, value: Any, mask: Any, causal: Any, scale: Any) -> Any:
    arrays = [_real(trace, x) for x in (query, key, value)]
    batch = _attention_batch(*(x.shape for x in arrays))
    common = dtypes.from_numpy(np.result_type(*(x.dtype for x in arrays)))
    dtype = common if common and common.is_float else F64
    query, key, value = (x.astype(dtype.numpy, copy=False) for x in arrays)
    graph, given, shape = trace.graph, _Input(trace, query), (*batch, query.shape[-2], value.shape[-1])
    if 0 in shape or not key.shape[-2]:
        return trace.new(graph.constant(0, dtype, shape))
    mask = None if mask is None else _attention_mask(given, mask, (*shape[:-1], key.shape[-2]))
    scale = None if scale is None else given.term(scale, ()).node
    layer = Attention(graph, _multiplier(trace, query, key, value), scale, bool(trace.concrete(causal)), mask)
    result, _ = layer.apply(batch, query.read(), key.read(), value.read())
    return trace.new(graph.cast(result, dtype))


def _multiplier(trace: Trace, query: Any, key: Any, value: Any) -> Multiply:
    # Even a fast library loses on a CPU, since its products would need all the scores in memory.
    graph, library = trace.graph, library_of(trace)._replace(is_narrow=True)

    def generate(a: Node, b: Node, transposed: bool) -> Node:
        layout = layout_of((key if transposed else value).alias)
        return trace.products.multiply(graph, a, b, layout, library, transposed)

    def call(a: Node, b: Node, transposed: bool) -> Node:
        """In float32, since scores before scaling and sums before dividing may overflow float16."""
        left, right = (trace.new(composites.widen(graph, x)) for x in (a, b))
        product: Array = trace.call(np.matmul, left, right.mT if transposed else right)
        return product.read()

    return (
        call if trace.products.refusal(layout_of(query.alias), layout_of(key.mT.alias), library) else generate
    )


def _attention_mask(given: _Input, mask: Any, scores: Shape) -> Node:
    mask = _real(given.trace, mask)
    try:
        if mask.dtype.kind == "b":
            return fitted(given.trace, mask.read(), scores)
        return given.term(mask, scores).node
    except ValueError:
        raise ValueError(
            f"expected a mask that broadcasts to the scores' shape {scores}, found shape {mask.shape}"
        ) from None


def _attention_batch(query: Shape, key: Shape, value: Shape) -> Shape:
    shapes = f"found shapes {query}, {key} and {value}"
    are_matrices = min(map(len, (query, key, value))) >= 2
    if not (are_matrices and sizes.same_shape((value[-2], query[-1]), key[-2:]) and key[-1]):
        raise ValueError(f"expected a query (..., L, E), a key (..., S, E) and a value (..., S, V), {shapes}")

    def stack(shape: Shape) -> Shape:
        grouped = len(query) > 2 and len(shape) > 2 and shape[-3] and sizes.divides(shape[-3], query[-3])
        return (*shape[:-3], query[-3]) if grouped else shape[:-2]

    try:
        return broadcast_shapes(query[:-2], stack(key), stack(value))
    except ValueError:
        raise ValueError(
            f"expected batch axes that broadcast, and key and value heads that divide the query's, {shapes}"
        ) from None
