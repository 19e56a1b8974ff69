"""Loops that unroll into long graphs compile with work in proportion, and without recursion."""

import cProfile
import pstats

import numpy as np
import pytest
from stress.children import LONG, run

import stridewise as sw
from stridewise.frontend.capture import session

X = np.random.default_rng(0).random((24, 35))
ORDER = np.random.default_rng(1).permutation(24)


def assign_a_row(x, k):
    x[k % 24] = x[k % 24 - 1] * 0.5
    return x


STEPS = {
    "pointwise": lambda x, k: np.tanh(x + 0.1),
    "reduction": lambda x, k: x / x.sum(k % 2, keepdims=True),
    "assignment": assign_a_row,
    "gather": lambda x, k: x[ORDER],
    "roll": lambda x, k: np.roll(x, 1, k % 2),
    "shuffle": lambda x, k: x.T.reshape(24, 35),
    "scaled shuffle": lambda x, k: (x.T * 0.999).reshape(24, 35),
    "library call": lambda x, k: np.sort(x, k % 2),
}


def unrolled(step, count):
    def loop(x):
        for k in range(count):
            x = step(x, k)
        return x

    return loop


def forwards_and_back(count):
    """Like a gradient: the last steps use the results of the first."""

    def loop(x):
        states = [x]
        for k in range(count):
            states.append(STEPS["reduction"](states[-1], k))
        for k, state in enumerate(reversed(states)):
            x = STEPS["reduction"](x + state, k)
        return x

    return loop


@pytest.mark.parametrize("name", STEPS)
def test_a_long_loop_gives_the_plain_answer(name):
    loop = unrolled(STEPS[name], 5000 if LONG else 250)
    np.testing.assert_allclose(sw.jit(loop, strict=True)(X.copy()), loop(X.copy()), rtol=1e-9)


def calls_to_plan(loop):
    with cProfile.Profile() as profile:
        sw.jit(loop).compile((X,), {})
    return pstats.Stats(profile).total_calls


def test_planning_does_not_search_the_whole_past():
    few, many = (1000, 4000) if LONG else (50, 200)
    assert calls_to_plan(forwards_and_back(many)) / many < 1.25 * calls_to_plan(forwards_and_back(few)) / few


def merge_around_a_long_path():
    def function(x, y, z, v, w):
        a = x.sum(1)
        for matrix in (y, z, v):
            a = (matrix + a).sum(1)
        b = w.sum(1)
        return (x * b).sum(1), a + b  # If the first joins `x.sum(1)`, then the second can't join `b`.

    args = np.random.default_rng(0).random((5, 64, 64))
    np.testing.assert_allclose(sw.jit(function, strict=True)(*args), function(*args))


def test_merges_make_no_cycle():
    run(merge_around_a_long_path)


def endless(x):
    while True:
        x = x + x


def test_a_trace_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(session, "MAX_NODES", 1000)
    with pytest.raises(sw.StridewiseError, match=r"test_long_graphs.py:\d+: it unrolls to more than 1,000"):
        sw.jit(endless, strict=True)(X)
    loop = unrolled(STEPS["reduction"], 150)  # Planning it takes more nodes than that.
    np.testing.assert_allclose(sw.jit(loop, strict=True)(X), loop(X))


def test_a_trace_of_tensors_past_the_limit_is_refused(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr("stridewise.pytorch.tracing.MAX_OPERATIONS", 100)
    with pytest.raises(sw.StridewiseError, match=r"test_long_graphs.py:\d+: it unrolls to more than 100"):
        sw.jit(endless, strict=True)(torch.ones(3))
