"""How a CPU divides a matrix product: into blocks for its registers and caches, and tiles for its tasks.

With few rows a product is bound by reading its right factor, the weights, so each task streams its own
columns of them as they lie. With many, it first packs each panel of them into the first-level cache. No
copy outlives its task, so none can go stale. Only the blocks affect the order of a sum.
"""

from __future__ import annotations

from typing import NamedTuple

from stridewise.fusion.nest import stride_of
from stridewise.fusion.products import BAND
from stridewise.ir.dtypes import DType
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis
from stridewise.ir.sizes import ceil_div, hint, is_static, round_up
from stridewise.schedule.factors import Factors
from stridewise.schedule.tree import LINE, TRANSPOSE_BLOCK, Blocking, Packing
from stridewise.targets import Target

FEW_ROWS = 32
_DOT_ROWS = 96  # Beyond this, transposing a panel costs less than adding up the lanes of each dot product.
STREAM_COST = 8  # Of fetching a weight, in multiplications.
_PANEL_BYTES, _MAX_PANEL_DEPTH = 32 << 10, 256
_STREAMS = 16  # Rows of the weights that a sweep across the columns reads at once.
_DOT_BYTES = 4 << 10  # Of each column, so that a block of them stays in the first-level cache.
_MIN_DOT_VECTORS, _LIKELY_ROWS = 8, 16
# The most rows and columns of a task: whole blocks of the inner kernel, and whole vectors of the epilogue.
_DOT_TILE, _PACKED_TILE, _STREAMED_TILE = (64, 48), (288, 256), (288, 1024)
_BAND_BYTES = 128 << 10  # Of the products that a chain's task keeps in scratch.
_BAND_UNIT = 12  # Whole blocks of 4 or 6 rows.
_TASKS = 8  # Enough to balance a few threads.
_MIN_TASK = 1 << 18  # In multiplications.


class Method(NamedTuple):
    """How each factor is packed, if it is. A right factor that `streams` is read from memory as it lies."""

    blocking: Blocking
    left: Packing | None = None
    right: Packing | None = None
    streams: bool = False


def choose_method(factors: Factors, row: Axis | None, column: Axis, dtype: DType, target: Target) -> Method:
    left, right, depth = factors
    lanes, roomy = target.vector_bytes // dtype.size, target.vector_registers >= 32
    rows = _likely(row.extent, _LIKELY_ROWS) if row else 1
    columns, terms = _likely(column.extent), _likely(depth.extent)
    few = rows <= FEW_ROWS
    packing = _packing(right, column, depth, dtype)
    along = packing is not Packing.COPIED and _is_along(left, depth) and _is_along(right, depth)
    if along and prefers_dots(rows, terms, right.dtype, dtype, target):
        return Method(_dots(rows, min(6 if roomy else 2, lanes), right.dtype.size))
    width = min(ceil_div(columns, lanes), 4 if roomy else 2)
    cached = terms * columns * dtype.size <= _PANEL_BYTES and right.dtype is dtype
    if few and packing is Packing.COPIED and not cached:
        # One row keeps memory busy without prefetching.
        lines = ceil_div(width * lanes * right.dtype.size, LINE) if rows > 1 else 0
        return Method(Blocking(False, min(rows, 4), width, _STREAMS, lines), streams=True)
    height = rows if rows <= 4 else 8 if roomy and width < 4 else 4 if few else 6
    levels = min(_PANEL_BYTES // (width * target.vector_bytes), _MAX_PANEL_DEPTH)
    packs_left = not few and _is_along(left, row) and columns > width * lanes
    packs_right = packing is not Packing.COPIED or not cached
    blocking = Blocking(False, height, width, levels)
    return Method(blocking, Packing.COPIED if packs_left else None, packing if packs_right else None)


def prefers_dots(rows: int, depth: int, weights: DType, sums: DType, target: Target) -> bool:
    """Whether to take dot products with weights that are contiguous along the depth. Those that must be
    widened can't be transposed instead."""
    rows = _likely(rows, _LIKELY_ROWS)
    is_long = _likely(depth) * sums.size >= _MIN_DOT_VECTORS * target.vector_bytes
    return rows <= 4 or (is_long and (rows <= _DOT_ROWS or weights is not sums))


def _likely(extent: int, least: int = 128) -> int:
    """The extent to tune for. A symbolic one may well grow."""
    return extent if is_static(extent) else max(hint(extent), least)


def _is_along(load: Node, axis: Axis | None) -> bool:
    return stride_of(load, axis) == load.dtype.size


def _packing(load: Node, column: Axis, depth: Axis, dtype: DType) -> Packing:
    if _is_along(load, column):
        return Packing.COPIED
    plain = _is_along(load, depth) and load.dtype is dtype
    whole = plain and depth.extent >= TRANSPOSE_BLOCK
    return Packing.TRANSPOSED if whole else Packing.GATHERED


def _dots(rows: int, width: int, size: int) -> Blocking:
    """While few turns reread the weights, unbroken runs of memory matter more than the cache."""
    turns = ceil_div(rows, 4)
    depth = _DOT_BYTES * (16 if turns <= 2 else 1) // size
    return Blocking(True, min(rows, 4), width, depth, ceil_div(width, min(turns, 3)))


def choose_tiles(
    batch: int, rows: int, columns: int, depth: int, height: int, panel: int, streams: bool
) -> tuple[int, int, int]:
    """The matrices, rows and columns of a task, whose blocks have `height` rows and `panel` columns. A panel
    of 0 stands for dot products."""
    most_rows, most_columns = _DOT_TILE if not panel else _STREAMED_TILE if streams else _PACKED_TILE
    bands = 1 if rows <= most_rows else round_up(ceil_div(rows, most_rows), 2)
    shares = ceil_div(columns, most_columns)
    unit = panel or most_columns
    # Where there are too few columns to share, an even number of bands makes up the tasks.
    lacking = ceil_div(_TASKS, batch * ceil_div(columns, unit))
    bands = max(bands, min(lacking, rows * columns * depth // _MIN_TASK, rows // FEW_ROWS) // 2 * 2)
    if panel:  # Long runs of each row of streamed weights are worth having fewer tasks for.
        shares = round_up(shares, ceil_div(_TASKS // (2 if streams else 1), batch * bands))
    tile_rows = round_up(ceil_div(rows, bands), height)
    cost = depth * (tile_rows + STREAM_COST)  # Of one column.
    wanted = max(ceil_div(columns, shares), min(_MIN_TASK // cost, _STREAMED_TILE[1], columns))
    matrices = _MIN_TASK // (cost * columns) if bands == 1 else 1
    return max(min(matrices, batch // _TASKS), 1), tile_rows, round_up(wanted, unit)


def choose_bands(batch: int, rows: int, row_bytes: int, row_cost: int) -> tuple[int, int]:
    """The matrices and rows of a chain's task."""
    most = min(_BAND_BYTES // row_bytes, _PACKED_TILE[0], ceil_div(rows * batch, _TASKS))
    bands = ceil_div(rows, max(most, BAND))
    matrices = _MIN_TASK // (row_cost * (rows + STREAM_COST)) if bands == 1 else 1
    return max(min(matrices, batch // _TASKS), 1), min(round_up(ceil_div(rows, bands), _BAND_UNIT), rows)
