"""Rows too short for a loop, or for a vector: unrolled steps, permutes, small tables, and scans."""

import numpy as np
import pytest
from backend.test_bounds import TARGETS, fenced
from backend.workloads import softmax
from harness import assert_equal, assert_same

import stridewise as sw
from stridewise import targets
from stridewise.runtime import kernels

needs_permutes = pytest.mark.skipif(not targets.runs_here("avx512"), reason="it needs AVX-512")


def whole_numbers(*shape, dtype="f4"):
    return np.random.default_rng(0).integers(0, 9, shape).astype(dtype)


def every_fold(x):
    centred = x - x.max(1, keepdims=True)
    return centred * centred.sum(1, keepdims=True), x.sum(0), x[:, 1:].sum(), x.argmin(1), x.cumsum(0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "length"), [("f4", 13), ("f4", 48), ("f8", 31), ("i2", 100), ("f4", 250)])
def test_folds_of_short_rows_stay_inside(dtype, length, target):
    compiled, x = sw.jit(every_fold, strict=True, target=target), whole_numbers(300, length, dtype=dtype)
    for at_end in (False, True):
        assert_equal(compiled(fenced(x, at_end)), every_fold(x), exact=True)


@pytest.mark.parametrize("length", [16, 37, 600])
def test_the_extreme_of_a_row_is_nan_wherever_that_is(length):
    x = np.where(np.eye(length + 1, length), np.nan, 1).astype("f4")
    assert_same(lambda x: (x.max(1), x.min(1), x.argmax(1)), x, exact=True)


def test_a_short_row_needs_no_loop_and_its_kernel_serves_nearby_lengths():
    assert "phi <" not in sw.compile(softmax, whole_numbers(50, 25), target="avx512").source("llvm")
    compiled = sw.jit(softmax, strict=True)
    compiled(whole_numbers(50, 31))
    before = kernels.load.cache_info().misses
    assert_equal(compiled(whole_numbers(777, 30)), softmax(whole_numbers(777, 30)))
    assert kernels.load.cache_info().misses == before


def test_a_row_in_registers_is_computed_before_its_operands_are_overwritten():
    def rescale(scale, x):
        kept = np.exp(x * scale[:, None])
        scale[:] = kept.sum(1)
        x[:] = kept

    assert_same(rescale, whole_numbers(40) / 9, whole_numbers(40, 20) / 9)


@pytest.mark.parametrize("target", [*TARGETS, "sm_80"])
@pytest.mark.parametrize("members", [4, 20])
def test_groups_of_columns_are_folded_column_by_column(members, target):
    def centre(x):
        return x - x.max((1, 3), keepdims=True), x.sum((0, 1, 3))

    x = whole_numbers(2, 70, 6, members)
    assert_same(centre, x, exact=True, target=target)
    assert "interleaved" not in str(sw.compile(centre, x, target=target).explain()).split("\n\n")[1]


def test_short_rows_are_picked_whole():
    table, picks = whole_numbers(500, 8), np.arange(-500, 500, 3)
    assert "gathered" not in sw.compile(lambda x, p: x[p], table, picks).explain()
    assert_same(lambda x, p: x[p], table, picks, exact=True)
    with pytest.raises(IndexError):
        sw.jit(lambda x, p: x[p], strict=True)(fenced(table, at_end=True), picks + 1)


def test_tall_column_sums_are_compensated():
    x = np.full((400_000, 20), 0.1, "f4")
    np.testing.assert_allclose(sw.jit(lambda x: x.sum(0))(x), x.sum(0, "f8"), rtol=3e-7)


@needs_permutes
@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4", "f8", "?"])
@pytest.mark.parametrize("length", [2, 5, 9])
def test_permuted_rows_stay_inside(length, dtype):
    def combine(x, backwards, gapped, column):
        return x + backwards + gapped * column, (gapped > backwards).sum(0)

    compiled, rows = sw.jit(combine, strict=True), 41
    x, size = whole_numbers(3, rows, length, dtype=dtype), np.dtype(dtype).itemsize
    for at_end in (False, True):
        tight = fenced(whole_numbers(3 * rows * (length + 1) - 1, dtype=dtype), at_end)
        strides = rows * (length + 1) * size, (length + 1) * size, size
        gapped = np.lib.stride_tricks.as_strided(tight, x.shape, strides)
        args = x, fenced(x, at_end)[..., ::-1], gapped, fenced(x[..., :1], at_end)
        assert_equal(compiled(*args), combine(*args), exact=True)


@needs_permutes
def test_reversed_channels_are_not_gathered():
    image = whole_numbers(30, 40, 5)
    assert "rearranged in registers" in sw.compile(lambda x: x[..., ::-1] + x, image).explain()


@needs_permutes
@pytest.mark.parametrize(("dtype", "count"), [("i2", 128), ("f2", 33), ("f4", 5), ("f4", 64), ("f8", 21)])
def test_a_small_table_is_looked_up_in_registers(dtype, count):
    def look_up(table, index):
        return table[index], table[::2][index // 2], table[1:][index % (count - 1)]

    index = np.random.default_rng(0).integers(0, count, 333)
    program = sw.compile(look_up, table := np.arange(count).astype(dtype), index)
    assert "looked up in registers" in program.explain() and "gathered" not in program.explain()
    for at_end in (False, True):
        assert_equal(program(fenced(table, at_end), index), look_up(table, index), exact=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "length"), [("f8", 3), ("f4", 5), ("f4", 15), ("f2", 13)])
def test_a_short_axis_is_transposed_inside_its_array(dtype, length, target):
    compiled = sw.jit(lambda x, y: x + y.T, strict=True, target=target)
    x, y = whole_numbers(length, 7, 37, dtype=dtype), whole_numbers(37, 7, length, dtype=dtype)
    for at_end in (False, True):
        assert_equal(compiled(x, fenced(y, at_end)), x + y.T, exact=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("length", [19, 1000])
def test_exact_scans_run_along_vectors(length, target):
    def scans(counts, prices):
        peaks = np.maximum.accumulate(prices, -1)
        return counts.cumsum(-1), (counts | 1).cumprod(-1, "u2"), peaks - prices, prices.cumsum(-1)

    prices = np.random.default_rng(0).normal(size=(5, length)).astype("f4")
    prices[1, 7] = np.nan
    assert_same(scans, whole_numbers(5, length, dtype="u1"), prices, exact=True, target=target)


@pytest.mark.parametrize("rows", [9, 14, 403])
def test_interleaved_rows_keep_their_own_totals_and_scratch(rows):
    def paths(steps):
        levels = (1 + steps / 100).cumprod(1)
        return steps.cumsum(1), levels - levels.max(1, keepdims=True)

    steps = np.random.default_rng(0).normal(size=(rows, 300)).astype("f4")
    assert_same(paths, steps, exact=True)
    assert_same(softmax, steps[:, :20])
