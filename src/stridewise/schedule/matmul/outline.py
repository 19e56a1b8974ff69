"""The outline of a product on tensor cores: its passes, its tiling, and what goes through shared memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Access, Buffer, Terms, estimate, is_masked, stride_of
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis
from stridewise.ir.sizes import hint
from stridewise.schedule.bulk import refusals
from stridewise.schedule.factors import Factors, ProductGroup
from stridewise.schedule.gpu_outline import GpuOutline
from stridewise.schedule.matmul.tilings import Demands, Problem, choose_tiling
from stridewise.schedule.matmul.tree import Copying
from stridewise.schedule.outline import Tiles, with_counts
from stridewise.targets import Gpu
from stridewise.targets.fragments import COLUMN, DEPTH, ELEMENT, PIECE, ROW
from stridewise.targets.tensor_map import can_store

_MAX_RIGHTS, _MAX_INPUTS, _MAX_OUTPUTS = 2, 1, 2
_STORE_COST = 4


class Operand(NamedTuple):
    """A load, or the place of a store, as a matrix: its slow and fast axes by name, and how it is copied."""

    load: Node
    axes: dict[str, Axis]
    copying: Copying
    refusal: str  # Why not by TMA.


class Sweep(NamedTuple):
    depth: Axis
    left: Operand
    rights: dict[Node, Operand]  # By the load that stands for the product.


class MatmulOutline(GpuOutline):
    """Without `aligned`, it assumes no more of any address than an element needs."""

    def __init__(
        self,
        terms: Terms,
        found: ProductGroup,
        escaping: Collection[Buffer],
        gpu: Gpu,
        use_bulk: bool,
        aligned: bool,
    ) -> None:
        self._products, self.row, self.column = _oriented(found)
        self._terms, self._aligned = terms, aligned
        self.batch = [axis for axis in found.epilogue.nests[0].axes if axis not in (self.row, self.column)]
        axes = (*self.batch, self.row, self.column)
        group = Group(tuple(replace(nest, axes=axes) for nest in found.epilogue.nests), frozenset(axes))
        super().__init__(group, escaping, gpu, use_bulk and aligned and gpu.has_warpgroups)

    @property
    def template(self) -> str:
        return "matmul"

    @property
    def lanes(self) -> int:
        return 2 if self._aligned and self.column.extent % 2 == 0 else 1

    def _contiguous_axis(self, load: Node, lane: Axis) -> None:
        return None

    def _tile(self) -> tuple[Tiles, Tiles]:
        self.sweeps = self._sweeps()
        self.inputs, self.outputs = (self._inputs(), self._outputs()) if self.gpu.has_warpgroups else ({}, {})
        factors = [factor for sweep in self.sweeps for factor in (sweep.left, *sweep.rights.values())]
        self.demands = Demands(
            tuple(len(sweep.rights) for sweep in self.sweeps),
            len(self.inputs),
            len(self.outputs),
            any(factor.copying is Copying.ELEMENTS for factor in factors),
        )
        depths = tuple(sweep.depth.extent for sweep in self.sweeps)
        cost = sum(nest.cost for nest in self.group.nests) + _STORE_COST
        problem = Problem(estimate(self.batch), *hint((self.row.extent, self.column.extent, depths, cost)))
        self.tiling = choose_tiling(problem, self.demands, self.gpu)
        tiles = dict.fromkeys(self.batch, 1) | {self.row: self.tiling.rows, self.column: self.tiling.columns}
        return with_counts(tiles)

    def _sweeps(self) -> list[Sweep]:
        sweeps: list[Sweep] = []
        for result, (left, right, depth) in self._products.items():
            sharing = (s for s in sweeps if s.depth is depth and s.left.load is left)
            sweep = next((s for s in sharing if len(s.rights) < _MAX_RIGHTS), None)
            if not sweep:
                sweeps.append(sweep := Sweep(depth, self._operand(left, {ROW: self.row, DEPTH: depth}), {}))
            sweep.rights[result] = self._operand(right, {COLUMN: self.column, DEPTH: depth})
        return sweeps

    def _inputs(self) -> dict[Access, Operand]:
        """Operands as large as the result, such as a residual."""
        loads = [load for load in dict.fromkeys(self.group.inputs) if load not in self._products]
        readings = Counter(load.attr for load in loads)
        plain = [load for load in loads if not is_masked(load) and readings[load.attr] == 1]
        # At a ragged edge, a copy of elements reads some of another warp's, which that may be overwriting.
        in_place = self.group.writes_argument
        chosen = [each for each in self._whole(plain) if not (in_place and each.copying is Copying.ELEMENTS)]
        return {operand.load.attr: operand for operand in chosen[:_MAX_INPUTS]}

    def _outputs(self) -> dict[Access, Operand]:
        """Results that TMA can store."""
        stored = [
            self._terms.load(nest.target)
            for nest in self.group.nests
            if nest.target and self.in_memory(nest.target.buffer)
        ]
        chosen = [
            operand
            for operand in self._whole(stored)
            if operand.copying is Copying.BULK and can_store([*operand.axes.values()][-1].extent * ELEMENT)
        ]
        return {operand.load.attr: operand for operand in chosen[:_MAX_OUTPUTS]}

    def _whole(self, loads: list[Node]) -> list[Operand]:
        """Those that are plain matrices of 16-bit elements, and move along both rows and columns."""
        return [
            self._operand(load, {ROW: self.row, COLUMN: self.column})
            for load in loads
            if load.dtype.size == ELEMENT and load.attr.address.is_affine and not load.attr.swapped
            if stride_of(load, self.row) and stride_of(load, self.column)
        ]

    def _operand(self, load: Node, axes: dict[str, Axis]) -> Operand:
        address = load.attr.address
        slow, fast = sorted(axes, key=lambda name: -_closeness(stride_of(load, axes[name])))
        axes = {name: axes[name] for name in (slow, fast)}
        steps = [address.constant, *(step for atom, step in address.terms.items() if atom is not axes[fast])]
        in_pieces = (
            self._aligned
            and stride_of(load, axes[fast]) == ELEMENT
            and all(step % (PIECE * ELEMENT) == 0 for step in steps)
        )
        copying, refusal = Copying.PIECES if in_pieces else Copying.ELEMENTS, ""
        if self._use_bulk:
            spanned = [*self.batch, *axes.values()]
            refusal = "; ".join(refusals(load.attr, spanned, False))
            if any(axis.extent == 1 for axis in spanned):
                refusal = "it is a lone row or column"
            copying = copying if refusal else Copying.BULK
        return Operand(load, axes, copying, refusal)


def _closeness(stride: int) -> float:
    """Least for the axis that neighbouring threads should follow."""
    return abs(hint(stride)) or float("inf")


def _oriented(found: ProductGroup) -> tuple[dict[Node, Factors], Axis, Axis]:
    """The products, the row and the column. A thread holds neighbouring columns, so if the last result is
    contiguous along the rows, this gives the transposed products instead. A lone row gets an axis of one."""
    products, row, column = found.products, found.row, found.column
    target = found.epilogue.nests[-1].target
    assert target
    along_rows, along_columns = (
        _closeness(target.address.terms.get(a, 0) if a else 0) for a in (row, column)
    )
    if column is None or along_rows < along_columns:
        products = {result: factors.transposed() for result, factors in products.items()}
        row, column = column, row
    assert column
    return products, row or Axis(1), column
