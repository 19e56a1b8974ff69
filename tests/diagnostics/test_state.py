"""`explain`, `profile` and `check` make a call many times, and leave things as they found them."""

import dataclasses
import random
import threading
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch_harness import compiled

import stridewise as sw

CALLS = 0
LOG = []
TOOLS = pytest.mark.parametrize("tool", [sw.explain, sw.profile, sw.check])


@sw.jit
def grow(x, y):
    x *= 10
    y += x[::-1]


@dataclasses.dataclass(slots=True)
class State:
    weights: np.ndarray
    steps: int = 0
    shared: ClassVar = np.zeros(2)


@TOOLS
def test_arrays_containers_and_generators(tool):
    base, state, generator = np.arange(12.0), State(np.ones(4)), np.random.default_rng(1)
    options, weights, seen = {"rate": 1}, state.weights, set()

    def step(x, y, state, options):
        global CALLS
        CALLS += 1
        grow(x, y)
        state.weights += generator.random(4)
        state.weights, state.steps = state.weights * 2, state.steps + 1
        options["rate"] += np.random.rand() + random.random()
        State.shared[0] += 1
        LOG.append(options["rate"])
        seen.add((*x, *y, *state.weights, options["rate"]))

    generators = random.getstate(), repr(np.random.get_state()), generator.bit_generator.state
    tool(step, base[:8:2], base[4:8], state, options=options)
    assert generators == (random.getstate(), repr(np.random.get_state()), generator.bit_generator.state)
    assert (base == np.arange(12)).all() and state.weights is weights and (weights == 1).all()
    assert not State.shared.any()
    assert (state.steps, options, CALLS, LOG, seen) == (0, {"rate": 1}, 0, [], set())


def test_a_model_its_gradients_and_its_optimiser():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout())
    run, optimiser = compiled(model), torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(x):
        run(x).square().sum().backward()
        optimiser.step()

    x, model[0].bias.grad = torch.randn(4, 8), torch.ones(8)
    before, generator = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    for tool in (sw.explain, sw.profile, sw.check):
        tool(step, x)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert model[0].weight.grad is None and model[0].bias.grad.eq(1).all() and not optimiser.state
        assert torch.get_rng_state().equal(generator)


def test_the_callers_autograd_graph_survives():
    double, leaf = sw.jit(lambda x: x.mul_(2).sum()), torch.zeros(4, requires_grad=True)
    x = leaf.exp()  # Its backward pass needs it unchanged, version included.
    assert sw.check(lambda x: double(x).backward(), x)
    x.sum().backward()
    assert x.eq(1).all() and leaf.grad.eq(1).all()


@TOOLS
def test_a_call_that_raises(tool):
    def failing(x):
        grow(x, np.zeros(3))
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        tool(failing, x := np.ones(3))
    assert (x == 1).all()


def test_read_only_memory_is_never_written(tmp_path):
    np.ones(8, "f").tofile(tmp_path / "data")
    x = np.memmap(tmp_path / "data", "f", "r")
    with pytest.warns(UserWarning, match="not writable"):
        tensor = torch.from_numpy(x)
    assert sw.check(sw.jit(lambda x: x * 2), x) and sw.check(sw.jit(lambda x: x * 2), tensor)


def test_other_threads_are_not_watched():
    ours, theirs = sw.jit(lambda x: x + 1), sw.jit(lambda x: np.sin(x))

    def both(x):
        thread = threading.Thread(target=theirs, args=(x,))
        thread.start()
        thread.join()
        return ours(x)

    report = sw.explain(both, np.ones(3))
    assert "fuses add" in report and "sin" not in report


@TOOLS
def test_a_call_with_nothing_compiled_is_refused(tool):
    with pytest.raises(sw.StridewiseError, match=r"sin ran none.*jit"):
        tool(np.sin, np.ones(3))
    with pytest.raises(sw.StridewiseError, match=r"expected a function.*found ndarray"):
        tool(np.ones(3))
