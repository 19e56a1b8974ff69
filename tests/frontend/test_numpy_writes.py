"""Writes whose order shows: between overlapping views, and before a failure."""

import itertools
import warnings

import numpy as np
import pytest
from frontend.interpreted import assert_interpreted
from harness import assert_equal, assert_same, twin

import stridewise as sw
from stridewise.frontend.capture.session import Refusal


def run_of(start, step):
    return slice(start, start + 4 * step if start + 4 * step >= 0 else None, step)


def test_an_assignment_is_refused_only_if_numpy_reads_its_own_writes():
    runs = [run_of(start, step) for start in (9, 10, 12) for step in (1, 2, 3, -1, -2)]
    for target, source in itertools.product(runs, repeat=2):

        def assign(x, target=target, source=source):
            x[target] = x[source]

        in_place, copied = np.arange(24), np.arange(24)
        assign(in_place)
        copied[target] = copied[source].copy()
        if np.array_equal(in_place, copied):
            assert_interpreted(assign, np.arange(24), exact=True)
        else:
            with pytest.raises(Refusal, match="overlapping 1-D views"):
                assert_interpreted(assign, np.arange(24))


def spreads(x, y):
    x[::2] = y[:5]


def copies(x, y):
    np.copyto(x[::2], y[:5])


def spreads_a_temporary(x, y):
    z = x + y
    z[::2] = z[:5]
    return z


def crosses_at_a_row_that_data_picks(x, y):
    square = x[:9].reshape(3, 3)
    square[y.argmin() + 1][:] = square[:, 0]


@pytest.mark.parametrize("function", [spreads, copies, spreads_a_temporary, crosses_at_a_row_that_data_picks])
def test_numpy_reads_its_own_writes(function):
    x = np.arange(10)
    with pytest.warns(sw.FallbackWarning, match="overlapping 1-D views"):
        assert_same(function, x, x[:], exact=True, strict=False)


def test_arguments_that_come_to_overlap_with_different_strides():
    compiled, x, want = sw.jit(spreads), np.arange(10), np.arange(10)
    compiled(np.arange(10), np.arange(10))
    with warnings.catch_warnings(action="ignore", category=sw.FallbackWarning):
        compiled(x, x[:])
    spreads(want, want)
    assert_equal(x, want)


def fails_before_a_call_reads_a_write(x, y, index, matrix):
    x += 1
    inverse = np.linalg.inv(matrix)
    return inverse, y[index], np.sort(x)


def fails_after_a_call_has_read_a_write(x, y, index, matrix):
    x += 1
    ordered = np.sort(x)
    y *= 2
    chosen = ordered[index]
    y += 1
    inverse = np.linalg.inv(matrix)
    x -= 3
    return inverse, chosen


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("function", [fails_before_a_call_reads_a_write, fails_after_a_call_has_read_a_write])
def test_a_failure_finds_the_earlier_writes_made_and_no_others(function, shared, saved, tmp_path):
    compiled, x = sw.jit(function, strict=True), np.arange(5.0)
    good = x, x[::-1] if shared else x + 1, np.array([1, 2]), np.eye(2)
    if saved:
        sw.compile(function, *good).save(tmp_path / "program")
        compiled = sw.load(tmp_path / "program")
    assert_equal(compiled(*twin(good)), function(*twin(good)))
    for error, bad in (
        (IndexError, (np.array([1, 9]), good[3])),
        (np.linalg.LinAlgError, (good[2], np.ones((2, 2)))),
    ):
        mine, theirs = twin((*good[:2], *bad)), twin((*good[:2], *bad))
        for run, args in ((compiled, mine), (function, theirs)):
            with pytest.raises(error):
                run(*args)
        assert_equal(mine, theirs)


def test_a_boolean_element_takes_the_truth_of_a_one_element_array():
    def function(x, y):
        x[1] = y

    assert_same(function, np.zeros(3, bool), np.full((1, 1), 0.5))
