"""The outline of a matrix product on a CPU.

With few rows a product is bound by reading its right factor, the weights, so each task streams its own
columns of them as they lie, with no packed copy to make or to go stale. The task leaves its tile of the
product in scratch, and the rest of the group, the epilogue, runs over that tile like any pointwise kernel.
"""

from __future__ import annotations

from collections.abc import Collection

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Access, Buffer, Terms, axes_of, volume
from stridewise.ir import sizes
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis, Index
from stridewise.ir.sizes import ceil_div
from stridewise.schedule import tree
from stridewise.schedule.build import Assembler, Launch
from stridewise.schedule.factors import Factors, ProductGroup, find_products, stride_of
from stridewise.schedule.outline import Outline
from stridewise.schedule.tree import MAX_VECTOR_BYTES, Statement, Walk
from stridewise.targets import Target

_ROWS = 64
_DOT_COLUMNS = 48  # Whole blocks of the inner kernel, and whole vectors of the epilogue.
_STRIP, _MAX_STRIPS, _TASKS = 64, 16, 4
_STREAM_COST = 4  # Of fetching a weight, in the units of `Launch.work`.


def assemble_products(
    terms: Terms, group: Group, escaping: Collection[Buffer], target: Target
) -> Launch | None:
    found = find_products(terms, group)
    if not found or not found.column:
        return None
    if not all(
        _dots(f) or stride_of(f.right, found.column) == f.right.dtype.size for f in found.products.values()
    ):
        return None
    return _ProductAssembler(_ProductOutline(found, escaping)).launch()


def _dots(factors: Factors) -> bool:
    return all(stride_of(load, factors.depth) == load.dtype.size for load in factors[:2])


class _ProductOutline(Outline):
    def __init__(self, found: ProductGroup, escaping: Collection[Buffer]) -> None:
        self.products, self.row = found.products, found.row
        super().__init__(found.epilogue, escaping)

    @property
    def template(self) -> str:
        return "matmul"

    def _contiguous_axis(self, load: Node, lane: Axis) -> None:
        return None

    def _tile(self) -> tuple[dict[Axis, int], dict[Axis, int]]:
        assert self.lane
        dots = all(map(_dots, self.products.values()))
        tiles = dict.fromkeys(self.outer, 1)
        tiles[self.lane] = _DOT_COLUMNS if dots else sizes.call(_strips, self.lane.extent)
        tiles |= {self.row: sizes.minimum(self.row.extent, _ROWS)} if self.row else {}
        return tiles, {axis: ceil_div(axis.extent, tile) for axis, tile in tiles.items()}


def _strips(columns: int) -> int:
    """Wide tiles, so that a task reads long runs of each row of the weights."""
    tasks = ceil_div(columns, _STRIP * _MAX_STRIPS * _TASKS) * _TASKS
    return ceil_div(columns, tasks * _STRIP) * _STRIP


class _ProductAssembler(Assembler):
    outline: _ProductOutline

    def _tiles(self) -> tuple[list[Statement], Axis | None]:
        outline = self.outline
        return [self._product(tile) for tile in outline.products], outline.row or outline.lane

    def _product(self, tile: Node) -> tree.Product:
        outline, operands, staging = self.outline, self.operands, self.staging
        left, right, depth = factors = outline.products[tile]
        self.work += volume([*outline.outer, depth]) + _STREAM_COST * volume(axes_of(right.attr.address))
        for load in (left, right):
            self._note(load.attr, Walk.FACTOR)
            self.traffic += volume(axes_of(load.attr.address)) * load.dtype.size
        row, column, size = outline.row, outline.lane, tile.dtype.size
        assert column
        axes, height = ([row, column], outline.tiles[row]) if row else ([column], 1)
        pitch = outline.tiles[column] * size + MAX_VECTOR_BYTES
        buffer = self.task.reserve(height * pitch, staging.origins(axes), tile)
        staging.incoming[tile.attr] = Access(
            buffer, Index({column: size, row: pitch} if row else {column: size})
        )

        def matrix(load: Node, axis: Axis | None) -> tree.Matrix:
            corner = staging.corner(load, [*axes, depth])
            return tree.Matrix(load.dtype, corner, staging.stride(load, axis), staging.stride(load, depth))

        rows = staging.length(row) if row else operands.integer(1)
        extents = rows, staging.length(column), staging.length(depth)
        scratch = self.task.windows[buffer].base, operands.parameter((row, pitch), pitch)
        return tree.Product(
            tile.dtype, _dots(factors), *extents, matrix(left, row), matrix(right, column), *scratch
        )
