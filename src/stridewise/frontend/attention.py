"""Attention, for every front end: two matrix products around a softmax, which a CPU fuses into one chain."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from stridewise.frontend import composites, layers
from stridewise.frontend.composites import Term
from stridewise.ir.dtypes import BOOL
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index import positions
from stridewise.ir.layout import Shape
from stridewise.ir.sizes import ceil_div, is_static

_CAUSAL_BAND, _MAX_CAUSAL_BANDS = 256, 8  # The fewest queries in a band, and the most bands.

Multiply = Callable[[Node, Node, bool], Node]
"""`a @ b`, or `a @ b.mT` if the flag is set. 16-bit floats give float32, and `a` may be that already."""


class Attention(NamedTuple):
    """`mask` has the shape of the scores, and `scale` has no axes. Keys and values may have fewer heads."""

    graph: Graph
    multiply: Multiply
    scale: Node | None  # By default, one over the root of the query's width.
    causal: bool
    mask: Node | None

    def apply(self, batch: Shape, query: Node, key: Node, value: Node) -> tuple[Node, Node]:
        """The result, and the logarithm of each softmax's sum."""
        query, key, value = (self._over(batch, x) for x in (query, key, value))
        queries, keys = query.shape[-2], key.shape[-2]
        if not (self.causal and is_static((queries, keys)) and queries >= 2 * _CAUSAL_BAND):
            return self._band(query, key, value, self.mask, 0)
        # Each band of queries skips the keys that it can't see.
        results, step = [], max(_CAUSAL_BAND, ceil_div(queries, _MAX_CAUSAL_BANDS))
        for start in range(0, queries, step):
            rows, seen = min(step, queries - start), min(start + step, keys)
            mask = self.mask and self._part(self.mask, start, rows, seen)
            band = self._part(query, start, rows, query.shape[-1])
            seen_key, seen_value = (self._part(x, 0, seen, x.shape[-1]) for x in (key, value))
            results.append(self._band(band, seen_key, seen_value, mask, start))
        outputs, sums = (
            composites.concatenate(self.graph, each, len(batch)) for each in zip(*results, strict=True)
        )
        return outputs, sums

    def _over(self, batch: Shape, x: Node) -> Node:
        """A view with the whole batch, in which each run of heads shares one of the operand's."""
        *stack, row, column = positions(shape := (*batch, *x.shape[-2:]))
        own = list(zip(stack, batch, strict=True))[len(shape) - len(x.shape) :]
        index = [i * 0 if n == 1 else i // (whole // n) for (i, whole), n in zip(own, x.shape, strict=False)]
        return self.graph.view(x, shape, [*index, row, column])

    def _part(self, x: Node, start: int, rows: int, columns: int) -> Node:
        *stack, row, column = positions(shape := (*x.shape[:-2], rows, columns))
        return self.graph.view(x, shape, [*stack, row + start, column])

    def _band(self, query: Node, key: Node, value: Node, mask: Node | None, start: int) -> tuple[Node, Node]:
        graph = self.graph
        scores = Term(graph, self.multiply(query, key, True))
        shape = scores.node.shape
        width = Term(graph, graph.constant(query.shape[-1], scores.dtype))
        scores *= Term(graph, graph.broadcast(self.scale or (1 / width.apply("sqrt")).node, shape))
        if mask:
            extra = Term(graph, mask)
            scores = scores.replace(~extra, -math.inf) if mask.dtype is BOOL else scores + extra
        if self.causal:
            scores = layers.triangle(scores, start, lower=True, fill=-math.inf)
        rows = layers.Rows(graph, shape, (len(shape) - 1,))
        top = rows.fold("max", scores)
        blind = top.equals(-math.inf)  # A query that sees no key gives zeros.
        top = top.replace(blind, 0)
        weights = (scores - rows.spread(top)).apply("exp")
        total = rows.fold("add", weights).replace(blind, 1)
        # Dividing last spares a pass over the weights.
        mixed = Term(graph, self.multiply(weights.node, value, False))
        result = mixed * layers.Rows(graph, mixed.node.shape, rows.axes).spread(1 / total)
        return result.node, (top + total.apply("log")).node
