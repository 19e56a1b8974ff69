"""Matrix products: which are generated and which are left to the caller's library, and why."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from stridewise import targets
from stridewise.frontend.composites import widen
from stridewise.fusion.nest import TINY
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index import Index, positions
from stridewise.ir.layout import Layout
from stridewise.ir.sizes import hint, is_static
from stridewise.options import Options
from stridewise.schedule.blocking import DOT_ROWS, FEW_ROWS

_LARGE = 256
_MAX_UNROLLED = 36


class Library(NamedTuple):
    """What would multiply otherwise. A narrow one uses half of this CPU's vector width."""

    on_gpu: bool = False
    is_narrow: bool = False
    has_halves: bool = True


@dataclass(frozen=True)
class Products:
    """The policy for one compilation."""

    EVERY: ClassVar[Products]

    target: str | None = None
    untested: bool = False  # Use a GPU's kernels although they have not been checked on hardware.
    every: bool = False

    @staticmethod
    def of(options: Options, ahead_of_time: bool = False) -> Products:
        return Products(options.target, options.emulate or ahead_of_time)

    @property
    def on_cpu(self) -> bool:
        return not (self.target and targets.lookup(self.target).gpu)

    def multiply(self, graph: Graph, a: Node, b: Node, b_layout: Layout, transposed: bool = False) -> Node:
        """`a @ b`, or `a @ b.mT`. Only a CPU takes factors of two types."""
        if transposed:
            *stack, row, column = range(len(b.shape))
            b = graph.transpose(b, (*stack, column, row))
        dots = b_layout.strides[-1 if transposed else -2] == b.dtype.size
        return matrix_product(graph, a if self.on_cpu else graph.cast(a, b.dtype), b, self.on_cpu, dots)

    def refusal(self, a: Layout, b: Layout, library: Library) -> str:
        """Why `a @ b` is left to the library; empty if it is generated."""
        if a.dtype is not b.dtype or 0 in (*a.shape, *b.shape) or a.dtype.kind == "b":
            return "its factors are empty, boolean or of two types"
        if self.every:
            return ""
        gpu = targets.lookup(self.target).gpu if self.target else None
        if gpu and a.dtype not in gpu.matrix_dtypes:
            return f"{self.target} has no generated product of {a.dtype}"
        if gpu or library.on_gpu:
            return "" if gpu and self.untested else "the generated product has not been timed on a GPU"
        return _cpu_refusal(a, b, library)


Products.EVERY = Products(every=True)


def _cpu_refusal(a: Layout, b: Layout, library: Library) -> str:
    dtype, (rows, depth), columns = a.dtype, a.shape[-2:], b.shape[-1]
    if not dtype.is_float or (dtype.is_half and not library.has_halves):
        return ""  # The library has only plain loops for these.
    if dtype.is_half:
        few = FEW_ROWS // 2
        return (
            "" if rows <= few else f"beyond {few} rows it is faster, with the CPU's own 16-bit instructions"
        )
    if library.is_narrow or min(hint((depth, columns))) < _LARGE or rows < _LARGE:
        return ""
    return f"it is as fast once every side is {_LARGE} or more"


def matrix_product(graph: Graph, a: Node, b: Node, on_cpu: bool, dots: bool) -> Node:
    """`a @ b`, of matrices or of stacks of them that broadcast. 16-bit floats give float32. `dots` says
    that `b` is contiguous along the depth, so that it may pay for `a` to be."""
    batch = tuple(m if n == 1 else n for n, m in zip(a.shape[:-2], b.shape[:-2], strict=True))
    shape, axis = (*batch, *a.shape[-2:], b.shape[-1]), len(batch) + 1
    *stack, row, depth, column = positions(shape)

    def spread(x: Node, *matrix: Index) -> Node:
        index = [*(i * (n != 1) for i, n in zip(stack, x.shape, strict=False)), *matrix]
        return widen(graph, graph.view(x, shape, index))

    if on_cpu and _is_pointwise(*shape[-3:]):
        return graph.reduce(
            "add", graph.apply("mul", spread(a, row, depth), spread(b, depth, column)), [axis]
        )
    if not on_cpu:
        a, b = graph.strided(a), graph.strided(b)
    elif shape[-1] == 1:
        a, b = graph.strided(a, widens=True), graph.strided(widen(graph, b), axis - 1)
    else:
        dots = dots and hint(shape[-3]) <= DOT_ROWS
        a, b = graph.strided(widen(graph, a), axis if dots else None), graph.strided(b, widens=True)
    return graph.contract(spread(a, row, depth), spread(b, depth, column), axis)


def _is_pointwise(rows: int, depth: int, columns: int) -> bool:
    """Whether an ordinary kernel does better, since it unrolls a tiny matrix or there is just one sum."""
    matrices = [sides for sides in ((depth, columns), (rows, depth)) if is_static(sides)]
    tiny = any(max(sides) <= TINY and math.prod(sides) <= _MAX_UNROLLED for sides in matrices)
    return tiny or depth == 1 or (rows, columns) == (1, 1)
