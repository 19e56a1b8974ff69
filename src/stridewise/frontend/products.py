"""Matrix products: which are generated and which are left to the caller's library, and why."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from stridewise import targets
from stridewise.frontend.composites import widen
from stridewise.ir.dtypes import F32
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index import Index, positions
from stridewise.ir.layout import Layout
from stridewise.ir.sizes import hint
from stridewise.options import Options

_FEW_ROWS = 32  # Up to here, a library spends longer packing the weights than multiplying by them.
_MIN_COLUMNS = 32
_MIN_DOT_DEPTH = 128  # A shorter dot product spends its time adding up the lanes.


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
    if not a.dtype.is_float or a.swapped or b.swapped:
        return "its factors are not native floats"
    depth, columns = hint(b.shape[-2:])
    if b.dtype.size not in b.strides[-2:] or columns < _MIN_COLUMNS or depth == 1:
        return "its right factor is narrow, or contiguous along neither axis"
    long_enough = b.strides[-1] == b.dtype.size or depth >= _MIN_DOT_DEPTH
    few = _FEW_ROWS // (2 if a.dtype.is_half and library.has_halves else 1)
    if (a.dtype is F32 and long_enough and library.is_narrow) or a.shape[-2] <= few:
        return ""
    return f"it is faster beyond {few} rows"


def matrix_product(graph: Graph, a: Node, b: Node, b_layout: Layout, on_cpu: bool = True) -> Node:
    """`a @ b`, of matrices or of stacks of them that broadcast. 16-bit floats give float32."""
    batch = tuple(m if n == 1 else n for n, m in zip(a.shape[:-2], b.shape[:-2], strict=True))
    shape, rank = (*batch, *a.shape[-2:], b.shape[-1]), len(batch)
    *stack, row, depth, column = positions(shape)
    along_columns = b_layout.strides[-1] == b.dtype.size

    def factor(x: Node, contiguous: int | None, *matrix: Index) -> Node:
        index = [*(i * (n != 1) for i, n in zip(stack, x.shape, strict=False)), *matrix]
        return widen(graph, graph.view(graph.strided(x, contiguous if on_cpu else None), shape, index))

    left = factor(a, None if along_columns else rank + 1, row, depth)
    return graph.contract(left, factor(b, rank + along_columns, depth, column), rank + 1)
