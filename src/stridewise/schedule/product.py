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
from stridewise.schedule.blocking import STREAM_COST, choose_method, choose_tiles
from stridewise.schedule.build import Assembler, Launch
from stridewise.schedule.factors import ProductGroup, find_products
from stridewise.schedule.outline import Outline
from stridewise.schedule.tree import LINE, MAX_VECTOR_BYTES, TRANSPOSE_BLOCK, Packing, Statement, Walk
from stridewise.targets import Target


def assemble_products(
    terms: Terms, group: Group, escaping: Collection[Buffer], target: Target
) -> Launch | None:
    found = find_products(terms, group)
    if not found or not (found.row or found.column):
        return None
    if not found.column:  # The matrix that multiplies a vector is the one to stream.
        swapped = {tile: f._replace(left=f.right, right=f.left) for tile, f in found.products.items()}
        found = found._replace(products=swapped, row=None, column=found.row)
    return _ProductAssembler(_ProductOutline(found, escaping, target)).launch()


class _ProductOutline(Outline):
    def __init__(self, found: ProductGroup, escaping: Collection[Buffer], target: Target) -> None:
        assert found.column
        self.products, self.row, self.column, self.target = found.products, found.row, found.column, target
        self.methods = {
            tile: choose_method(factors, self.row, self.column, tile.dtype, target)
            for tile, factors in self.products.items()
        }
        super().__init__(found.epilogue, escaping)

    @property
    def template(self) -> str:
        return "matmul"

    def _contiguous_axis(self, load: Node, lane: Axis) -> None:
        return None

    def _tile(self) -> tuple[dict[Axis, int], dict[Axis, int]]:
        (tile, (blocking, _, _)), *_ = self.methods.items()
        batch = [axis for axis in self.outer if axis not in (self.row, self.column)]
        extents = volume(batch), volume(filter(None, [self.row])), self.column.extent
        panel = 0 if blocking.dots else blocking.width * self.target.vector_bytes // tile.dtype.size
        depth, streams = self.products[tile].depth.extent, blocking.prefetches > 0
        matrices, rows, columns = sizes.call(choose_tiles, *extents, depth, blocking.rows, panel, streams)
        tiles = dict.fromkeys(batch, 1) | dict.fromkeys(batch[-1:], matrices) | {self.column: columns}
        tiles |= {self.row: rows} if self.row else {}
        return tiles, {axis: ceil_div(axis.extent, tile) for axis, tile in tiles.items()}


class _ProductAssembler(Assembler):
    outline: _ProductOutline

    def _tiles(self) -> tuple[list[Statement], Axis | None]:
        outline = self.outline
        return [self._product(tile) for tile in outline.products], outline.row or outline.column

    def _product(self, tile: Node) -> tree.Product:
        outline, operands, staging = self.outline, self.operands, self.staging
        (left, right, depth), (blocking, *packings) = outline.products[tile], outline.methods[tile]
        self.work += volume([*outline.outer, depth]) + STREAM_COST // 2 * volume(axes_of(right.attr.address))
        for load in (left, right):
            self._note(load.attr, Walk.FACTOR)
            self.traffic += volume(axes_of(load.attr.address)) * load.dtype.size
        row, column, size = outline.row, outline.column, tile.dtype.size
        axes = [row, column] if row else [column]
        height = round_up(outline.tiles[row], blocking.rows) if row else 1
        pitch = round_up(outline.tiles[column] * size, LINE) + MAX_VECTOR_BYTES
        buffer = self.task.reserve(height * pitch, staging.origins(axes), tile)
        strides = {column: size, row: pitch} if row else {column: size}
        staging.incoming[tile.attr] = Access(buffer, Index(dict(strides.items())))

        def matrix(load: Node, axis: Axis | None, packing: Packing | None, step: int) -> tree.Matrix:
            place = (
                staging.corner(load, [*axes, depth]),
                staging.stride(load, axis),
                staging.stride(load, depth),
            )
            if not packing:
                return tree.Matrix(load.dtype, *place)
            lead = (TRANSPOSE_BLOCK + 1) * step if packing is Packing.TRANSPOSED else 0
            panel = self.task.windows[
                self.task.reserve(blocking.depth * step, {}, load, round_up(lead, LINE))
            ].base
            word = operands.integer(step) if axis is column else operands.parameter((axis, step), step)
            return tree.Matrix(load.dtype, *place, packing, panel, word)

        rows = staging.length(row) if row else operands.integer(1)
        extents = rows, staging.length(column), staging.length(depth)
        # An odd number of lines between levels spreads the left panel over all the sets of the cache.
        left_matrix = matrix(left, row, packings[0], round_up(height * size, MAX_VECTOR_BYTES) + LINE)
        right_matrix = matrix(right, column, packings[1], blocking.width * outline.target.vector_bytes)
        scratch = self.task.windows[buffer].base, operands.parameter((row, pitch), pitch)
        return tree.Product(tile.dtype, blocking, *extents, left_matrix, right_matrix, *scratch)
