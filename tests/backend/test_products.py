"""Matrix products with few rows. Whole-number data makes every order of summation exact."""

import numpy as np
import pytest
from backend.test_bounds import TARGETS, fenced
from harness import assert_same

import stridewise as sw


def data(*shape, dtype="float32"):
    return np.random.default_rng(len(shape)).integers(-2, 3, shape).astype(dtype)


def templates(function, *args, **options):
    return [kernel.template for kernel in sw.compile(function, *args, **options).kernels]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("transposed", [False, True])
def test_ragged_sizes_stay_inside_their_arrays(transposed, dtype, target):
    function = sw.jit(lambda x, w: x @ w, strict=True, target=target)
    for rows, depth, columns in [(1, 2, 33), (2, 17, 49), (5, 64, 64), (7, 100, 301), (32, 35, 4200)]:
        x = fenced(data(rows, depth, dtype=dtype), True)
        w = fenced(data(*(depth, columns)[:: -1 if transposed else 1], dtype=dtype), True)
        w = w.T if transposed else w
        assert templates(function, x, w)[-1] == "matmul"
        np.testing.assert_array_equal(function(x, w), x @ w, strict=True)


def test_the_epilogue_and_a_gate_join_the_products():
    def gated(x, gate, up, bias, residual):
        return np.maximum(x @ gate.T + bias, 0) * (x @ up.T) + residual

    args = data(6, 40), data(100, 40), data(100, 40) + 1, data(100), data(6, 100)
    assert templates(gated, *args) == ["matmul"]
    assert_same(gated, *args, exact=True)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: (x * 2 + 1) @ w @ w.T - x, [(3, 40), (40, 40)]),
        (lambda x, w: (x @ w) @ w, [(40,), (40, 40)]),
        (lambda x, w: x @ w, [(3, 1, 5, 20), (4, 20, 50)]),
        (lambda x, w: x.T @ w[::-1], [(20, 6), (20, 50)]),
        (lambda x, w: x[:, ::2] @ w[:, :20].T, [(6, 40), (50, 33)]),
        (lambda x, w: (x @ w.T).reshape(6, 4, 16).transpose(1, 0, 2).copy(), [(6, 20), (64, 20)]),
        (lambda x, w: x.transpose(1, 0, 2).reshape(6, 40) @ w, [(4, 6, 10), (40, 50)]),
        (lambda x, w: (y := x @ w) - y.max(-1, keepdims=True), [(6, 20), (20, 50)]),
        (lambda x, w: np.ones((2, 20), "f") @ w + x[0, 0], [(6, 20), (20, 50)]),
        (lambda x, w: x @ np.broadcast_to(w[0], (20, 50)), [(6, 20), (20, 50)]),
        (lambda x, w: x @ w, [(200, 20), (20, 50)]),
    ],
)
@pytest.mark.parametrize("target", ["cpu", "sm_80"])
def test_layouts_batches_and_neighbours(function, shapes, target):
    assert_same(function, *(data(*shape) for shape in shapes), exact=True, target=target)


def test_a_factor_is_read_before_it_is_overwritten():
    def update(x, w):
        x += x @ w

    assert_same(update, data(5, 200), data(200, 200), exact=True)


def test_many_rows_go_to_the_library():
    assert "runs in its library" in sw.compile(lambda x, w: x @ w, data(100, 64), data(64, 64)).explain()
