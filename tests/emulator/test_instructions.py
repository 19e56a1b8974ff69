"""Single instructions against the manual's definitions, written out on Python numbers."""

from __future__ import annotations

import math
from fractions import Fraction

import ml_dtypes
import mpmath
import numpy as np
import pytest

from stridewise.emulator import Module

from .kernels import aligned, region

COUNT = 512
PRECISION = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def execute(instruction, result, *operands):
    """Run an instruction whose result is %d and whose sources are %a, %b, %c and %e, on each element."""
    arrays = [aligned(x) for x in (np.zeros(len(operands[0]), result), *operands)]
    lines = []
    for number, (name, array) in enumerate(zip("dabce", arrays, strict=False)):
        bits = 8 * array.itemsize
        lines += [f".reg .b{max(bits, 16)} %{name}; .reg .b64 %at{name};"]
        lines += [f"ld.param.b64 %at{name}, [words+{8 * number}];"]
        lines += [f"mad.wide.u32 %at{name}, %ctaid.x, {array.itemsize}, %at{name};"]
        lines += [f"ld.global.b{bits} %{name}, [%at{name}];"]
    lines += [instruction, f"st.global.b{8 * arrays[0].itemsize} [%atd], %d;"]
    module = Module(f".entry k(.param .align 8 .b8 words[{8 * len(arrays)}]) {{ {' '.join(lines)} }}")
    words = np.array([array.ctypes.data for array in arrays], np.uint64).tobytes()
    module.launch("k", len(arrays[0]), 1, 0, 1, [words], [region(array, "an array") for array in arrays])
    return arrays[0]


def bit_field(x, start, length, bits, signed):
    start, length, top = start & 255, length & 255, bits - 1
    fill = x >> min(start + length - 1, top) & 1 if signed and length else 0
    return sum((x >> start + k & 1 if k < length and start + k <= top else fill) << k for k in range(bits))


def inserted(field, x, start, length):
    mask = (1 << (length & 255)) - 1 << (start & 255)
    return x & ~mask | field << (start & 255) & mask


def permuted(a, b, selector):
    pool, picks = (b << 32 | a).to_bytes(8, "little"), [selector >> 4 * k & 15 for k in range(4)]
    return int.from_bytes(bytes(pool[p] if p < 8 else 255 * (pool[p - 8] >> 7) for p in picks), "little")


def halves(x):
    return [(x >> shift & 0xFFFF ^ 0x8000) - 0x8000 for shift in (0, 16)]


def quotient(a, b):
    return math.trunc(Fraction(a, b)) if b else -1


INTEGER_CASES = [  # The result's dtype and the operands'; "n" is a small count.
    ("mul.hi.s64", "i8 i8 i8", lambda a, b: a * b >> 64),
    ("mul.hi.u64", "u8 u8 u8", lambda a, b: a * b >> 64),
    ("mul.hi.s16", "i2 i2 i2", lambda a, b: a * b >> 16),
    ("mad.hi.u32", "u4 u4 u4 u4", lambda a, b, c: (a * b >> 32) + c),
    ("mad.wide.s32", "i8 i4 i4 i8", lambda a, b, c: a * b + c),
    ("div.s64", "i8 i8 i8", quotient),
    ("rem.s32", "i4 i4 i4", lambda a, b: a - b * quotient(a, b) if b else -1),
    ("shl.b16", "u2 u2 n", lambda a, n: a << n),
    ("shr.s32", "i4 i4 n", lambda a, n: a >> n),
    ("shr.u64", "u8 u8 n", lambda a, n: a >> n),
    ("shf.l.wrap.b32", "u4 u4 u4 n", lambda a, b, n: (b << 32 | a) << n % 32 >> 32),
    ("shf.r.clamp.b32", "u4 u4 u4 n", lambda a, b, n: (b << 32 | a) >> min(n, 32)),
    ("clz.b32", "u4 u4", lambda a: 32 - a.bit_length()),
    ("clz.b64", "u4 u8", lambda a: 64 - a.bit_length()),
    ("brev.b32", "u4 u4", lambda a: int(f"{a:032b}"[::-1], 2)),
    ("brev.b64", "u8 u8", lambda a: int(f"{a:064b}"[::-1], 2)),
    ("bfe.u32", "u4 u4 n n", lambda *field: bit_field(*field, 32, False)),
    ("bfe.s32", "i4 i4 n n", lambda *field: bit_field(*field, 32, True)),
    ("bfe.s64", "i8 i8 n n", lambda *field: bit_field(*field, 64, True)),
    ("bfi.b32", "u4 u4 u4 n n", inserted),
    ("bfi.b64", "u8 u8 u8 n n", inserted),
    ("prmt.b32", "u4 u4 u4 u4", permuted),
    ("min.relu.s32", "i4 i4 i4", lambda a, b: max(min(a, b), 0)),
    ("lop3.b32 %d, %a, %b, %c, 0xCA;", "u4 u4 u4 u4", lambda a, b, c: a & b | ~a & c),
    (
        "max.s16x2",
        "u4 u4 u4",
        lambda a, b: sum(
            max(p) % 2**16 << 16 * k for k, p in enumerate(zip(halves(a), halves(b), strict=True))
        ),
    ),
    ("cvt.sat.u8.s32", "u1 i4", lambda a: min(max(a, 0), 255)),
    ("cvt.s32.s8", "i4 u4", lambda a: (a % 256 ^ 128) - 128),
    ("mov.b64 %d, {%a, %b};", "u8 u4 u4", lambda a, b: b << 32 | a),
    ("{ .reg .b16 low; mov.b32 {low, %d}, %a; }", "u2 u4", lambda a: a >> 16),
    (
        "{ .reg .pred p; setp.lo.u32 p, %a, %b; setp.gt.xor.u32 p, %a, 9, !p; selp.b32 %d, 7, -1, p; }",
        "u4 u4 u4",
        lambda a, b: 7 if (a > 9) != (a >= b) else -1,
    ),
]


@pytest.mark.parametrize(("text", "types", "meaning"), INTEGER_CASES, ids=[case[0] for case in INTEGER_CASES])
def test_integer_instruction(text, types, meaning):
    rng, (result, *sources) = np.random.default_rng(0), types.split()

    def sample(dtype):
        if dtype == "n":
            return (rng.integers(0, 70, COUNT) + 256 * (rng.random(COUNT) < 0.1)).astype("u4")
        x = np.frombuffer(rng.bytes(COUNT * int(dtype[1])), dtype)
        return x >> (rng.integers(0, 8 * x.itemsize, COUNT) * rng.integers(0, 2, COUNT)).astype(dtype)

    operands = list(map(sample, sources))
    text = text if ";" in text else f"{text} {', '.join('%' + name for name in 'dabce'[: 1 + len(sources)])};"
    expected = [
        meaning(*row) % 256 ** int(result[1]) for row in zip(*(x.tolist() for x in operands), strict=True)
    ]
    assert execute(text, "u" + result[1], *operands).tolist() == expected


def rounded(exact, dtype, mode="n"):
    """A rational number in a float format, by the definition of rounding."""
    info, exact = ml_dtypes.finfo(dtype), Fraction(exact)
    if not exact:
        return 0.0
    with mpmath.workprec(5000):
        exponent = mpmath.frexp(mpmath.mpf(exact.numerator) / exact.denominator)[1] - 1
    ulp = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = abs({"n": round, "z": math.trunc, "m": math.floor, "p": math.ceil}[mode](exact / ulp)) * ulp
    if size > float(info.max):
        size = math.inf if mode in ("n", "p" if exact > 0 else "m") else float(info.max)
    return float(size) if exact > 0 else -float(size)


def assert_same_floats(actual, expected):
    assert list(map(repr, actual.astype(np.float64).tolist())) == list(map(repr, expected))


@pytest.mark.parametrize("type_", PRECISION)
def test_fma_rounds_once(type_):
    rng, dtype = np.random.default_rng(0), np.dtype(PRECISION[type_])
    info = ml_dtypes.finfo(dtype)
    a, b, c = np.frombuffer(rng.bytes(3 * COUNT * dtype.itemsize), dtype).reshape(3, -1)
    near = (1 + rng.integers(0, 9, (2, COUNT)) * float(info.eps)) * rng.choice([1, 1.5, -1.25], (2, COUNT))
    dust = rng.choice([-1, 1], COUNT) * 2.0 ** rng.integers(info.minexp, -info.nmant, COUNT)
    small = 2.0 ** (info.minexp // 2 - rng.integers(0, info.nmant // 2, COUNT))
    cases = [(a, b, c), (a, b, -(a * b)), (*near, dust), (*(near * small), small * small), (*near, -near[0])]
    operands = np.concatenate([np.array(case).astype(dtype) for case in cases], axis=1)
    operands = operands[:, (np.isfinite(operands) & (operands != 0)).all(axis=0)]
    exact = [Fraction(x) * Fraction(y) + Fraction(z) for x, y, z in operands.astype(float).T.tolist()]
    actual = execute(f"fma.rn.{type_} %d, %a, %b, %c;", dtype, *operands)
    assert_same_floats(actual, [rounded(value, dtype) for value in exact])


def test_fma_of_special_doubles():
    inf, nan = math.inf, math.nan
    rows = [
        (1e308, 10, -inf, -inf),
        (inf, 0, 1, nan),
        (inf, 1, -inf, nan),
        (-0.0, 1, -0.0, -0.0),
        (1e308, 2, -1e308, 1e308),
    ]
    *operands, expected = np.array(rows).T
    assert_same_floats(execute("fma.rn.f64 %d, %a, %b, %c;", "f8", *operands), expected.tolist())


@pytest.mark.parametrize("mode", "nzmp")
@pytest.mark.parametrize(
    ("new", "old"),
    [
        ("f32", "s64"),
        ("f64", "u64"),
        ("bf16", "s64"),
        ("f16", "u32"),
        ("f32", "f64"),
        ("bf16", "f64"),
        ("f16", "f32"),
    ],
)
def test_conversions_round_once(new, old, mode):
    rng, dtype = np.random.default_rng(0), np.dtype(PRECISION[new])
    source = np.dtype(PRECISION.get(old) or f"{old[0].replace('s', 'i')}{int(old[1:]) // 8}")
    x = np.frombuffer(rng.bytes(100 * source.itemsize), source)
    precision = ml_dtypes.finfo(dtype).nmant + 1
    ties = np.array([(2**precision + odd << 6) + nudge for odd in (1, 3) for nudge in (-1, 0, 1)])
    far_ties = [(2**precision + 1 << 61 - precision) + 1, 1 + 2.0**-precision + 2.0**-50]
    x = np.concatenate(
        [x[np.isfinite(x)], *(np.array(v, ndmin=1).astype(source) for v in (ties, -ties, *far_ties))]
    )
    actual = execute(f"cvt.r{mode}.{new}.{old} %d, %a;", dtype, x)
    assert_same_floats(actual, [rounded(value, dtype, mode) for value in x.tolist()])


def test_floats_saturate_as_integers():
    x = np.array([np.nan, np.inf, -np.inf, 2.0**31, -2.5, 3.5], np.float32)
    assert execute("cvt.rni.s32.f32 %d, %a;", "i4", x).tolist() == [0, 2**31 - 1, -(2**31), 2**31 - 1, -2, 4]
    assert execute("cvt.rzi.u64.f32 %d, %a;", "u8", x).tolist() == [2**63, 2**64 - 1, 0, 2**31, 0, 3]


def test_nans_zeros_and_subnormals():
    a, b = np.array([[np.nan, 0.0, -0.0, 1e-40], [1, -0.0, 0.0, 1e-40]], np.float32)
    assert_same_floats(execute("min.f32 %d, %a, %b;", "f4", a, b)[:3], [1.0, -0.0, -0.0])
    assert_same_floats(execute("max.NaN.f32 %d, %a, %b;", "f4", a, b)[:3], [math.nan, 0.0, 0.0])
    assert execute("add.rn.ftz.f32 %d, %a, %b;", "u4", a, b).tolist() == [0x7FFFFFFF, 0, 0, 0]
    assert execute("ex2.approx.f32 %d, %b;", "f4", a, b).tolist() == [2, 1, 1, 1]


@pytest.mark.parametrize(("type_", "whole"), [("f16", "u4"), ("bf16", "u4"), ("f32", "u8")])
def test_packed_floats(type_, whole):
    a, b = np.random.default_rng(0).normal(size=(2, 64)).astype(PRECISION[type_])
    assert (
        execute(f"mul.rn.{type_}x2 %d, %a, %b;", whole, a.view(whole), b.view(whole)).view(a.dtype) == a * b
    ).all()
    if whole == "u4":
        text = f".reg .pred p, q; setp.lt.{type_}x2 p|q, %a, %b; selp.b32 %d, 1, 0, p; @q or.b32 %d, %d, 256;"
        assert (execute(text, "u4", a.view(whole), b.view(whole)).astype("u2").view(bool) == (a < b)).all()
