"""A file of format 1 loads and runs in every release. Never regenerate it: teach the loader its old forms.

It was saved from SOURCE, which is also its oracle, and holds no machine code.
"""

from pathlib import Path

import numpy as np
import pytest
from sized import array_like, assert_runs_as

import stridewise as sw
from stridewise.saved import archive

FILE = Path(__file__).with_name("version1.sw")
SOURCE = """
TABLE = np.arange(48.0).reshape(16, 3)[::-1] / 8
UNARY = "negative abs floor ceil trunc rint cbrt exp exp2 expm1 sin cos tan atan sinh cosh tanh asinh".split()
POSITIVE = "sqrt log log2 log10 log1p acosh".split()
BINARY = "subtract minimum maximum copysign hypot atan2 nextafter equal not_equal less less_equal".split()
WHOLE = "bitwise_and bitwise_or bitwise_xor left_shift right_shift floor_divide remainder fmod gcd".split()

def function(arrays, rate, row):
    x, codes, state = arrays["x"], arrays["codes"], arrays["state"]
    y, positive = x[::-1] * rate, np.abs(x) + 1
    floats = [getattr(np, name)(x / 3) for name in UNARY] + [getattr(np, name)(positive) for name in POSITIVE]
    floats += [f(x / 8) for f in (np.asin, np.acos, np.atanh, sw.nn.erf)] + [positive**y, np.ldexp(x, 2)]
    floats += [getattr(np, name)(x, y) for name in BINARY] + [np.where(x > 0, x, len(x) ** -0.5)]
    whole = [getattr(np, name)(codes, np.abs(codes[::-1]) + 1) for name in WHOLE]
    whole += [~codes, np.bitwise_count(codes), x[:, 0].astype(np.float32).view(np.int32)]
    counts = np.zeros(6)
    np.add.at(counts, codes, 1)
    moved = np.concatenate([(x + 1).T.reshape(-1), np.arange(len(x) // 2 + 1), TABLE[codes * 3, 1], x[row]])
    folds = x.sum(0), x.max(), x.cumsum(0), x @ TABLE.T, np.sort(moved)
    state += x.mean()
    return {"pointwise": [sum(floats), sum(whole)], "folds": folds}, counts, x.T, float(x.min()), len(x)
"""
SPECS = {
    "x": sw.TensorSpec((None, 3), "float64"),
    "codes": sw.TensorSpec((None,), "int64"),
    "state": sw.TensorSpec((2,), "float32", (2,)),
}
exec(compile(SOURCE, "version1.py", "exec"), NAMESPACE := {"np": np, "sw": sw})


@pytest.fixture(scope="module")
def program():
    return sw.load(FILE)


def arguments(size):
    return {name: array_like(spec, size) for name, spec in SPECS.items()}


@pytest.mark.parametrize("size", [0, 1, 7, 300])
def test_it_gives_the_plain_answer(program, size):
    assert_runs_as(program, NAMESPACE["function"], arguments(size), 0.25, -1, scale=100)


def test_its_checks_and_guards_hold(program):
    with pytest.raises(IndexError, match=r"version1\.py:\d+"):
        program(arguments(7), 0.25, 7)
    with pytest.raises(sw.LayoutError):
        program(arguments(7) | {"codes": np.zeros(6, int)}, 0.25, 0)


def test_it_has_every_primitive_of_its_day():
    """But for erfc, which only SciPy and PyTorch reach."""
    document, members = archive.read(FILE)
    assert document["format"] == 1 and all(name.startswith("arrays/") for name in members)
    assert len({op for op, *_ in document["traces"][0]["graph"]["nodes"]}) == 78
