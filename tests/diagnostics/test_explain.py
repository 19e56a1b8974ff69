"""What `explain` and the log say."""

import logging

import numpy as np
import pytest
import torch
from torch_harness import compiled

import stridewise as sw

X = np.ones((40, 64), "f")
MODE = "fast"


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)

    def forward(self, x):
        return self.norm(x + torch.nn.functional.gelu(self.linear(x))).sort().values


def test_a_kernel_has_a_name_its_lines_and_its_loads():
    line = softmax.__code__.co_firstlineno
    report = sw.explain(sw.jit(softmax), X)
    assert f"max_exp_sum (test_explain.py:{line + 1},{line + 2}) fuses max, sub, exp, sum, div" in report
    assert "reads x by vector loads: contiguous" in report
    program = sw.compile(softmax, X)
    assert sw.explain(program, X) == program.explain() == report and '@"max_exp_sum"(' in program.source(
        "llvm"
    )


def test_what_did_not_fuse_and_what_went_to_the_library():
    def mixed(x, flags):
        return x - x.sum(), flags @ flags.T, np.abs(x * 1j), x[::3, ::17] * 2

    report = sw.explain(sw.jit(mixed), np.ones((900, 700), "f"), flags=np.ones((8, 8), bool))
    assert "not fused with sum: every task must finish its share of the reduction first" in report
    assert "reads x by scalar loads: strided" in report
    assert "runs in its library: its factors are empty, boolean or of two types" in report
    assert "2 fallbacks" in report and "a fallback, as no kernel can do it" in report


def test_a_function_that_runs_plainly_says_why():
    with pytest.warns(sw.FallbackWarning):
        report = sw.explain(sw.jit(lambda x: x[x > 0]), X)
    assert "ran uncompiled" in report and "test_explain.py" in report
    with np.errstate(all="raise"):
        assert "errstate" in sw.explain(sw.jit(softmax), X)


def test_a_model_is_explained_forward_and_backward_with_repeats_grouped():
    model = compiled(torch.nn.Sequential(*(Block() for _ in range(4))), strict=False)
    report = sw.explain(lambda x: model(x).sum().backward(), torch.randn(8, 64))
    forward, _, backward = report.partition("Sequential (backward): ")
    assert forward.startswith("Sequential: ") and "layer_norm_backward" in backward
    assert forward.count("aten.sort") == 1 and "aten.sort x4 (test_explain.py" in forward
    assert "a generated matrix product" in forward and "linear.weight" in forward


def test_a_long_report_describes_only_its_heaviest_kernels():
    def many(x):
        return [np.sort(x[k, : k + 20] * 2) for k in range(30)]

    report = sw.explain(sw.jit(many), X)
    assert report.count("fuses") == 30 and report.count("schedule:") == 12
    assert "moving 392 B" in report and "moving 160 B" not in report


def scaled(x, n, sign=1.0):
    return x[:n] * (1 if sign > 0 else -1) * (MODE == "fast")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((X[:7], 3, 1.0), "the shape of x changed from (40, 64) to (7, 64)"),
        ((X.astype("d"), 3, 1.0), "the dtype of x changed from float32 to float64"),
        ((np.asfortranarray(X), 3, 1.0), "the strides of x changed from (256, 4) to (4, 160)"),
        ((X, 4, 1.0), "n changed from 3 to 4"),
        ((X, 3, -1.0), "a value computed from sign changed from True to False"),
        ((X, 3, 1), "the type of sign changed"),
        ((X, 3), "the number or the types of its arguments changed"),
    ],
)
def test_why_a_call_compiled_again(args, cause):
    jitted = sw.jit(scaled)
    assert "again" not in sw.explain(jitted, X, 3, 1.0)
    assert f"scaled was compiled again (2 times in all): {cause}\n" in sw.explain(jitted, *args)


def test_a_changed_global_or_tensor_is_named(monkeypatch):
    jitted, x = sw.jit(scaled), torch.ones(4, 4)
    jitted(x, 3)
    jitted(x.T, 3)
    monkeypatch.setitem(globals(), "MODE", "slow")
    report = sw.explain(jitted, x.T, 3)
    assert "the strides of x changed from (4, 1) to (1, 4)" in report
    assert "MODE changed from 'fast' to 'slow'" in report and "reads x by" in report


def test_dynamos_graph_breaks_and_guards():
    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    torch._dynamo.reset()
    run = torch.compile(broken, backend="stridewise")
    run(torch.ones(4))
    report = sw.explain(run, torch.ones(6))
    line = broken.__code__.co_firstlineno + 2
    assert f"breaks at {__file__}:{line}" in report and f"broken from line {line}: 1 kernel" in report
    assert "a guard of Dynamo's failed: tensor 'x' size mismatch at index 0. expected 4, actual 6" in report


def test_a_size_that_outgrows_its_plan():
    run = compiled(lambda x: x.roll(5, 0), dynamic=True)
    run(torch.ones(8, 50))
    assert "these figures are for [8, 50]" in sw.explain(run, torch.ones(9, 50))
    assert "planned again: its sizes went from [8, 50] to [3, 50]" in sw.explain(run, torch.ones(3, 50))


@pytest.mark.parametrize("make", [sw.jit, compiled])
def test_the_log_is_the_only_output(make, caplog, capfd):
    def doubled(x):
        return x * 2

    def messages():
        return [record.getMessage() for record in caplog.records if record.name == "stridewise"]

    run = make(doubled)
    run(torch.ones(3))
    assert not messages()
    with caplog.at_level(logging.INFO, "stridewise"):
        run(torch.ones(3, dtype=torch.float64))
    cause, heading = messages()
    assert "compiled again" in cause and "dtype" in cause and "doubled: 1 kernel" in heading
    with caplog.at_level(logging.DEBUG, "stridewise"):
        run(torch.ones(3, dtype=torch.int64))
    assert "fuses mul" in messages()[-1] and "fuses" not in heading
    assert capfd.readouterr() == ("", "")
