"""The math library and the casts, in the emulator: as the PTX that LLVM makes, and as AMD's LLVM IR."""

from __future__ import annotations

import functools
import itertools

import numpy as np
import pytest

from stridewise import targets
from stridewise.codegen.emitter import emit
from stridewise.ir.dtypes import ALL, BOOL, I32, I64, U8, from_numpy
from stridewise.ir.graph import evaluate_pointwise
from stridewise.ir.kernel import Builder, Memory, Space
from stridewise.ir.ops import OPS
from stridewise.lower.math import apply, cast
from stridewise.runtime.gpu.emulated import driver

from .kernels import aligned, region

THREADS = 128
APPROXIMATE = {
    *("exp", "exp2", "expm1", "sinh", "cosh", "tanh", "log", "log2", "log10", "log1p", "asinh", "acosh"),
    *("atanh", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "erf", "erfc", "cbrt", "pow", "hypot"),
}
VARIANTS = [("sm_80", 1), ("sm_90a", 4), ("gfx942", 1), ("gfx1100", 4)]  # Targets and lanes.

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def emulate(routine, operands, name, lanes):
    target = targets.lookup(name)
    builder = Builder("kernel", [], target)
    builder.function.words = 1 + len(operands)
    output, *inputs = (builder.emit("parameter", (), I64, 1, k) for k in range(1 + len(operands)))
    first = (
        builder.emit("special", (), I64, 1, "block") * THREADS + builder.emit("special", (), I64, 1, "thread")
    ) * lanes

    def place(dtype):
        return {"offset": first * dtype.size, "memory": Memory(Space.GLOBAL, min(lanes * dtype.size, 16))}

    dtypes = [from_numpy(x.dtype) for x in operands]
    result = routine(
        *(
            builder.load(U8 if dtype is BOOL else dtype, address, lanes=lanes, **place(dtype)).cast(dtype)
            for dtype, address in zip(dtypes, inputs, strict=True)
        )
    )
    builder.store(result.cast(U8) if result.dtype is BOOL else result, output, **place(result.dtype))
    count = len(operands[0])
    grid = -(-count // (THREADS * lanes))
    arrays = [
        aligned(np.resize(x, grid * THREADS * lanes)) for x in (np.zeros(1, result.dtype.numpy), *operands)
    ]
    words = np.array([array.ctypes.data for array in arrays], np.uint64).tobytes()
    _, module = driver().load(driver().compile(emit([builder.function], target), target), target)
    module.launch("kernel", grid, THREADS, 0, 1, [words], [region(array, "an array") for array in arrays])
    return arrays[0][:count]


def samples(rng, dtype):
    """Every bit pattern is as likely as any other in the first part; then come small values."""
    if dtype is BOOL:
        return rng.random(600) < 0.5
    anything = np.frombuffer(rng.bytes(300 * dtype.size), dtype.numpy)
    if dtype.is_float:
        anything = np.where(anything == anything, anything, dtype.numpy.type(np.nan))  # All quiet.
    small = rng.normal(size=300) * 10 ** rng.uniform(-1, 2, 300)
    return np.concatenate([anything, (small if dtype.is_float else small.astype(int)).astype(dtype.numpy)])


def operands_of(*dtypes):
    rng = np.random.default_rng(0)
    edges = [
        np.array(
            [d.represent(n) for n in (0, 1, -1, 2, 2**32, d.lowest, d.highest, *(-0.0, np.nan) * d.is_float)],
            d.numpy,
        )
        for d in dtypes
    ]
    return [
        np.concatenate([e.ravel(), samples(rng, d)]) for e, d in zip(np.meshgrid(*edges), dtypes, strict=True)
    ]


def assert_close(actual, expected, operands, ulps=0, signed_zeros=True):
    assert actual.dtype == expected.dtype
    ours, theirs = (x.view(f"i{x.itemsize}").astype(np.int64) for x in (actual, expected))
    close = (ours >= theirs) & (ours - theirs <= ulps) | (theirs > ours) & (theirs - ours <= ulps)
    close &= (ours < 0) == (theirs < 0)
    close |= (actual != actual) & (expected != expected) | (actual == expected) & (not signed_zeros)
    wrong = [([x[k] for x in operands], actual[k], expected[k]) for k in np.flatnonzero(~close)[:5]]
    assert not wrong


@pytest.mark.parametrize("op", OPS.values(), ids=lambda op: op.name)
def test_op_matches_its_reference(op):
    for dtype in (dtype for dtype in ALL if dtype.kind in op.kinds):
        ulps = 5 if dtype.is_float and op.name in APPROXIMATE else 0
        if ulps and dtype.is_half:  # These are the float32 routine between two casts.
            continue
        dtypes = {"select": (BOOL, dtype, dtype), "ldexp": (dtype, I32)}.get(op.name, (dtype,) * op.arity)
        operands = operands_of(*dtypes)
        wide = [x.astype(np.float64) for x in operands] if ulps else operands
        expected = evaluate_pointwise(op.name, BOOL if op.compares else dtype, wide)
        for target, lanes in VARIANTS:
            actual = emulate(functools.partial(apply, op.name), operands, target, lanes)
            assert_close(actual, expected, operands, ulps, signed_zeros=op.name not in ("min", "max"))


@pytest.mark.parametrize("old", ALL, ids=repr)
def test_casts_match_astype(old):
    for new, (target, lanes) in itertools.product(ALL, VARIANTS):
        (x,) = operands_of(old)
        if old.is_float and new.kind in "iu":
            x = x[(x.astype(float) >= new.lowest) & (x.astype(float) < new.highest)]
        actual = emulate(functools.partial(cast, dtype=new), [x], target, lanes)
        assert_close(actual, evaluate_pointwise("cast", new, [x]), [x])
