"""The exact ops that are an instruction or a few: signs, extrema, shifts and steps through the floats."""

from __future__ import annotations

import math

import numpy as np

from stridewise.ir.dtypes import BOOL, F16, F32, SIGNED
from stridewise.ir.kernel import Value
from stridewise.lower.math.casts import cast
from stridewise.lower.math.floats import FORMATS, at_most, clamp, from_exponent, sign_bit, unsigned, with_sign


def negate(x: Value) -> Value:
    return (unsigned(x) ^ sign_bit(x.dtype)).bitcast(x.dtype) if x.dtype.is_half else -x


def absolute(x: Value) -> Value:
    return (unsigned(x) & ~sign_bit(x.dtype)).bitcast(x.dtype) if x.dtype.is_half else abs(x)


def copysign(x: Value, sign: Value) -> Value:
    if not x.dtype.is_half:
        return with_sign(x, sign)
    return (unsigned(absolute(x)) | (unsigned(sign) & sign_bit(x.dtype))).bitcast(x.dtype)


def select(condition: Value, yes: Value, no: Value) -> Value:
    if not yes.dtype.is_half:
        return condition.select(yes, no)
    return condition.select(unsigned(yes), unsigned(no)).bitcast(yes.dtype)


def minimum(a: Value, b: Value) -> Value:
    return a & b if a.dtype is BOOL else _extremum("min", a, b)


def maximum(a: Value, b: Value) -> Value:
    return a | b if a.dtype is BOOL else _extremum("max", a, b)


def _extremum(op: str, a: Value, b: Value) -> Value:
    """The instruction passes on a NaN in its second operand, so only the first needs a test."""
    if _never_nan(b):
        a, b = b, a
    result = a.builder.op(op, a, b)
    return result if _never_nan(a) else a.eq(a).select(result, a)


def _never_nan(x: Value) -> bool:
    return not x.dtype.is_float or (isinstance(x.literal, float) and not math.isnan(x.literal))


def shift_left(x: Value, count: Value) -> Value:
    return _shift_out("shl", x, count)


def shift_right(x: Value, count: Value) -> Value:
    if x.dtype.kind == "u":
        return _shift_out("shr", x, count)
    return x >> at_most(unsigned(count), x.dtype.bits - 1).bitcast(x.dtype)


def _shift_out(op: str, x: Value, count: Value) -> Value:
    """A shift that leaves zero for a count that is too large or negative."""
    # Without the mask, LLVM folds the select into PTX's clamping shift, which sees only 32 bits of count.
    within = count & 63 if x.dtype.bits == 64 else count
    return (unsigned(count) < x.dtype.bits).select(x.builder.op(op, x, within), 0)


def ldexp(x: Value, exponent: Value) -> Value:
    if x.builder.target.has_scalb:
        return x.builder.op("scalb", x, exponent.cast(x.dtype))
    bias = FORMATS[x.dtype].bias
    steps = []
    for _ in range(3):  # Three normal factors span the whole range.
        steps.append(clamp(exponent, 1 - bias, bias))
        exponent -= steps[-1]
    # The largest step comes last: if an earlier one rounds, the result is zero, so nothing rounds twice.
    for step in reversed(steps):
        x *= from_exponent((step + bias).cast(SIGNED[x.dtype.size]), x.dtype)
    return x


def nextafter(x: Value, toward: Value) -> Value:
    a, b = (cast(value, F32) if value.dtype.is_half else value for value in (x, toward))
    bits, goal = unsigned(x), unsigned(toward)
    moved = ((a < b) ^ (a < 0)).select(bits + 1, bits - 1)
    moved = a.eq(0).select((goal & sign_bit(x.dtype)) | 1, moved)
    # Between two zeros C answers with the second, and an older NumPy's float16 with the first.
    keeps_first = x.dtype is F16 and np.signbit(np.nextafter(np.float16(-0.0), np.float16(0)))
    stays = a.ne(a) | a.eq(b) if keeps_first else a.ne(a)
    return ((a < b) | (a > b)).select(moved, stays.select(bits, goal)).bitcast(x.dtype)
