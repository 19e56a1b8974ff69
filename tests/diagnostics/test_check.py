"""`check` finds planted bugs, and stays quiet about what the contract allows."""

import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from programs import NAMESPACE, describe, random_program
from torch_harness import compiled

import stridewise as sw
from stridewise.frontend.numpy.trace import RULES
from stridewise.frontend.torch import rules
from stridewise.lower import math
from stridewise.runtime import kernels

LONG = bool(os.environ.get("STRIDEWISE_LONG_TESTS"))


def normal(*shape, dtype="f"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Makes the code for one op wrong. No cache may keep that code."""

    def plant(op, distort):
        right = math._ROUTINES[op]
        monkeypatch.setitem(math._ROUTINES, op, lambda *args: distort(right(*args)))

    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernels, "load", kernels.load.__wrapped__)
    return plant


def staged(x):
    y = np.sort(np.exp(x))
    z = np.sort(np.tanh(y - 1))
    return np.tanh(z).sum(0)


class TestPlantedBugs:
    def test_the_first_wrong_kernel_is_named_with_its_line(self, plant):
        plant("tanh", lambda y: y * (1 + 2**-18))
        verdict = sw.check(sw.jit(staged), normal(50, 40))
        assert not verdict and verdict.kernel == "sub_tanh"
        assert f"test_check.py:{staged.__code__.co_firstlineno + 2}" in str(verdict)

    def test_one_bit_is_too_much_where_ops_are_exact(self, plant):
        plant("max", lambda y: y * (1 + 2**-23))
        verdict = sw.check(sw.jit(lambda x: np.maximum(x, 0) * 2), np.float32([-1, -2, 1, -3]))
        assert not verdict and "1 of 4 elements: at [2], expected 2.0, found 2.0000002" in str(verdict)

    def test_a_write_to_an_argument(self, plant):
        plant("exp", lambda y: y + 0.001)
        assert sw.check(sw.jit(lambda x: np.exp(x, out=x)), normal(30)).kernel == "exp"

    def test_a_backward_kernel_at_a_symbolic_size(self, plant):
        plant("cos", lambda y: y * 1.001)
        model = compiled(lambda x: x.sin().sum(0), dynamic=True)
        model(torch.randn(5, 20, requires_grad=True)).sum().backward()
        verdict = sw.check(lambda x: model(x).sum().backward(), torch.randn(9, 33, requires_grad=True))
        assert "cos" in verdict.kernel and "(backward)" in str(verdict) and "of 297 elements" in str(verdict)

    def test_a_wrong_trace(self, monkeypatch):
        monkeypatch.setitem(RULES, np.floor, RULES[np.ceil])
        verdict = sw.check(sw.jit(lambda x: {"a": x + 1, "b": np.floor(np.exp(x))}), normal(30))
        assert not verdict and verdict.kernel is None and "the result['b'] is wrong" in str(verdict)

    def test_a_wrong_gradient_is_named(self, monkeypatch):
        rule = rules.RULES["aten::cos"]
        wrong = rule._replace(lower=lambda site, x: rule.lower(site, x) * 1.001)
        monkeypatch.setitem(rules.RULES, "aten::cos", wrong)
        layer, sine = torch.nn.Linear(8, 4, bias=False), sw.jit(lambda x: x.sin())
        verdict = sw.check(lambda x: sine(layer(x)).sum().backward(), torch.randn(5, 8))
        assert not verdict and "layer.weight.grad is wrong" in str(verdict)


INNOCENT = {
    "a sum that NumPy gets wrong": (lambda x: x.sum(0), np.full((300_000, 2), 0.1, "f")),
    "a sum that cancels": (lambda x: (x - x.mean()).sum(), normal(50_000) + 100),
    "a float64 sum": (lambda x: (x * x).sum(0), normal(5000, 3, dtype="d")),
    "errors that lean one way": (lambda x: (np.exp(x) - 1).sum(), np.full(9000, 3e-4, "f")),
    "a cancelling function": (lambda x: 1 - np.tanh(x) ** 2, normal(5000) * 4),
    "near ties": (lambda x: np.sin(x).sum(1).argmax(-1), 1 + normal(300, 20, 30) * 1e-7),
    "a threshold": (lambda x: np.where(np.exp(x) > 2, 5, 0), np.log(2, dtype="f") + normal(999) * 1e-7),
    "a product and a solve": (lambda x: np.linalg.solve(x @ x.T, np.cos(x)), normal(24, 64)),
    "overflow and NaN": (lambda x: np.log(x).sum(1) + np.exp(x * 50).prod(1), normal(200, 3)),
    "casts that don't fit": (lambda x: (x * 1e10).astype("i4"), normal(100)),
    "halves": (lambda x: np.exp(x) / np.exp(x).sum(0), normal(300, 20, dtype="e")),
    "a running sum": (lambda x: np.cos(x).cumsum(), normal(5000)),
    "a layer with no plain form": (lambda x: sw.nn.attention(x, x, x) + 1, normal(2, 40, 32)),
    "huge integers": (lambda x: x * 3 + 1, np.arange(9) + 2**60),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
class TestNoFalseAlarms:
    @pytest.mark.parametrize("name", INNOCENT)
    def test_on_arrays(self, name):
        function, x = INNOCENT[name]
        assert sw.check(sw.jit(function, strict=True), x)

    @pytest.mark.parametrize("seed", range(1500) if LONG else [*range(20), 251, 495, 649])
    def test_random_programs(self, seed):
        rng = random.Random(seed)
        program = random_program(rng, rng.randint(1, 10))
        for x in program.args:
            if type(x) is np.ndarray and x.dtype.kind == "f" and x.flags.writeable:
                x *= 0.7  # So that sums round.
        verdict = sw.check(sw.jit(program.function(NAMESPACE | {"nn": sw.nn})), *program.args)
        assert verdict, f"{verdict}\n{describe(program)}"

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_a_training_step(self, dtype):
        layers = torch.nn.Linear(32, 48), torch.nn.BatchNorm1d(48), torch.nn.GELU(), torch.nn.Linear(48, 10)
        model = compiled(torch.nn.Sequential(*layers).to(dtype))
        x, y = torch.randn(16, 32, dtype=dtype), torch.arange(16) % 10
        verdict = sw.check(lambda x: F.cross_entropy(model(x), y).backward(), x)
        assert verdict and "in 9 arrays" in str(verdict)  # Six gradients, and the running statistics.

    def test_programs_and_the_emulator(self):
        def centred(x):
            return np.exp(x - x.mean(0))

        x = normal(70, 24)
        assert sw.check(sw.compile(centred, x, target="sm_80", emulate=True), x)
        assert sw.check(sw.compile(centred, sw.TensorSpec((None, 24), "float32")), x)

    def test_a_loaded_program_has_only_its_kernels_checked(self, tmp_path):
        sw.compile(np.exp, sw.TensorSpec((None,), "float32")).save(tmp_path / "exp.sw")
        verdict = sw.check(sw.load(tmp_path / "exp.sw"), normal(50))
        assert verdict and "1 kernel checked" in str(verdict) and "no plain function" in str(verdict)

    def test_dropout_is_checked_by_its_kernels_alone(self):
        verdict = sw.check(sw.jit(lambda x: F.dropout(x)), torch.randn(100))
        assert verdict and "1 kernel checked" in str(verdict) and "not compared" in str(verdict)


def test_a_call_that_does_not_repeat_is_refused():
    doubled, numbers = sw.jit(lambda x: x * 2), iter(range(100))
    with pytest.raises(sw.StridewiseError, match="two plain runs"):
        sw.check(lambda: doubled(np.full(3, next(numbers))))
