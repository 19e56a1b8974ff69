"""Divides outer axes into tasks. Tiles depend on sizes alone, so results don't depend on threads."""

from __future__ import annotations

import math

from stridewise.ir.sizes import ceil_div
from stridewise.schedule.tree import TRANSPOSE_BLOCK

LANE, FOLDED, SUMMED, TRANSPOSED, REREAD, STEPPED = 1, 2, 4, 8, 16, 32
"""Roles. Along such an axis vectors run; tasks fold; they do so in memory; staged operands are contiguous;
rows lie that the next rows read again; a loop takes several indices at a step."""

_TASKS = 16  # For a small kernel: enough to balance a few threads.
_MIN_TASK, _MAX_TASK = 2048, 1 << 16  # In elements.
_SHARE_ROWS = 128  # Rows that a task adds, one by one, into its share of a column sum.
_SHARE_COLUMNS = 4096  # That share stays in the first-level cache.
_STRIP_COLUMNS = 2048  # So do the rows that a stencil reads.
# The columns of a transposed tile, which with one block of rows stays in the first-level cache. Beyond the
# last-level cache, longer runs of memory matter more.
TRANSPOSED_TILE, _CACHED_SIZE = 128, 1 << 22


def choose_tiles(
    extents: tuple[int, ...], roles: tuple[int, ...], inner_size: int, step: int, least_rows: int
) -> tuple[int, ...]:
    """The extent of a task along each outer axis, and then the number of tasks along each. Tasks take
    whole multiples of a `step`, and add `least_rows` or more into a share."""
    axes = list(zip(extents, roles, strict=True))
    points = min(max(math.prod(extents) * inner_size // _TASKS, _MIN_TASK), _MAX_TASK) // inner_size
    rows = min(max(math.prod(n for n, role in axes if role & SUMMED) // _TASKS, least_rows), _SHARE_ROWS)
    tiles: list[int] = []
    for extent, role in reversed(axes):
        wanted, multiple = points, step if role & STEPPED else 1
        if role & TRANSPOSED:
            wanted, multiple = _MIN_TASK // (inner_size * math.prod(tiles)), TRANSPOSE_BLOCK
        elif role & LANE and any(other & TRANSPOSED for other in roles):
            wanted = multiple = TRANSPOSED_TILE * (4 if math.prod(extents) > _CACHED_SIZE else 1)
        elif role & LANE and any(other & SUMMED for other in roles):
            wanted = _SHARE_COLUMNS
        elif role & REREAD:
            wanted = min(points, _STRIP_COLUMNS)
        elif role & SUMMED:
            wanted = rows
        count = ceil_div(extent, max(wanted, multiple))
        tiles.insert(0, min(ceil_div(extent, count * multiple) * multiple, extent))
        points //= tiles[0]
        rows //= tiles[0] if role & SUMMED else 1
    return (*tiles, *map(ceil_div, extents, tiles))
