"""The backend is found without an import, a second process starts warm, and a slice of `op_db` conforms."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import torch
x = torch.linspace(0, 1, 12).view(3, 4).requires_grad_()
f = lambda x: (sum([x.sin() / k for k in range(1, 25)]) @ x.T).log_softmax(0)[1:].sum()
y = torch.compile(f, backend="stridewise", dynamic=True)(x)
torch.testing.assert_close((y, torch.autograd.grad(y, x)), (f(x), torch.autograd.grad(f(x), x)))
print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


def test_importing_stridewise_leaves_torch_alone():
    assert python("import sys, stridewise.nn; print('torch' in sys.modules)") == "False"


def test_the_backend_can_first_be_named_among_fake_tensors():
    code = """
import torch
with torch._subclasses.FakeTensorMode():
    compiled = torch.compile(lambda x: x + 1, backend="stridewise")
print(compiled(torch.ones(2)).tolist())
"""
    assert python(code) == "[2.0, 2.0]"


def test_a_second_process_skips_aot_autograd(tmp_path):
    hits = [python(PROGRAM, STRIDEWISE_CACHE_DIR=str(tmp_path), CXX="/no/compiler") for _ in range(2)]
    assert hits == ["0", "1"]


def test_a_slice_of_op_db():
    ops = ["addcdiv", "cumprod", "lerp", "nn.functional.avg_pool2d", "renorm", "roll", "take", "where"]
    tool = Path(__file__).parents[2] / "tools" / "conformance.py"
    conformance = runpy.run_path(str(tool))
    report = conformance["sweep"](conformance["parse"](["--samples", "1", "--ops", *ops]))
    assert not report.failures
    assert report.samples["right"] > 60
    assert report.kinds["generated"] >= len(ops) - 2
