"""Products on tensor cores, in the emulator. Whole-number data makes every order of summation exact."""

import itertools
import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same
from torch_harness import plans

import stridewise as sw
from stridewise.schedule.matmul import tilings

LONG = bool(os.environ.get("STRIDEWISE_LONG_TESTS"))
TARGETS = ["sm_80", "sm_90a"]
TILINGS = {"sm_80": tilings._FOR_WARPS, "sm_90a": tilings._FOR_WARPGROUPS}
MAJORS = list(itertools.product([False, True], repeat=2))
_seeds = itertools.count()


def data(*shape, dtype="float16", transposed=False):
    generator = np.random.default_rng([*shape, next(_seeds)])
    x = generator.integers(-2, 3, (*shape[:-2], *shape[-2:][:: -1 if transposed else 1])).astype(dtype)
    return x.mT if transposed else x


def shifted(x):
    """The same array, one element past an aligned address."""
    moved = np.empty(x.size + 1, x.dtype)[1:].reshape(x.shape)
    moved[:] = x
    return moved


def check(function, *args, target):
    """Returns the program, which must be one kernel."""
    program = sw.compile(function, *args, target=target)
    assert [kernel.template for kernel in program.kernels] == ["matmul"]
    assert_same(function, *args, target=target, exact=True)
    return program


def product(a, b):
    return a @ b


def layer(a, b, bias, residual):
    return np.maximum(a @ b + bias, 0) + residual


def gated(x, gate, up):
    return np.maximum(x @ gate, 0) * (x @ up)


@pytest.mark.parametrize(
    ("target", "tiling", "majors"),
    [
        pytest.param(target, tiling, majors, id=f"{target}-{tuple(tiling)}-{majors}")
        for target in TARGETS
        for k, tiling in enumerate(TILINGS[target])
        for majors in (MAJORS if LONG else [MAJORS[k % 4]])
    ],
)
def test_every_tiling_on_ragged_edges_without_bank_conflicts(target, tiling, majors, prefer, launches):
    prefer(tiling)
    rows, depth, columns = tiling.rows + 8, 2 * tiling.depth + 8, tiling.columns + 24
    a, b = data(rows, depth, transposed=majors[0]), data(depth, columns, transposed=majors[1])
    program = check(layer, a, b, data(columns), data(rows, columns), target=target)
    assert program._explanation.compilation.steps[0].schedule.matmul.tiling[:5] == tiling[:5]
    assert launches[0].conflicts_in("ldmatrix") and not launches[0].bank_conflicts


@pytest.mark.parametrize("teams", [1, 2])
def test_a_block_takes_many_tasks_around_its_ring(teams, prefer):
    prefer(next(t for t in TILINGS["sm_90a"][::-1] if t.teams == teams))
    a, b = data(13, 24, 320), data(13, 320, 16)
    check(lambda a, b, c: a @ b - c, a, b, data(13, 24, 16), target="sm_90a")
    check(product, a, np.broadcast_to(b[0], b.shape)[:, :, ::-1], target="sm_90a")


def test_tasks_cover_several_bands_of_tiles(prefer):
    prefer(TILINGS["sm_80"][-1])
    check(product, data(2, 32 * 18 + 1, 8), data(2, 8, 72), target="sm_80")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        pytest.param(data(37, 67), data(67, 45), id="odd"),
        pytest.param(data(40, 72)[:37, :67], data(72, 48)[:67, :45], id="rows end inside a piece"),
        pytest.param(data(40, 144)[::-1, ::2], data(72, 96)[::-1, ::-3], id="strided"),
        pytest.param(data(1, 72), data(72, 40), id="a lone row"),
        pytest.param(data(40, 72), data(72), id="a lone column"),
        pytest.param(data(2, 3, 20, 32), data(2, 1, 32, 24, transposed=True), id="grouped heads"),
        pytest.param(data(3, 1, 20, 32), data(2, 32, 24), id="both broadcast"),
    ],
)
def test_factors_are_read_as_they_lie(a, b, target):
    check(product, a, b, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_gating_shares_one_sweep(target):
    args = data(40, 72), data(72, 56), data(72, 56, transposed=True)
    (swept,) = check(gated, *args, target=target)._explanation.compilation.steps[0].schedule.matmul.passes
    assert len(swept.rights) == 2


EPILOGUES = {
    "two depths": lambda a, b, c: a @ b + a[:, :16] @ c[:16],
    "four products": lambda a, b, c: a @ b * 2 + a @ b[::-1] - a @ c[:, ::-1] + a[::-1] @ c,
    "transposed": lambda a, b, c: ((y := a @ b) + 1, (y.T + c[:56, :40]).copy()),
    "other types": lambda a, b, c: ((y := a @ b) > 0, y.astype("f8") * c[0].astype("i1")),
    "by row": lambda a, b, c: a @ b * a[:, :1] + c[:40, ::-1] + c[3, 5],
    "masked": lambda a, b, c: np.tril(a @ b) + np.pad(c[:38, :50], ((1, 1), (5, 1))),
    "split into heads": lambda a, b, c: (a @ b).reshape(40, 2, 28).transpose(1, 0, 2).copy(),
    "interleaved": lambda a, b, c: np.add(c[:40, ::2], a @ b[:, :28], out=c[:40, ::2]),
    "in place, misaligned": lambda a, b, c: np.add(c[:40, 1:], a @ b[:, 1:], out=c[:40, 1:]),
    "in place": lambda a, b, c: np.add(c[:40], a @ b, out=c[:40]),
}


@pytest.mark.parametrize(
    ("name", "target"),
    [*(itertools.product(EPILOGUES, TARGETS) if LONG else zip(EPILOGUES, itertools.cycle(TARGETS[::-1])))],
)
def test_epilogues(name, target):
    check(EPILOGUES[name], data(40, 72), data(72, 56), data(72, 56), target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_factor_is_read_before_it_is_overwritten(target):
    def update(x, w):
        x += x @ w

    assert_same(update, data(70, 72), data(72, 72), exact=True, target=target)


def test_the_rows_below_a_lone_one_do_not_read_what_it_overwrites():
    check(lambda x, w, out: np.add(out, x @ w, out=out), data(1, 72), data(72, 6), data(1, 6), target="sm_80")


def test_tma_is_chosen_for_each_operand():
    a, b, bias, residual = data(2, 40, 72), data(2, 72, 56), data(56), data(2, 40, 56)
    assert check(layer, a, b, bias, residual, target="sm_90a").kernels[0].loads == {
        "a": "tma",
        "b": "tma",
        "bias": "vector",
        "residual": "tma",
    }
    program = check(layer, data(2, 40, 73)[..., :72], b, bias, residual[0], target="sm_90a")
    assert program.kernels[0].loads == {"a": "scalar", "b": "tma", "bias": "vector", "residual": "vector"}
    assert "multiple of 16 bytes, but is 146" in program.explain()
    assert "no TMA, as it is broadcast" in program.explain()
    never = sw.compile(product, a, b, target="sm_90a", tma="never", emulate=True)
    assert "wgmma" in never.source("asm") and "cp.async.bulk" not in never.source("asm")
    np.testing.assert_array_equal(never(a, b), a @ b)


@pytest.mark.parametrize("target", TARGETS)
def test_a_misaligned_address_runs_the_fallback(target, launches):
    args = [data(40, 72), data(72, 56), data(56), data(40, 56)]
    program = sw.compile(layer, *args, target=target, emulate=True)
    for moved in range(len(args) + 1):
        given = [shifted(x) if k == moved else x for k, x in enumerate(args)]
        np.testing.assert_array_equal(program(*given), layer(*args))
    copies = [launch.tensor_loads + len(launch.conflicts_in("cp.async")) for launch in launches]
    assert [count > 0 for count in copies] == [False] * len(args) + [True]


@pytest.mark.parametrize("target", ["sm_90a", "sm_120"])
def test_bfloat16_modules_at_symbolic_sizes(target):
    def block(x, w, bias, residual):
        return F.gelu(F.linear(x, w, bias)) + residual

    torch.compiler.reset()
    options = {"target": target, "emulate": True, "strict": True}
    fast = torch.compile(block, backend="stridewise", options=options, fullgraph=True)
    w, bias = torch.randn(48, 72).bfloat16(), torch.randn(48).bfloat16()
    with plans() as made:
        for rows in (20, 131, 7):
            x, residual = torch.randn(rows, 72).bfloat16(), torch.randn(rows, 48).bfloat16()
            for tensor in (x, residual):
                torch._dynamo.mark_dynamic(tensor, 0)
            expected = block(*(tensor.double() for tensor in (x, w, bias, residual)))
            found = fast(x, w, bias, residual)
            torch.testing.assert_close(found.double(), expected, rtol=2**-8, atol=1e-4)
    assert [[step.template for step in plan.steps] for plan in made] == [["matmul"]]


@pytest.mark.parametrize("target", TARGETS)
def test_attention_and_einsum_reach_the_tensor_cores(target):
    def attend(query, key, value):
        return np.einsum("hqd,hdn->qhn", sw.nn.attention(query, key, value, causal=True), query.mT)

    args = data(4, 24, 16) / 2, data(2, 24, 16) / 2, data(2, 24, 16) / 2
    assert [kernel.template for kernel in sw.compile(attend, *args, target=target).kernels].count(
        "matmul"
    ) == 3
    assert_same(attend, *args, target=target, scale=4)


@pytest.mark.parametrize("target", TARGETS)
def test_dynamic_axes(target):
    spec = sw.TensorSpec((None, None), "float16")
    program = sw.compile(product, spec, spec, target=target, emulate=True)
    for rows, depth, columns in [(40, 72, 56), (130, 200, 8), (37, 67, 45)]:
        a, b = data(rows, depth), data(depth, columns)
        np.testing.assert_array_equal(program(a, b), a @ b)


@pytest.mark.parametrize("target", TARGETS)
def test_sums_are_float32_and_float32_stays_off_the_tensor_cores(target):
    a = np.tile(np.array([60_000] * 16 + [1] * 16 + [-60_000] * 16, "float16"), (8, 1))
    check(product, a, np.ones((48, 8), "float16"), target=target)  # On the way to 16, float16 would overflow.
    a = np.full((40, 64), 1 + 2.0**-15, "float32")
    assert "mma" not in sw.compile(lambda a, b: a @ b + 1, a, a.T, target=target).source("asm")
    assert_same(product, a, np.eye(64, dtype="float32"), exact=True, target=target)


def random_matrix(rng, batch, rows, columns, broadcasts=True):
    """In any of the layouts that take another path."""
    batch = [rng.choice([n, n, 1]) if broadcasts else n for n in batch]
    transposed, step = rng.random() < 0.5, rng.choice([1, 1, 1, 1, 1, -1, 2])
    slow, fast = (columns, rows) if transposed else (rows, columns)
    start, pitch = rng.choice([0, 0, 0, 0, 8, 1]), rng.choice([-(-fast // 8) * 8] * 3 + [fast, fast + 3])
    x = data(*batch, slow, 2 * pitch + 8)[..., start:][..., : fast * abs(step)][..., ::step]
    return x.mT if transposed else x


@pytest.mark.parametrize("seed", range(600 if LONG else 2))
def test_random_products(seed, prefer):
    rng = random.Random(seed)
    target = TARGETS[seed % 2]
    prefer(rng.choice(TILINGS[target]))
    rows, depth, columns = (
        rng.choice([rng.randint(2, 300), 8 * rng.randint(1, 36), 1, 64]) for _ in range(3)
    )
    batch = rng.choice([(), (), (3,), (2, 2)])

    def update(a, b, c, d, out):
        out[...] += a @ b * d

    function = rng.choice(
        [
            lambda a, b, c, d, out: a @ b,
            lambda a, b, c, d, out: layer(a, b, c[..., :1, :], d),
            lambda a, b, c, d, out: gated(a, b, c) - d,
            lambda a, b, c, d, out: ((y := a @ b) + d, y * 2, y.astype("f4") + out),
            lambda a, b, c, d, out: np.triu(a @ b, 3) + np.roll(d, 5, -1) * a[..., :1],
            lambda a, b, c, d, out: np.stack([a @ b, a @ b[..., ::-1]], -1),
            lambda a, b, c, d, out: np.concatenate([a @ b, a[..., :9, :] @ b], -2).mT + 1,
            update,
        ]
    )
    shapes = (rows, depth), (depth, columns), (depth, columns), (rows, columns)
    args = [random_matrix(rng, batch, *shape) for shape in shapes]
    out = random_matrix(rng, batch, rows, columns, broadcasts=False)
    assert_same(function, *args, out, exact=True, target=target)
