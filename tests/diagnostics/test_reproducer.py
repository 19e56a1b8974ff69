"""An internal compiler error saves a script that repeats it."""

import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_harness import compiled

import stridewise as sw
from stridewise import pipeline, reproducer
from stridewise.frontend.torch import rules
from stridewise.lower import math
from stridewise.runtime import kernels

# It fails only on a graph with this op at this type, so a script that repeats it has the right graph.
BUG = """
from stridewise.lower import math
right = math._ROUTINES["cbrt"]
math._ROUTINES["cbrt"] = lambda x: {}["planted"] if x.dtype.size == 8 else right(x)
"""


@pytest.fixture(autouse=True)
def private(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(kernels, "load", kernels.load.__wrapped__)
    reproducer._write.cache_clear()


def script_of(function, *args):
    with pytest.raises(
        sw.StridewiseError, match=r"internal compiler error \(KeyError: 'planted'\)"
    ) as caught:
        function(*args)
    assert type(caught.value.__cause__) is KeyError
    return re.search(r"Run (\S+) to", str(caught.value))[1]


def test_the_script_stands_alone(monkeypatch, tmp_path):
    monkeypatch.setitem(math._ROUTINES, "cbrt", math._ROUTINES["cbrt"])
    exec(BUG, {})
    source = compile("lambda x: np.cbrt(np.sort(x) * SECRET).sum(0)", "'''\"\"\"\n{0}\N{SNOWMAN}.py", "eval")
    jitted = sw.jit(eval(source, {"np": np, "SECRET": np.full(300, 31337.0)}))
    script = script_of(jitted, np.ones((50, 300)))
    assert script_of(jitted, np.ones((50, 300))) == script and "31337" not in Path(script).read_text()
    code = f"{BUG}\nimport runpy; runpy.run_path({script!r})"
    failed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert failed.stderr.endswith("KeyError: 'planted'\n")
    monkeypatch.undo()
    runpy.run_path(script)  # Once the bug is fixed, it passes.


@pytest.mark.parametrize("options", [{}, {"target": "sm_90a", "emulate": True, "tma": "always"}])
def test_symbolic_sizes_and_the_target_are_kept(monkeypatch, options):
    seen, schedule = [], pipeline.schedule

    def failing(terms, group, escaping, target, tma):
        launch = schedule(terms, group, escaping, target, tma)
        seen.append((target, launch.schedule.key, str(launch.traffic)))
        raise KeyError("planted")

    monkeypatch.setattr(pipeline, "schedule", failing)
    torch._dynamo.reset()
    run = torch.compile(
        lambda x: x[: x.shape[0] // 2].softmax(-1), backend="stridewise", dynamic=True, options=options
    )
    script = script_of(run, torch.ones(60, 128))
    with pytest.raises(KeyError, match="planted"):
        runpy.run_path(script)
    first, again = seen
    assert first == again and not first[2].isdigit()
    monkeypatch.setattr(pipeline, "schedule", schedule)
    runpy.run_path(script)


def test_a_failing_rule_for_pytorch(monkeypatch):
    rule = rules.RULES["aten::cos"]
    monkeypatch.setitem(rules.RULES, "aten::cos", rule._replace(lower=lambda *_: {}["planted"]))
    script = script_of(compiled(lambda x: x.cos() + 1, dynamic=True), torch.ones(7, 9)[1:].T)
    with pytest.raises(KeyError, match="planted"):
        runpy.run_path(script)
    monkeypatch.undo()
    runpy.run_path(script)


def test_the_error_survives_a_folder_that_cant_be_written(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    monkeypatch.setattr(pipeline, "fuse", lambda *_, **__: {}["planted"])
    with pytest.raises(sw.StridewiseError, match=r"planted.*No reproducer could be saved"):
        sw.jit(lambda x: x + 1)(np.ones(3))
