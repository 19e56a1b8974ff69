"""Random layouts with random dynamic axes. STRIDEWISE_LONG_TESTS=1 runs many more."""

import ast
import os
import random

import numpy as np
import pytest
from frontend.test_numpy_layouts import EXPRESSIONS, STATEMENTS, compiled_text
from numpy.lib.stride_tricks import sliding_window_view
from sized import array_like, assert_runs_as, reloaded

import stridewise as sw

IS_LONG = os.environ.get("STRIDEWISE_LONG_TESTS") == "1"
BODIES = [
    f"return {ast.unparse(item)}"
    for line in ast.parse(EXPRESSIONS).body
    for item in (line.value.elts if isinstance(line.value, ast.Tuple) else [line.value])
]
BODIES += [
    f"z = {start}; view = z[::-1]; {statements}; return z, view, z * 2"
    for statements in STATEMENTS.strip().splitlines()
    for start in ("y", "y + y")
]
NEED_THE_SIZE = ("list(x)", "np.unstack", "ijk->kji")
BODIES = [body for body in BODIES if not any(part in body for part in NEED_THE_SIZE)]
INDICES = np.array([[0, -1, 0], [-1, 0, 0]], np.int32)


def random_spec(draw, shape, may_broadcast):
    strides = [0 if may_broadcast and draw.random() < 0.15 else None for _ in shape]
    order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.4 else range(len(shape))
    if strides[order[-1]] is None:
        strides[order[-1]] = draw.choice([1, 1, 1, 2, -1])
    return sw.TensorSpec(shape, draw.choice(["f8", "f8", "i8"]), strides, order=order)


def random_shape(draw, rank):
    """With one or two dynamic axes."""
    dynamic = draw.choices(range(rank), k=2)
    return [None if axis in dynamic else draw.choice([2, 3, 20]) for axis in range(rank)]


@pytest.mark.parametrize("body", BODIES if IS_LONG else BODIES[::30])
def test_each_operation_when_loaded(body):
    draw = random.Random(body)
    function = compiled_text(f"def function(x, y, i): assert x.shape == y.shape; {body}")
    shape = random_shape(draw, 3)
    specs = random_spec(draw, shape, True), random_spec(draw, shape, body.startswith("return"))
    program = reloaded(sw.compile(function, *specs, INDICES))
    for _ in range(4):
        sizes = draw.choices([1, 1, 2, 2, 3, 5, 17], k=2)
        assert_runs_as(
            program,
            function,
            *(array_like(x, *sizes, seed=k) for k, x in enumerate(specs)),
            INDICES,
            scale=1e3,
        )


def along(axis, *bounds):
    return (*[slice(None)] * axis, slice(*bounds))


def updated(x, axis):
    y = x.copy("K")
    y[along(axis, 1, None)] += x[along(axis, None, -1)]
    y.reshape(-1)[::3] = 2
    return y


STEPS = (  # Each takes an array of whole numbers and two of its axes.
    lambda x, a, b: np.where(x > 1, x, np.flip(x, a)) + x.shape[a] % 3,
    lambda x, a, b: (x - x.max(a, keepdims=True, initial=0) + x.sum(b, keepdims=True)) % 7,
    lambda x, a, b: (x + x.sum()) % 5,
    lambda x, a, b: x.sum(a) % 7 if x.ndim > 1 else x.cumsum() % 7,
    lambda x, a, b: x.swapaxes(a, b),
    lambda x, a, b: np.ascontiguousarray(x.swapaxes(a, b)),
    lambda x, a, b: x.swapaxes(a, b).reshape(x.shape) + x,
    lambda x, a, b: x.reshape(len(x), x.size // max(len(x), 1)),
    lambda x, a, b: x[along(a, 1, None)],
    lambda x, a, b: x[along(a, None, None, -2)],
    lambda x, a, b: x[along(a, -3, None)] * 2,
    lambda x, a, b: np.diff(x, axis=a),
    lambda x, a, b: np.roll(x, 1, a),
    lambda x, a, b: np.repeat(x, 2, a),
    lambda x, a, b: sliding_window_view(np.pad(x, 1), 2, a).sum(-1),
    lambda x, a, b: x.diagonal(0, a, b) + 1 if a != b else np.abs(x),
    lambda x, a, b: np.concatenate([x, x.sum(a, keepdims=True) % 3, -x], a),
    lambda x, a, b: np.concatenate([x[along(a, x.shape[a] // 2, None)], x[along(a, x.shape[a] // 2)]], a),
    lambda x, a, b: x[(*along(a, None)[:a], np.arange(x.shape[a]) * 7 % max(x.shape[a], 1))],
    lambda x, a, b: x[..., :5, :] @ x.mT % 7 if x.ndim > 1 else x * (x @ x % 3),
    lambda x, a, b: np.sort(x, a),
    lambda x, a, b: updated(x, a),
)


@pytest.mark.parametrize("seed", range(400 if IS_LONG else 8))
def test_random_programs(seed):
    draw = random.Random(seed)
    spec = random_spec(draw, random_shape(draw, draw.randint(1, 3)), True)
    steps = [(draw.choice(STEPS), draw.randrange(6), draw.randrange(6)) for _ in range(draw.randint(2, 5))]

    def function(x):
        for step, a, b in steps:
            x = step(x, a % x.ndim, b % x.ndim)
        return x

    program = sw.compile(function, spec, strict=True)
    for sizes in ((23, 16), (17, 31), (1, 2), (2, 1), (3, 3), (2, 2), (draw.choice([0, 700]), 4)):
        assert_runs_as(program, function, array_like(spec, *sizes), exact=True)
