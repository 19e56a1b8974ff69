"""Matrix products: which are generated and which are left to the caller's library, and why."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from stridewise import targets
from stridewise.frontend.composites import widen
from stridewise.fusion.nest import TINY
from stridewise.ir.dtypes import BF16, F32
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index import Index, positions
from stridewise.ir.layout import Layout, Shape
from stridewise.ir.sizes import hint, is_static
from stridewise.options import Options
from stridewise.schedule.blocking import FEW_ROWS, prefers_dots

_LARGE = 256  # The side from which a full-width BLAS is as fast.
_MAX_UNROLLED = 36  # Elements of a factor.
_DEEP, _FEW_SUMS = 1 << 14, 4096  # A product this deep, with so few results, is split along its depth...
_PARTS = 16  # ...into this many.


class Library(NamedTuple):
    """What would multiply otherwise."""

    on_gpu: bool = False
    is_narrow: bool = False  # It uses half of this CPU's vector width.
    has_halves: bool = True  # It has fast kernels for 16-bit floats.


@dataclass(frozen=True)
class Products:
    """The policy for one compilation."""

    EVERY: ClassVar[Products]

    target: str | None = None
    untested: bool = False  # Use a GPU's kernels although they have not been checked on hardware.
    every: bool = False  # Generate all that can be, for a consumer that has no library to call.

    @staticmethod
    def of(options: Options, ahead_of_time: bool = False) -> Products:
        return Products(options.target, options.emulate or ahead_of_time)

    @property
    def _target(self) -> targets.Target:
        return targets.lookup(self.target or "cpu")

    def refusal(self, a: Layout, b: Layout, library: Library) -> str:
        """Why `a @ b` is left to the library; empty if it is generated."""
        if a.dtype is not b.dtype or 0 in (*a.shape, *b.shape) or a.dtype.kind == "b":
            return "its factors are empty, boolean or of two types"
        if self.every:
            return ""
        gpu = self._target.gpu
        if gpu and a.dtype not in gpu.matrix_dtypes:
            return f"{self.target} has no generated product of {a.dtype}"
        if gpu or library.on_gpu:
            return "" if gpu and self.untested else "the generated product has not been timed on a GPU"
        if not a.dtype.is_float or (a.dtype.is_half and not library.has_halves):
            return ""  # The library has only plain loops for these.
        if a.dtype.is_half:
            in_pairs = self._in_pairs(b, library, -2) and not self._target.has_matrix_unit
            few = FEW_ROWS if in_pairs else FEW_ROWS // 2
            return "" if a.shape[-2] <= few else f"beyond {few} rows it is faster on 16-bit floats"
        small = min(hint(b.shape[-2:])) < _LARGE
        if library.is_narrow or small or a.shape[-2] < _LARGE:
            return ""
        return f"it is as fast once every side is {_LARGE} or more"

    def _in_pairs(self, b: Layout, library: Library, depth: int) -> bool:
        """Whether to multiply bfloat16 in pairs. That flushes subnormals, as such a library does itself."""
        return b.dtype is BF16 and b.strides[depth] == 2 and library.has_halves and self._target.has_pair_dots

    def multiply(
        self, graph: Graph, a: Node, b: Node, b_layout: Layout, library: Library, transposed: bool = False
    ) -> Node:
        """`a @ b`, or `a @ b.mT`, of matrices or of stacks of them that broadcast. 16-bit floats give
        float32, and `a` may be that already."""
        depth = -1 if transposed else -2
        if transposed:
            *stack, row, column = range(len(b.shape))
            b = graph.transpose(b, (*stack, column, row))
        if self._target.gpu or self.every:
            return _contract(graph, graph.strided(graph.cast(a, b.dtype)), graph.strided(b))
        if _is_pointwise(a.shape[-2], a.shape[-1], b.shape[-1]):
            terms = graph.apply("mul", *_spread(graph, a, b))
            return graph.reduce("add", terms, [len(a.shape) - 1])
        # Dot products run vectors along the depth, so they need both factors contiguous there.
        dots = b_layout.strides[depth] == b.dtype.size and prefers_dots(
            a.shape[-2], a.shape[-1], b.dtype, F32 if b.dtype.is_half else b.dtype, self._target
        )
        a = a if self._in_pairs(b_layout, library, depth) else widen(graph, a)
        a, b = graph.strided(a, len(a.shape) - 1 if dots else None), graph.strided(b, widens=True)
        return _contract_in_parts(graph, a, b) if _is_deep(a.shape, b.shape[-1]) else _contract(graph, a, b)


Products.EVERY = Products(every=True)


def _spread(graph: Graph, a: Node, b: Node) -> tuple[Node, Node]:
    """Both factors over the batch, the rows, the depth and the columns."""
    batch = tuple(m if n == 1 else n for n, m in zip(a.shape[:-2], b.shape[:-2], strict=True))
    shape = (*batch, *a.shape[-2:], b.shape[-1])
    *stack, row, depth, column = positions(shape)

    def factor(x: Node, *matrix: Index) -> Node:
        index = [*(i * (n != 1) for i, n in zip(stack, x.shape, strict=False)), *matrix]
        return widen(graph, graph.view(x, shape, index))

    return factor(a, row, depth), factor(b, depth, column)


def _contract(graph: Graph, a: Node, b: Node) -> Node:
    return graph.contract(*_spread(graph, a, b), len(a.shape) - 1)


def _is_deep(left: Shape, columns: int) -> bool:
    """Whether only the depth is long enough to share between threads."""
    return is_static((left, columns)) and left[-1] >= _DEEP and math.prod(left[:-1]) * columns <= _FEW_SUMS


def _contract_in_parts(graph: Graph, a: Node, b: Node) -> Node:
    """The sum of a batch of products over equal parts of the depth, and of one over what is left."""

    def parts(start: int, count: int, length: int) -> Node:
        def factor(x: Node, axis: int) -> Node:
            sizes = [count, *x.shape]
            sizes[axis] = length
            part, *index = positions(tuple(sizes))
            index[axis] += part * length + start
            return graph.view(x, tuple(sizes), index)

        return graph.reduce("add", _contract(graph, factor(a, -1), factor(b, -2)), [0])

    length, left = divmod(a.shape[-1], _PARTS)
    whole = parts(0, _PARTS, length)
    return graph.apply("add", whole, parts(length * _PARTS, 1, left)) if left else whole


def _is_pointwise(rows: int, depth: int, columns: int) -> bool:
    """Whether an ordinary kernel does better, since it unrolls a tiny matrix or uses each element once."""
    matrices = [sides for sides in ((depth, columns), (rows, depth)) if is_static(sides)]
    tiny = any(max(sides) <= TINY and math.prod(sides) <= _MAX_UNROLLED for sides in matrices)
    return tiny or depth == 1 or columns == 1
