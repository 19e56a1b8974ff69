"""The layout algebra, and the rule that a row map belongs to one operand of one matrix load or store."""

import doctest
import random

import numpy as np
import pytest
from harness import assert_same

import stridewise as sw
from stridewise import targets
from stridewise.codegen.verify import instructions, verify
from stridewise.ir import linear
from stridewise.ir.dtypes import I32
from stridewise.ir.kernel import Builder, Memory, Space
from stridewise.ir.linear import LinearMap, bits
from stridewise.lower import lower
from stridewise.lower.matmul.copies import ThreadCopy
from stridewise.targets.fragments import LEFT, SUMS, RowMap, Tile

HOPPER = targets.lookup("sm_90a")
TILE = Tile("row", "column", 16, 64)
FOUR = SUMS.extended(element=bits("column", 8, 16))


def test_the_worked_example():
    assert doctest.testmod(linear) == (0, 7)


def test_inverses_and_compositions_of_random_maps():
    rng, everything = random.Random(0), dict(zip("xy", np.indices((8, 16)), strict=True))
    for _ in range(20):
        images = bits("p", 1, 4) + bits("q", 1, 32)
        for _ in range(30):
            i, j = rng.sample(range(7), 2)
            images[i] ^= images[j]
        mixed = LinearMap.of(x=images[:3], y=images[3:])
        np.testing.assert_equal(dict(mixed.inverse()(**mixed(**everything))), everything)
        assert mixed.inverse() @ mixed == LinearMap.of(x=bits("x", 1, 8), y=bits("y", 1, 16))
        np.testing.assert_equal(mixed(x=everything["x"], y=5)["q"][:, 0], mixed(**everything)["q"][:, 5])


@pytest.mark.parametrize("images", [bits("p", 1, 2) * 2, [bits("p", 1, 2)[0] ^ bits("q", 1, 2)[0]]])
def test_only_a_bijection_has_an_inverse(images):
    with pytest.raises(ValueError, match="the map"):
        LinearMap.of(x=images).inverse()


def test_a_lane_points_at_other_rows_than_it_holds():
    rows = RowMap.of(Tile("row", "depth", 16, 16), LEFT)
    assert [rows.rows(lane=lane)["row"] for lane in range(32)] == [*range(16)] * 2
    assert [rows.rows(lane=lane)["depth"] for lane in range(32)] == [0] * 16 + [8] * 16
    assert LEFT(lane=13) == {"row": 3, "depth": 2}


def kernel(rows, then):
    """`then` gets the builder, a tile's address, and a row address."""
    builder = Builder("kernel", (I32, I32), HOPPER)
    then(builder, builder.value(0, I32), builder.emit("row_address", builder.parameters, I32, 1, rows))
    return builder.function


def loading(matrices=4, transposed=False):
    return lambda builder, tile, row: builder.emit("load_matrices", (tile, row), I32, matrices, transposed)


@pytest.mark.parametrize("tile", [TILE, Tile("column", "row", 64, 16)])
@pytest.mark.parametrize(
    "fragment", [SUMS @ LinearMap.of(element=bits("element", 1, 2), lane=bits("lane", 1, 32)), SUMS, FOUR]
)
def test_one_two_or_four_matrices_are_admitted(tile, fragment):
    rows = RowMap.of(tile, fragment)
    assert rows.transposed == (tile.fast == "row") and not [*rows.broken_rules()]
    verify(kernel(rows, loading(rows.matrices, rows.transposed)), HOPPER)


GOOD = RowMap.of(TILE, FOUR)
HALF_A_PIECE = LinearMap.of(lane=[*bits("row", 1, 16), *bits("column", 4, 8)])
REPEATED = LinearMap.of(lane=[*bits("row", 1, 16), frozenset()])


@pytest.mark.parametrize(
    ("rows", "then", "reason"),
    [
        (RowMap.of(TILE, FOUR.extended(element=bits("column", 16, 32))), loading(8), "1, 2 or 4 matrices"),
        (GOOD, loading(3), "another number of matrices"),
        (GOOD, loading(transposed=True), "another transposition"),
        (GOOD._replace(tile=Tile("row", "column", 8, 64)), loading(), "last row is 7, but reaches 15"),
        (GOOD._replace(rows=HALF_A_PIECE), loading(), "aligned to 16 bytes, but one starts at byte 8"),
        (GOOD._replace(rows=REPEATED), loading(), "must cover the fragment"),
        (GOOD._replace(transposed=True), loading(transposed=True), "must cover the fragment"),
        (GOOD, lambda b, tile, row: b.store(0, tile, row, memory=Memory(Space.SHARED)), "a store uses one"),
        (GOOD, lambda b, tile, row: b.load(I32, tile, row, memory=Memory(Space.SHARED)), "a load uses one"),
        (GOOD, lambda b, tile, row: row + 16, "add uses one"),
        (GOOD, lambda b, tile, row: loading()(b, row, row), "load_matrices uses one"),
        (GOOD, lambda b, tile, row: loading()(b, tile, tile), "a row map of its own"),
        (GOOD, lambda *args: (loading()(*args), loading()(*args)), "a row map of its own"),
    ],
)
def test_the_verifier_refuses(rows, then, reason):
    with pytest.raises(sw.LayoutError, match=reason):
        verify(kernel(rows, then), HOPPER)


class TestATileThatIsFilledAndThenWrittenByStmatrix:
    """The residual's rows are too ragged for TMA. So threads fill a tile with it and with zeros, which lets
    the epilogue read it unchecked, and the result then overwrites that tile."""

    @staticmethod
    def layer(a, b, residual):
        return a @ b + residual

    @pytest.fixture
    def args(self):
        rng = np.random.default_rng(0)
        a, b, residual = (rng.integers(-3, 4, s).astype("float16") for s in ((75, 40), (40, 88), (75, 89)))
        return a, b, residual[:, :88]

    def lowered(self, args):
        (launch,) = sw.compile(self.layer, *args, target="sm_90a")._explanation.compilation.steps
        return lower("kernel", launch.schedule, HOPPER)

    def test_the_result_is_right(self, args):
        steps = list(instructions(self.lowered(args).body))
        made_by = {step.result: step.op for step in steps}
        fills = [step for step in steps if step.op == "store" and step.attr.space is Space.SHARED]
        writes = [step for step in steps if step.op == "store_matrices"]
        assert {made_by[fill.args[1]] for fill in fills} == {"add"}
        assert {made_by[write.args[1]] for write in writes} == {"row_address"}
        assert_same(self.layer, *args, exact=True, target="sm_90a")

    def test_a_fill_that_takes_the_map_of_the_store_is_refused(self, args, monkeypatch):
        def finish(copy):
            for tile, _, live, loaded in copy._fetched:
                row = copy.builder.emit("row_address", (copy.thread, copy.thread), I32, 1, GOOD)
                copy.builder.store(live.select(loaded, 0), tile, row, memory=Memory(Space.SHARED, 16))

        monkeypatch.setattr(ThreadCopy, "finish", finish)
        with pytest.raises(sw.LayoutError, match="only for the address of a matrix load or store"):
            verify(self.lowered(args), HOPPER)
