"""The smallest form of each kind of failure that random programs have found in the back end."""

import numpy as np
import pytest
from harness import assert_same

import stridewise as sw


def data(*shape, dtype="i8", order="C"):
    return np.asarray(np.random.default_rng(0).integers(0, 9, shape), dtype, order)


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.tile(x, 2).cumsum(1),
        lambda x: np.repeat(x, 20, 1).cumsum(1),
        lambda x: x.cumsum(),
        lambda x: x[:, :8].cumsum(1).reshape(-1, 2, 4) * x[:, None, :4],
    ],
)
def test_a_scan_runs_across_a_reshape(function, order, target):
    assert_same(function, data(50, 9, order=order), exact=True, target=target)


def test_a_bound_that_division_decides():
    def function(x, y):
        return np.concatenate([np.roll(x, 8, 2), y], 1).reshape(-1, 8).ravel()[:70] + 1

    assert_same(function, data(3, 1, 8), data(3, 12, 8), exact=True)


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
@pytest.mark.parametrize("count", [4, 37])
def test_a_scatter_whose_index_does_not_move_keeps_the_last_value(count, target):
    def function(x, y, index, values):
        x[index % 1] = values[0]
        y[np.broadcast_to(index[:3, None], (3, count))] = values

    assert_same(function, data(2), data(9), data(count), data(3, count) + 10, exact=True, target=target)


def test_a_long_fold_is_not_copied_for_hundreds_of_results():
    def function(x):
        return (np.pad(x, 1, "edge") > 2).any(3)

    x = data(17, 3, 3, 8, dtype="f2").transpose(2, 1, 3, 0)
    assert len(sw.compile(function, x, target="neon").source("llvm")) < 400_000


@pytest.mark.parametrize("target", ["sm_100", "sm_120"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_emulator_knows_arithmetic_of_mixed_precision(dtype, target):
    x, y = (data(37, dtype=dtype) / 7).astype(dtype), (data(37)[::-1] / 3).astype(dtype)
    assert_same(lambda x, y: (x + y, x - y), x, y, exact=True, target=target)


def test_an_empty_axis_of_a_mask_fits_any_length():
    def select(x, mask):
        x[mask > 0] = 5
        return x[mask > 0].sum(), x[:, np.zeros(0, bool)] + 1

    assert_same(select, np.ones((3, 4)), np.ones((0, 4)))


@pytest.mark.parametrize("shapes", [((1,), (1,)), ((1, 1), (1,)), ((1,), (1, 1)), ((1, 1), (1, 1))])
def test_dot_of_single_elements_keeps_a_negative_zero(shapes):
    found = assert_same(
        lambda a, b: (np.dot(a, b), a @ b), np.zeros(shapes[0], "f4"), -np.ones(shapes[1], "i2")
    )
    assert np.signbit(found[0]) and not np.signbit(found[1])
