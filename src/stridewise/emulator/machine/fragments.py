"""Matrices as the 32 lanes of a warp hold them. Arrays here cover whole warps.

Every fragment is made of 8 x 8 tiles, of which lane 4g + q holds columns 2q and 2q + 1 of row g.
A lane's values run through those two, then down the matrix's tiles, and then across them.
"""

from __future__ import annotations

import numpy as np

from stridewise.emulator.faults import Array
from stridewise.emulator.machine.memory import UNITS

LANES = 32


def assemble(values: Array, rows: int) -> Array:
    """A matrix for each warp, from a row of values for each lane."""
    split = values.reshape(len(values) // LANES, 8, 4, -1, rows // 8, 2)  # Warp, g, q, across, down, pair.
    return split.transpose(0, 4, 1, 3, 2, 5).reshape(len(split), rows, -1)


def distribute(matrices: Array) -> Array:
    """The inverse of `assemble`."""
    warps, rows, _ = matrices.shape
    split = matrices.reshape(warps, rows // 8, 8, -1, 4, 2)  # Warp, down, g, across, q, pair.
    return np.ascontiguousarray(split.transpose(0, 2, 4, 3, 1, 5)).reshape(warps * LANES, -1)


def addressing(values: Array, tiles: int) -> Array:
    """The entries of the lanes that name the rows of tiles in memory: eight for each, from lane 0."""
    return values.reshape(-1, LANES)[:, : 8 * tiles].reshape(-1)


def from_rows(rows: Array, tiles: int, transpose: bool) -> Array:
    """Rows of 16 bytes as one word of each tile for each lane."""
    stacked = _transposed(rows.view(np.uint16), transpose).reshape(-1, 8 * tiles, 8)
    return distribute(stacked).view(np.uint32)


def to_rows(words: Array, transpose: bool) -> Array:
    """The inverse of `from_rows`."""
    stacked = assemble(words.view(np.uint16), rows=8 * words.shape[1])
    return _transposed(stacked, transpose).reshape(-1).view(UNITS[16])


def _transposed(elements: Array, transpose: bool) -> Array:
    tiles = elements.reshape(-1, 8, 8)
    return np.ascontiguousarray(tiles.swapaxes(1, 2)) if transpose else tiles


def multiply(a: Array, b_columns: Array, addends: Array) -> Array:
    """Each lane's values of a product plus its addends. The order of the sum is open, so it rounds once."""
    product = a.astype(np.float64) @ b_columns.astype(np.float64).swapaxes(1, 2)
    total: Array = distribute(product) + addends
    return total.astype(np.float32)
