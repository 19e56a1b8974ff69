"""The matrix product template of a CPU.

A task leaves its tile of each product in scratch, and the rest of the group, the epilogue, runs over those
tiles like any pointwise kernel.
"""

from __future__ import annotations

from collections.abc import Collection

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Access, Buffer, Terms, axes_of, volume
from stridewise.ir import sizes
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis, Index
from stridewise.ir.sizes import ceil_div, round_up
from stridewise.schedule import tree
from stridewise.schedule.blocking import STREAM_COST, Method, choose_method, choose_tiles
from stridewise.schedule.build import Assembler, Launch
from stridewise.schedule.factors import Factors, ProductGroup, find_products
from stridewise.schedule.outline import Outline
from stridewise.schedule.tree import LINE, MAX_VECTOR_BYTES, TRANSPOSE_BLOCK, Statement, Walk
from stridewise.targets import Target


def assemble_products(
    terms: Terms, group: Group, escaping: Collection[Buffer], target: Target
) -> Launch | None:
    found = find_products(terms, group)
    if found and not found.column:  # The matrix that multiplies a vector is the one to stream.
        swapped = {tile: f.transposed() for tile, f in found.products.items()}
        found = found._replace(products=swapped, row=None, column=found.row)
    if not found or not found.column:
        return None
    return _EpilogueAssembler(found, found.column, escaping, target).launch()


class TiledOutline(Outline):
    """Its tiles are chosen for a product."""

    def __init__(self, group: Group, escaping: Collection[Buffer], tiles: dict[Axis, int]) -> None:
        self._tiles = tiles
        super().__init__(group, escaping)

    @property
    def template(self) -> str:
        return "matmul"

    def _contiguous_axis(self, load: Node, lane: Axis) -> None:
        return None

    def _tile(self) -> tuple[dict[Axis, int], dict[Axis, int]]:
        return self._tiles, {axis: ceil_div(axis.extent, tile) for axis, tile in self._tiles.items()}


class ProductAssembler(Assembler):
    def __init__(self, outline: TiledOutline, row: Axis | None, target: Target) -> None:
        super().__init__(outline)
        self.row, self.target = row, target

    def multiply(self, tile: Node, factors: Factors, column: Axis, method: Method) -> tree.Product:
        """The statement that puts this task's part of a product in scratch, where `tile` is then found."""
        operands, staging, tiles = self.operands, self.staging, self.outline.tiles
        (left, right, depth), row, size = factors, self.row, tile.dtype.size
        self.work += volume({*self.outline.outer, column, depth})
        self.work += STREAM_COST // 2 * volume(set(axes_of(right.attr.address)))
        for load in (load for load in (left, right) if load.attr.buffer not in self.task.windows):
            self._note(load.attr, Walk.FACTOR)
            self.traffic += volume(set(axes_of(load.attr.address))) * load.dtype.size
        axes = [row, column] if row else [column]
        height = round_up(tiles[row], method.blocking.rows) if row else 1
        pitch = round_up(tiles.get(column, column.extent) * size, LINE) + MAX_VECTOR_BYTES
        buffer = self.task.reserve(height * pitch, staging.origins(axes), tile)
        staging.incoming[tile.attr] = Access(
            buffer, Index({column: size, row: pitch} if row else {column: size})
        )
        left_matrix, right_matrix = (
            tree.Matrix(
                x.dtype, staging.corner(x, [*axes, depth]), staging.stride(x, axis), staging.stride(x, depth)
            )
            for x, axis in ((left, row), (right, column))
        )
        if method.left:  # An odd number of lines between levels spreads them over all the sets of the cache.
            step = round_up(height * size, MAX_VECTOR_BYTES) + LINE
            panel = self._panel(tile, method.blocking.depth, step), operands.parameter((tile, "level"), step)
            left_matrix = left_matrix._replace(packing=method.left, panel=panel[0], panel_step=panel[1])
        if method.right:
            step = method.blocking.width * self.target.vector_bytes
            panel = self._panel(tile, method.blocking.depth, step), operands.integer(step)
            right_matrix = right_matrix._replace(packing=method.right, panel=panel[0], panel_step=panel[1])
        rows = staging.length(row) if row else operands.integer(1)
        extents = rows, staging.length(column), staging.length(depth)
        scratch = self.task.windows[buffer].base, operands.parameter((row, pitch), pitch)
        return tree.Product(tile.dtype, method.blocking, *extents, left_matrix, right_matrix, *scratch)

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
        tiles = dict.fromkeys(batch, 1) | dict.fromkeys(batch[-1:], matrices) | {column: columns}
        super().__init__(
            TiledOutline(found.epilogue, escaping, tiles | ({row: rows} if row else {})), row, target
        )

    def _tiles(self) -> tuple[list[Statement], Axis | None]:
        products = self.products.items()
        tiles: list[Statement] = [
            self.multiply(tile, f, self.column, self.methods[tile]) for tile, f in products
        ]
        return tiles, self.row or self.column
