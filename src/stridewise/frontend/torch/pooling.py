"""Rules for pooling over small windows, as one strided view of the padded input for each tap."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from stridewise.frontend.composites import Term, clamped_index
from stridewise.frontend.layers import Rows
from stridewise.frontend.torch.rules import Site, Unsupported, rule
from stridewise.frontend.torch.values import Tensor
from stridewise.ir import sizes
from stridewise.ir.dtypes import I64
from stridewise.ir.graph import Node
from stridewise.ir.index import dot, positions
from stridewise.ir.layout import Shape, dense_strides

_MAX_TAPS = 27


class Windows:
    """The windows over the last `rank` axes of a tensor, one for each element of the result."""

    def __init__(
        self, site: Site, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any = 1
    ) -> None:
        def per_axis(numbers: Any) -> Shape:
            return (tuple(numbers) if isinstance(numbers, Sequence) else (numbers,)) * rank

        self.graph, self.shape, self.rank = site.graph, site.shape, rank
        self.kernel, self.stride, self.padding, self.dilation = (
            per_axis(numbers)[:rank] for numbers in (kernel, stride or kernel, padding, dilation)
        )
        if math.prod(self.kernel) > _MAX_TAPS or 0 in self.shape:
            raise Unsupported

    def taps(self, x: Node, border: Any, starts: Shape | None = None) -> Iterator[Term]:
        """Each element of the windows, in C order. `x` begins at `starts`, by default after the padding."""
        graph, outer, starts = self.graph, len(x.shape) - self.rank, starts or self.padding
        reach = zip(self.shape[outer:], self.stride, self.kernel, self.dilation, strict=True)
        ends = [(count - 1) * step + (taps - 1) * gap + 1 for count, step, taps, gap in reach]
        extents = [max(end, start + n) for end, start, n in zip(ends, starts, x.shape[outer:], strict=True)]
        filled = graph.constant(border, x.dtype, (*x.shape[:outer], *extents))
        padded = graph.place(filled, x, (0,) * outer + starts, (1,) * len(x.shape))
        index = positions(self.shape)
        for tap in itertools.product(*map(range, self.kernel)):
            steps = zip(index[outer:], self.stride, tap, self.dilation, strict=True)
            inner = [i * step + k * gap for i, step, k, gap in steps]
            yield Term(graph, graph.view(padded, self.shape, (*index[:outer], *inner)))


def _max_pool(rank: int, site: Site, x: Tensor, *geometry: Any) -> tuple[Term, Term]:
    """The position is that of the first maximum, or of the last NaN."""
    windows, node = Windows(site, rank, *geometry[:4]), site.graph.cast(x.node, site.own(x).dtype)
    flat = dot(positions(x.shape)[-rank:], dense_strides(x.shape[-rank:]))
    values = list(windows.taps(node, node.dtype.lowest))
    best = functools.reduce(lambda a, b: a.apply("max", b), values)
    position = best.cast(I64).lift(-1)
    for value, at in zip(values, windows.taps(site.graph.iota(x.shape, flat), -1), strict=True):
        position = position.replace(value.equals(best) & (position < 0) | value.differs(value), at)
    return best, position


def _max_pool_backward(rank: int, site: Site, grad: Tensor, x: Tensor, *rest: Any) -> Node:
    graph, outer = site.graph, x.shape[:-rank]
    zeros = site.term(0, shape=(*outer, math.prod(x.shape[-rank:]))).node
    position = clamped_index(graph, rest[-1].node, zeros.shape[-1])
    at = [graph.iota(grad.shape, i) for i in positions(grad.shape)[:-rank]]
    return graph.scatter(zeros, site.own(grad).node, [*at, position], "add")


def _average_pool(rank: int, site: Site, x: Tensor, *geometry: Any) -> Term:
    kernel, stride, padding, _, counts_padding, divisor = geometry
    windows, value = Windows(site, rank, kernel, stride, padding), site.own(x)
    if not x.dtype.is_float:
        raise Unsupported
    total: Term = functools.reduce(operator.add, windows.taps(value.node, 0))
    if divisor:
        return total / total.lift(divisor)
    margins = windows.padding if counts_padding else (0,) * rank
    counted = (
        *x.shape[:-rank],
        *(n + 2 * margin for n, margin in zip(x.shape[-rank:], margins, strict=True)),
    )
    ones = windows.taps(site.term(1, shape=counted).node, 0, (0,) * rank if counts_padding else None)
    count: Term = functools.reduce(operator.add, ones)
    return total / count


def _average_pool_backward(rank: int, site: Site, grad: Tensor, x: Tensor, *geometry: Any) -> Term:
    """For windows that tile `x`, and are at most 2 wide. PyTorch is faster on wider ones."""
    windows, divisor = Windows(site, rank, *geometry[:3]), geometry[-1]
    pairs = list(zip(grad.shape[-rank:], windows.kernel, strict=True))
    is_tiling = windows.stride == windows.kernel and not any(windows.padding) and windows.kernel[-1] <= 2
    if not is_tiling or not sizes.same_shape([count * taps for count, taps in pairs], x.shape[-rank:]):
        raise Unsupported
    shape = (*x.shape[:-rank], *itertools.chain(*pairs))
    tiles = Rows(site.graph, shape, tuple(range(x.ndim - rank + 1, len(shape), 2)))
    return tiles.spread(site.own(grad) / (divisor or math.prod(windows.kernel)))


for _rank in (2, 3):
    rule(f"avg_pool{_rank}d_backward")(functools.partial(_average_pool_backward, _rank))
    rule(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    rule(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_max_pool_backward, _rank))
    rule(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
