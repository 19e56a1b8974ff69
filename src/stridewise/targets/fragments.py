"""How tensor cores lay out 16-bit matrices, in registers and in shared memory, and the rules for moving
them between the two. A fragment is a map from a thread's `element`, `lane` and `warp` to coordinates.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from stridewise.ir.linear import LinearMap, bits

ROW, COLUMN, DEPTH = "row", "column", "depth"
ELEMENT = 2  # Bytes.
PIECE = 8  # The elements in 16 bytes: a row of an 8x8 matrix, and what a swizzle keeps together.
WARP, WARPGROUP = 32, 128
_WIDEST_SWIZZLE = 128


def _matrix(across: str, down: str) -> LinearMap:
    """An 8x8 matrix in one register: a lane has two neighbours, and four lanes have a row."""
    return LinearMap.of(element=bits(across, 1, 2), lane=bits(across, 2, 8) + bits(down, 1, 8))


# The operands of one warp's product of 16x16 by 16x8. A warpgroup's sums repeat SUMS.
LEFT = _matrix(DEPTH, ROW).extended(element=bits(ROW, 8, 16) + bits(DEPTH, 8, 16))
RIGHT = _matrix(DEPTH, COLUMN).extended(element=bits(DEPTH, 8, 16))
SUMS = _matrix(COLUMN, ROW).extended(element=bits(ROW, 8, 16))
STEP = 16  # The depth of one such product.


class Tile(NamedTuple):
    """A swizzled matrix in shared memory: boxes of `height` rows of `span` bytes, one after another."""

    slow: str
    fast: str
    height: int
    width: int

    @property
    def span(self) -> int:
        return min(self.width * ELEMENT, _WIDEST_SWIZZLE)

    @property
    def box(self) -> tuple[int, int]:
        return self.height, self.span // ELEMENT

    @property
    def size(self) -> int:
        return self.height * self.width * ELEMENT

    @property
    def layout(self) -> LinearMap:
        """The ordinary map, from coordinates to `byte`."""
        return _layout(self)

    def offset(self, **coordinates: Any) -> Any:
        return self.layout(**coordinates)["byte"]


@functools.cache
def _layout(tile: Tile) -> LinearMap:
    span, box = tile.span, tile.span * tile.height
    across = bits("byte", ELEMENT, span) + bits("byte", box, tile.size)
    dense = LinearMap.of(**{tile.fast: across, tile.slow: bits("byte", span, box)})
    lines, pieces = bits("byte", 128, 8 * span), bits("byte", PIECE * ELEMENT, span)
    mixed = [line ^ piece for line, piece in zip(lines, pieces, strict=True)]
    return LinearMap.of(byte=bits("byte", 1, 128) + mixed + bits("byte", 8 * span, tile.size)) @ dense


class RowMap(NamedTuple):
    """The alternate map of one statement that moves 8x8 matrices between a tile and a fragment.

    Each lane supplies the address of a row, but holds elements of other rows. So `rows`, which says where a
    lane points, describes neither the tile nor the fragment, and is of no use to any other access. Both maps
    also take `part`, which picks this statement's share of a larger fragment.
    """

    tile: Tile
    fragment: LinearMap
    rows: LinearMap
    transposed: bool
    part: int = 0

    @staticmethod
    def of(tile: Tile, fragment: LinearMap) -> RowMap:
        transposed = not fragment(element=1)[tile.fast]
        matrices = bits("matrix", 1, fragment.size("element") // 2)
        moved = _matrix(*("along", "line")[:: -1 if transposed else 1]).extended(element=matrices)
        pointed = LinearMap.of(lane=bits("line", 1, 8) + matrices)
        others = {name: bits(name, 1, fragment.size(name)) for name in ("warp", "part")}
        return RowMap(tile, fragment, fragment @ (moved.inverse() @ pointed).extended(**others), transposed)

    @property
    def matrices(self) -> int:
        return self.fragment.size("element") // 2

    def offset(self, lane: Any, warp: Any) -> Any:
        return (self.tile.layout @ self.rows)(lane=lane, warp=warp, part=self.part)["byte"]

    def broken_rules(self) -> Iterator[str]:
        """Walks every lane of every warp as the hardware would, without the algebra that derived `rows`."""
        tile, count = self.tile, self.matrices
        if count not in (1, 2, 4):
            yield f"it must move 1, 2 or 4 matrices, but moves {count}"
            return
        warp, lane, element = np.indices((self.fragment.size("warp"), WARP, 2 * count))
        pointed = self.rows(lane=lane, warp=warp, part=self.part)
        held = self.fragment(element=element, lane=lane, warp=warp, part=self.part)
        for name, limit in ((tile.slow, tile.height), (tile.fast, tile.width)):
            if (last := max(np.max(pointed[name]), np.max(held[name]))) >= limit:
                yield f"it must stay inside the tile, whose last {name} is {limit - 1}, but reaches {last}"
                return
        starts = np.broadcast_to(self.offset(lane, warp), lane.shape)
        if (misaligned := starts[starts % (PIECE * ELEMENT) != 0]).size:
            yield f"each row must be aligned to 16 bytes, but one starts at byte {misaligned[0]}"
        line, along = (lane // 4, lane % 4 * 2 + element % 2)[:: -1 if self.transposed else 1]
        wrong = starts[warp, element // 2 * 8 + line, 0] + along * ELEMENT != tile.offset(**held)
        if wrong.any():
            yield f"its rows must cover the fragment, but lane {lane[wrong][0]} gets other elements"
