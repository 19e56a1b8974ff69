"""The GPU schedules, run in the emulator, whose detectors watch every access and barrier."""

import os
import random

import numpy as np
import pytest
from backend.workloads import WORKLOADS, softmax
from harness import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import check_random_program

import stridewise as sw

LONG = bool(os.environ.get("STRIDEWISE_LONG_TESTS"))
TARGETS = ["sm_80", "sm_90a+tma", "gfx942", *["gfx1100"] * LONG]


def data(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(0, 9, shape).astype(dtype)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(37, 67), (20, 1200)])
@pytest.mark.parametrize("name", WORKLOADS)
def test_every_schedule(name, shape, target):
    assert_same(WORKLOADS[name], data(*shape), target=target, scale=10)


@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=1000 if LONG else 40)
@given(seed=st.integers(0, 2**32), length=st.integers(1, 8))
def test_random_programs(target, seed, length):
    check_random_program(random.Random(seed), length, target)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "int64", "float64"])
@pytest.mark.parametrize("columns", [20, 3000])
@pytest.mark.parametrize("target", ["sm_90a", "gfx942", "gfx1100"])
def test_teams_fold_every_width_of_element(columns, dtype, target):
    x = data(5, columns, dtype=dtype)
    assert_same(lambda x: (x.max(1), x.min(), x.argmax(1), x.T.copy()), x, target=target, exact=True)


def test_a_long_row_is_shared_by_a_cluster():
    x = data(4, 30_001)
    assert "in clusters of 4" in sw.compile(softmax, x, target="sm_90a").explain()
    assert_same(softmax, x, target="sm_90a")


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_row_too_long_for_shared_memory_goes_through_global_memory(target):
    assert_same(softmax, data(4, 30_001), target=target)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_transposed_tiles_that_do_not_fit_in_shared_memory_are_gathered(target):
    x = data(13, 40, 40, dtype="float64")
    assert_same(lambda y, *xs: sum((x.T for x in xs), y), x[0], *x, target=target, exact=True)


def test_rows_that_are_not_aligned_take_single_elements():
    for target in TARGETS:
        assert_same(lambda x: (softmax(x), x * 2), data(9 * 256 + 1)[1:].reshape(9, 256), target=target)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_bad_index_is_an_error_and_no_access(target):
    function = sw.jit(lambda x, index: x[index] + 1, target=target, emulate=True, strict=True)
    with pytest.raises(IndexError):
        function(data(10), np.array([3, 10] * 20))


def test_a_scan_waits_for_the_row_that_the_team_computed():
    assert_same(lambda x: (x * 2, (x * 2).cumsum(1)), data(12, 64), target="sm_80", exact=True)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float64"])
@pytest.mark.parametrize("shape", [(50, 13), (7, 300), (9001,)])
@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_teams_scan_rows(shape, dtype, target):
    x = data(*shape, dtype=dtype)
    assert_same(lambda x: (x.cumsum(-1), np.maximum.accumulate(-x, -1)), x, target=target, exact=True)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_transposed_tile_has_no_bank_conflicts(dtype, launches):
    assert_same(lambda x: x.T.copy(), data(96, 160, dtype=dtype), target="sm_80", exact=True)
    assert [launch.bank_conflicts for launch in launches] == [0]


def test_aligned_rows_are_read_once_and_sixteen_bytes_at_a_time(launches):
    x = data(8, 1024)
    assert_same(softmax, x, target="sm_80")
    assert dict(launches[0].global_loads) == {16: x.nbytes // 16}
