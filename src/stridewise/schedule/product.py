"""The matrix product template of a CPU.

A task leaves its tile of each product in scratch, and the rest of the group, the epilogue, runs over those
tiles like any pointwise kernel.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Access, Buffer, Terms, axes_of, volume
from stridewise.ir import sizes
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis, Index
from stridewise.ir.sizes import is_static, round_up
from stridewise.schedule import tree
from stridewise.schedule.blocking import STREAM_COST, Method, choose_method, choose_tiles
from stridewise.schedule.build import Assembler
from stridewise.schedule.cpu_outline import CpuOutline
from stridewise.schedule.factors import Factors, ProductGroup, find_products
from stridewise.schedule.launch import Launch
from stridewise.schedule.outline import Tiles, with_counts
from stridewise.schedule.tree import LINE, MAX_VECTOR_BYTES, TRANSPOSE_BLOCK, Statement, Walk
from stridewise.targets import Target


def assemble_products(
    terms: Terms, group: Group, escaping: Collection[Buffer], target: Target
) -> Launch | None:
    found = find_products(terms, group)
    if not found or not found.column:
        return None
    return _EpilogueAssembler(found, found.column, escaping, target).launch()


class TiledOutline(CpuOutline):
    """Its tiles are chosen for a product."""

    def __init__(self, group: Group, escaping: Collection[Buffer], tiles: Tiles, target: Target) -> None:
        self._tiles = tiles
        super().__init__(group, escaping, target)

    @property
    def template(self) -> str:
        return "matmul"

    def _contiguous_axis(self, load: Node, lane: Axis) -> None:
        return None

    def _is_whole(self, axis: Axis) -> bool:
        tile = self._tiles.get(axis, axis.extent)
        return is_static(tile) and tile >= axis.extent

    def _tile(self) -> tuple[Tiles, Tiles]:
        return with_counts(self._tiles)


def batch_tiles(batch: Sequence[Axis], matrices: int) -> Tiles:
    """A task takes several matrices only along the last axis of the batch."""
    return {axis: matrices if axis is batch[-1] else 1 for axis in batch}


class ProductAssembler(Assembler):
    def __init__(self, outline: TiledOutline, row: Axis | None, target: Target) -> None:
        super().__init__(outline)
        self.row, self.target = row, target

    def multiply(self, tile: Node, factors: Factors, column: Axis, method: Method) -> tree.Product:
        """The statement that puts this task's part of a product in scratch, where `tile` is then found."""
        operands, task, tiles = self.operands, self.task, self.outline.tiles
        row, size, blocking = self.row, tile.dtype.size, method.blocking
        self._account_for(factors, column)
        axes = [row, column] if row else [column]
        height = round_up(tiles[row], blocking.rows) if row else 1
        pitch = round_up(tiles.get(column, column.extent) * size, LINE) + MAX_VECTOR_BYTES
        buffer = task.reserve(height * pitch, task.origins(axes), tile)
        address = Index({column: size, row: pitch} if row else {column: size})
        self.staging.incoming[tile.attr] = Access(buffer, address, tile.dtype)
        left = self._matrix(factors.left, row, factors.depth, axes)
        right = self._matrix(factors.right, column, factors.depth, axes)
        if method.left:  # An odd number of lines between levels spreads them over all the sets of the cache.
            step = round_up(height * size, MAX_VECTOR_BYTES) + LINE
            panel, level = self._panel(tile, blocking.depth, step), operands.parameter((tile, "level"), step)
            left = left._replace(packing=method.left, panel=panel, panel_step=level)
        if method.right:
            step = blocking.width * self.target.vector_bytes
            panel = self._panel(tile, blocking.depth, step)
            right = right._replace(packing=method.right, panel=panel, panel_step=operands.integer(step))
        rows = task.length(row) if row else operands.integer(1)
        extents = rows, task.length(column), task.length(factors.depth)
        scratch = task.windows[buffer].base, operands.parameter((row, pitch), pitch)
        return tree.Product(tile.dtype, blocking, *extents, left, right, *scratch)

    def _account_for(self, factors: Factors, column: Axis) -> None:
        left, right, depth = factors
        self.work += volume({*self.outline.outer, column, depth})
        self.work += STREAM_COST // 2 * volume(set(axes_of(right.attr.address)))
        for load in (load for load in (left, right) if load.attr.buffer not in self.task.windows):
            self._note(load.attr, Walk.FACTOR)
            self.traffic += volume(set(axes_of(load.attr.address))) * load.dtype.size

    def _matrix(self, load: Node, own: Axis | None, depth: Axis, tiled: list[Axis]) -> tree.Matrix:
        start, stride = self.staging.corner(load, [*tiled, depth]), self.staging.stride
        return tree.Matrix(load.dtype, start, stride(load, own), stride(load, depth))

    def _panel(self, tile: Node, levels: int, step: int) -> Node:
        """Scratch with room before it, into which a ragged block of a transpose may move back."""
        lead = round_up((TRANSPOSE_BLOCK + 1) * step, LINE)
        return self.task.windows[self.task.reserve(levels * step, {}, tile, lead)].base


class _EpilogueAssembler(ProductAssembler):
    def __init__(
        self, found: ProductGroup, column: Axis, escaping: Collection[Buffer], target: Target
    ) -> None:
        self.products, self.column, row = found.products, column, found.row
        self.methods = {
            tile: choose_method(factors, row, column, tile.dtype, target)
            for tile, factors in found.products.items()
        }
        (tile, (blocking, _, _, streams)), *_ = self.methods.items()
        batch = [axis for axis in found.epilogue.nests[0].axes if axis not in (row, column)]
        extents = volume(batch), row.extent if row else 1, column.extent, found.products[tile].depth.extent
        panel = 0 if blocking.dots else blocking.width * target.vector_bytes // tile.dtype.size
        matrices, rows, columns = sizes.call(choose_tiles, *extents, blocking.rows, panel, streams)
        tiles = batch_tiles(batch, matrices) | {column: columns} | ({row: rows} if row else {})
        super().__init__(TiledOutline(found.epilogue, escaping, tiles, target), row, target)

    def _tiles(self) -> tuple[list[Statement], Axis | None]:
        tiles = (self.multiply(tile, f, self.column, self.methods[tile]) for tile, f in self.products.items())
        return list(tiles), self.row or self.column
