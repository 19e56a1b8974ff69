"""Products that share a kernel with work along their rows: attention, and its relatives."""

import os
import random

import numpy as np
import pytest
import torch
from backend.test_bounds import TARGETS, fenced
from backend.test_products import data, templates
from growth import random_array
from harness import assert_same

import stridewise as sw

SIZES = [1, 2, 7, 13, 16, 33, 40, 100]


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


CHAINS = {
    "two layers": (lambda x, a, b: np.maximum(x @ a, 0) @ b + x, [(500, 20), (20, 70), (70, 20)]),
    "one row": (lambda x, a, b: np.maximum(x @ a, 0) @ b.T, [(20,), (20, 70), (30, 70)]),
    "no work between": (lambda x, a, b: x @ a @ b, [(3, 50, 20), (20, 70), (70, 17)]),
    "a result on the way": (
        lambda x, a, b: ((y := x @ a), y.max(1), abs(y) @ b),
        [(401, 20), (20, 70), (70, 20)],
    ),
    "nearest": (lambda x, c: (x @ c.T - (c * c).sum(1)).argmax(1), [(1000, 16), (50, 16)]),
    "gated": (lambda x, a, b, c: ((x @ a) * (x @ b)) @ c, [(400, 14), (14, 33), (14, 33), (33, 14)]),
    "a row's value, later": (
        lambda x, a, b: (y := x @ a) @ b - y.min(1)[:, None],
        [(99, 14), (14, 33), (33, 14)],
    ),
    "stored across": (lambda x, a, b: ((x @ a + 1) @ b).T.copy(), [(400, 20), (20, 70), (70, 20)]),
    "square": (lambda x, a: (y := x @ a) @ a + y, [(40, 40), (40, 40)]),
    "a fold after each lone row's product": (
        lambda x, a, b: (y := ((h := x @ a) - 3 * h.max(-1)[..., None]) @ b) - 3 * y.max(-1)[..., None],
        [(9, 1, 20), (9, 20, 70), (9, 70, 30)],
    ),
    "a lone row's value as a factor": (
        lambda x, a: np.broadcast_to((x @ a).max(-1, keepdims=True), x.shape) @ a,
        [(40, 1, 20), (40, 20, 30)],
    ),
    "its own transpose": (lambda x, a: (y := x @ a) @ y.T, [(40, 40), (40, 40)]),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("function", "shapes"), CHAINS.values(), ids=CHAINS)
def test_chains(function, shapes, target):
    assert_same(function, *(fenced(data(*shape), True) for shape in shapes), exact=True, target=target)


def test_attention_written_by_hand_is_one_kernel():
    def attend(q, k, v):
        return softmax(q @ k.mT / 8) @ v

    args = data(2, 5, 100, 32), data(2, 5, 70, 32), data(2, 5, 70, 24)
    assert templates(attend, *args) == ["matmul"]
    np.testing.assert_allclose(sw.jit(attend)(*args), attend(*args), atol=1e-5)


def test_a_wide_layer_is_not_chained():
    args = data(200, 300), data(300, 300), data(300, 300)
    assert templates(lambda x, a, b: abs(x @ a) @ b, *args) == ["matmul", "matmul"]


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "options"),
    [
        ((8, 8), 50, 70, {}),
        ((9, 3), 1, 300, {"scale": 0.3}),
        ((20, 20), 1, 40, {}),
        ((9, 3), 17, 17, {"causal": True}),
        ((2, 1), 700, 600, {"causal": True, "mask": "f"}),
        ((4, 2), 60, 1, {"mask": "?"}),
        ((4, 2), 60, 40, {"mask": "?"}),
    ],
)
def test_attention_on_arrays_and_tensors(heads, queries, keys, options):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((2, queries, heads[0], 32), "f").swapaxes(1, 2)
    k, v = rng.standard_normal((2, 2, heads[1], keys, 32), "f")
    mask = None
    if kind := options.get("mask"):
        mask = (rng.random((2, 1, queries, keys)) * 2 // 1).astype(kind)
        mask[0, 0, 3] = 0  # As booleans, this query sees nothing.

    def attend(q, k, v, mask):
        return sw.nn.attention(q, k, v, **options | {"mask": mask})

    tensors = [x if x is None else torch.from_numpy(x) for x in (q, k, v, mask)]
    expected = attend(*(x.double() if x is not None and x.is_floating_point() else x for x in tensors))
    for args in ((q, k, v, mask), tensors):
        assert keys == 1 or "matmul" in templates(attend, *args)
        np.testing.assert_allclose(sw.jit(attend, strict=True)(*args), expected, atol=5e-6)


def test_grouped_heads_are_not_copied():
    def attend(q, k, v):
        k, v = (x[:, :, None].expand(2, 3, 4, 50, 32).reshape(2, 12, 50, 32) for x in (k, v))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    args = torch.randn(2, 12, 40, 32), *torch.randn(2, 2, 3, 50, 32)
    assert templates(attend, *args) == ["matmul"]
    torch.testing.assert_close(sw.jit(attend)(*args), attend(*args))


def test_attention_feeds_the_librarys_backward_pass():
    q, k, v = (torch.randn(2, 4, 30, 16, requires_grad=True) for _ in range(3))

    def attend(q, k, v):
        return sw.nn.attention(q, k, v, causal=True).square().sum()

    found, expected = (torch.autograd.grad(f(q, k, v), (q, k, v)) for f in (sw.jit(attend), attend))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(1500 if os.environ.get("STRIDEWISE_LONG_TESTS") else 25))
def test_random_chains(seed):
    rng, batch = random.Random(seed), [(), (), (9,), (2, 3)][seed % 4]
    rows, width = (rng.choice(SIZES) for _ in range(2))

    def operand(*matrix):
        shape = (*(rng.choice([n, n, 1]) for n in batch), *matrix)
        args.append(random_array(rng, shape, "i8"))
        return f"args[{len(args) - 1}]"

    args = []
    lines, widths = [f"v0 = {operand(rows, width)}"], [width]
    for number in range(1, rng.randint(3, 8)):
        source = rng.choice([number - 1] * 3 + [rng.randrange(number)])
        x, width, columns = f"v{source}", widths[source], rng.choice([*SIZES, widths[source]])
        other = rng.choice([k for k, n in enumerate(widths) if n in (1, width)])
        steps = [
            *[(f"{x} @ {operand(width, columns)}", columns)] * 4,
            (f"{x}.{rng.choice(['max', 'sum', 'argmin'])}(-1, keepdims=True)", 1),
            (f"{x} - v{other}", width),
            (f"np.maximum({x}[..., ::-1], {x}.min(-2, keepdims=True)) // 3", width),
        ]
        expression, width = rng.choice(steps)
        lines, widths = [*lines, f"v{number} = {expression}"], [*widths, width]
    namespace = {"np": np}
    exec("\n ".join(["def f(*args):", *lines, f"return v{number}, v{rng.choice([number, 1])}"]), namespace)
    assert_same(namespace["f"], *args, exact=True)
