"""How a GPU's threads share a kernel. A task belongs to a team, whose threads split each vector loop.

A team is a power of two of threads. Teams of up to a warp share a block, and wait only for their own
lanes; a wider team is a whole block, or for a very long row a cluster of blocks.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from stridewise.ir.sizes import ceil_div
from stridewise.schedule.tiles import FOLDED, LANE, TRANSPOSED
from stridewise.schedule.tree import TEAM_HEADER

TILE = 32
"""The side of a transposed tile, and the width of its team: one thread for each bank of shared memory."""
_BANK = 4  # Bytes.
_BLOCK = 256
_MAX_TEAM = 512  # More would leave each thread too few registers.
_STEPS = 4  # Vectors for each thread: enough bytes in flight, and enough work to pay for a task's setup.
_SHARES = 512  # Tasks of a split reduction: a few for each multiprocessor.
_SHARE_ROWS, _BUSY = 8, 128  # A share sums several rows, unless that leaves too few tasks.
_SLICE_BYTES = 64 << 10  # Of a row in one block's shared memory, which leaves room for other blocks.


class Block(NamedTuple):
    threads: int
    shared_bytes: int
    cluster: int


def _power_of_two(at_least: int) -> int:
    return 1 << (max(at_least, 1) - 1).bit_length()


def team_width(length: int, lanes: int, is_row: bool) -> int:
    """The threads for a vector loop of this length."""
    vectors = ceil_div(length, lanes)
    if not is_row:
        return min(_power_of_two(vectors), _BLOCK)
    return min(_power_of_two(max(vectors // _STEPS, min(vectors, 8))), _MAX_TEAM)


def tile_pitch(size: int) -> int:
    """The bytes from row to row of a transposed tile, which put a column's elements in different banks."""
    return TILE * size + max(size, _BANK)


def cluster_size(row_bytes: int, most: int) -> int:
    return min(_power_of_two(ceil_div(row_bytes, _SLICE_BYTES)), most)


def team_tiles(
    extents: tuple[int, ...], roles: tuple[int, ...], step: int, has_inner: bool
) -> tuple[int, ...]:
    """Like `choose_tiles`, for a team that covers `step` elements at a time."""
    axes = list(zip(extents, roles, strict=True))
    points, tiles = step if has_inner else step * _STEPS, {}
    transposed = any(role & TRANSPOSED for role in roles)
    for number, (extent, role) in reversed(list(enumerate(axes))):
        if transposed:
            tiles[number] = min(extent, TILE if role & (LANE | TRANSPOSED) else 1)
        elif role & LANE or not (has_inner or role & FOLDED):
            tiles[number] = min(extent, max(points, 1))
            points //= max(tiles[number], step if role & LANE else 1)
        else:
            tiles[number] = min(ceil_div(extent, _BUSY), _SHARE_ROWS) if role & FOLDED else 1
    for number, (extent, role) in reversed(list(enumerate(axes))):
        surplus = math.prod(ceil_div(n, tiles[k]) for k, n in enumerate(extents)) // _SHARES
        if role & FOLDED and surplus > 1 and not transposed:
            tiles[number] = min(tiles[number] * surplus, extent)
    return (*(tiles[k] for k in range(len(axes))), *(ceil_div(n, tiles[k]) for k, n in enumerate(extents)))


def pack(tasks: int, width: int, scratch: int, limit: int, warp: int) -> tuple[int, int, int]:
    """The blocks of a launch, and the threads and shared bytes of each."""
    room = min(_SLICE_BYTES, limit - TEAM_HEADER)
    teams = 1 if width > warp else min(_BLOCK // width, max(room // max(scratch, 1), 1), tasks)
    assert TEAM_HEADER + teams * scratch <= limit
    return ceil_div(tasks, teams), teams * width, TEAM_HEADER + teams * scratch
