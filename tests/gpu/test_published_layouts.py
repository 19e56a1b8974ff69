"""The compiler and the emulator could share a misreading of the hardware. So each is held here to the layouts
that NVIDIA's CuTe library gives for the same instructions, as shapes and strides."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stridewise import targets
from stridewise.codegen.emitter import emit
from stridewise.emulator.machine import fragments, matrix_descriptors
from stridewise.ir.dtypes import F16, F32, I32
from stridewise.ir.kernel import Builder
from stridewise.schedule.matmul import tilings
from stridewise.targets.fragments import LEFT, RIGHT, SUMS, RowMap, Tile


def table(*modes):
    """Each mode is a shape and its strides, fastest first, and becomes one axis of a table of their sums."""
    axes = [np.dot(strides, np.indices(shape).reshape(len(shape), -1, order="F")) for shape, strides in modes]
    return sum(np.ix_(*axes))


# By thread and value: the place of that element in its matrix, counted down the columns.
MMA_A = table(((4, 8), (32, 1)), ((2, 2, 2), (16, 8, 128)))
MMA_B = table(((4, 8), (16, 1)), ((2, 2), (8, 64)))
MMA_C = table(((4, 8), (32, 1)), ((2, 2), (16, 8)))
# By thread and value: its place among the rows of eight that lanes 0 to 31 point at. stmatrix has the same.
LDMATRIX = {
    False: table(((32,), (2,)), ((2, 4), (1, 64))),
    True: table(((4, 8), (16, 1)), ((2, 4), (8, 64))),
}


def wgmma_c(columns):
    return table(((4, 8, 4), (128, 1, 16)), ((2, 2, columns // 8), (64, 8, 512)))


@pytest.mark.parametrize(
    ("published", "fragment", "down", "across", "height"),
    [
        (MMA_A, LEFT, "row", "depth", 16),
        (MMA_B, RIGHT, "column", "depth", 8),
        (MMA_C, SUMS, "row", "column", 16),
    ],
)
def test_the_operands_of_mma(published, fragment, down, across, height):
    lane, element = np.indices(published.shape)
    held = fragment(lane=lane, element=element)
    assert_array_equal(held[down] + height * held[across], published)
    assert_array_equal(fragments.assemble(published, height)[0].ravel("F"), range(published.size))


@pytest.mark.parametrize("tiling", tilings._FOR_WARPGROUPS, ids=lambda tiling: str(tuple(tiling)))
def test_the_sums_of_wgmma(tiling):
    published = wgmma_c(tiling.columns)
    thread, value = np.indices(published.shape)
    chunk, element = np.divmod(value, tiling.layout.size("element"))
    held = tiling.layout(warp=thread // 32, lane=thread % 32, chunk=chunk, element=element)
    assert_array_equal(held["row"] + 64 * held["column"], published)
    assert_array_equal(fragments.assemble(published, 16).reshape(64, -1).ravel("F"), range(published.size))


@pytest.mark.parametrize("tile", [Tile("row", "depth", 16, 16), Tile("depth", "row", 16, 16)])
def test_ldmatrix_and_stmatrix(tile):
    rows, (lane, element) = RowMap.of(tile, LEFT), np.indices((32, 8))
    published = LDMATRIX[rows.transposed]
    pointed_at = (rows.offset(lane, 0) + 2 * element).astype(np.uint16).ravel()
    assert_array_equal(pointed_at[published], tile.offset(**LEFT(lane=lane, element=element)))
    words = fragments.from_rows(pointed_at, 4, rows.transposed)
    assert_array_equal(words.view(np.uint16), pointed_at[published])
    assert_array_equal(fragments.to_rows(words, rows.transposed).view(np.uint16), pointed_at)


def descriptor(tile, start):
    """What the compiler gives wgmma for an operand that begins this many bytes into a tile at address 0."""
    builder = Builder("kernel", (), targets.lookup("sm_90a"))
    zero, sums = builder.value(0, I32), [builder.value(0, F32)] * 4
    builder.emit("multiply_tiles", (zero, zero, *sums), F32, 4, (F16, (tile, start), (tile, start)))
    text = emit([builder.function], targets.lookup("sm_90a"))
    added, fields = re.search(r"add i32 %\w+, (\d+)\n.*\n.*or i64 %\w+, (\d+)", text).groups()
    return int(added) | int(fields)


@pytest.mark.parametrize("level", [0, 16, 48])
@pytest.mark.parametrize("k_major", [True, False])
@pytest.mark.parametrize("rows", [16, 32, 64, 256])
def test_a_descriptor_finds_each_element_of_its_tile(rows, k_major, level):
    tile = Tile("row", "depth", rows, 64) if k_major else Tile("depth", "row", 64, rows)
    word = descriptor(tile, tile.offset(depth=level))
    start, leading, stride = ((word >> at & 0x3FFF) * 16 for at in (0, 16, 32))
    span = {1: 128, 2: 64, 3: 32}[word >> 62]
    if k_major:
        modes = ((8, rows // 8), (span, stride)), ((16,), (2,))
    else:
        modes = ((span // 2, 2 * rows // span), (2, leading)), ((8, 2), (span, stride))
    plain = start + table(*modes)
    published = plain ^ (plain >> 3 & span - 16)
    row, depth = np.indices((rows, 16))
    assert_array_equal(tile.offset(row=row, depth=level + depth), published)
    operands = np.zeros(1, int), np.array([word], np.uint64).view(np.int64), np.arange(rows // 8)[None]
    found = matrix_descriptors.row_addresses(*operands, k_major)[..., None] + np.arange(0, 16, 2)
    assert_array_equal(matrix_descriptors.matrices(found, k_major)[0], published)
