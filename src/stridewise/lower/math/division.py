"""Quotients and remainders, exact for integers and floats.

No target divides vectors of integers, so they are divided as floats: while both operands fit the
significand, a rounded quotient never crosses an integer.
"""

from __future__ import annotations

import math

from stridewise.ir.dtypes import F32, F64, I64, U64
from stridewise.ir.kernel import Value, Variable
from stridewise.lower.math.floats import FORMATS, flip_sign, fma, unsigned, with_sign


def floordiv(a: Value, b: Value) -> Value:
    if not a.dtype.is_float:
        return b.eq(0).select(0, _quotient(a, b, floor=True))
    # Step for step NumPy's algorithm, whose roundings show in large quotients.
    remainder = fmod(a, b)
    quotient = (a - remainder) / b
    quotient = _opposed(remainder, b).select(quotient - 1, quotient)
    whole = a.builder.op("floor", quotient)
    whole = (quotient - whole > 0.5).select(whole + 1, whole)
    magnitude = b.eq(0).select(a * math.inf, whole)
    return flip_sign(with_sign(magnitude, a), unsigned(b))


def mod(a: Value, b: Value) -> Value:
    """The remainder with the sign of the divisor."""
    if not a.dtype.is_float:
        return a & (b - 1) if _is_power_of_two(b) else _integer_remainder(a, b, floor=True)
    remainder = fmod(a, b)
    return with_sign(_opposed(remainder, b).select(remainder + b, remainder), b)


def fmod(a: Value, b: Value) -> Value:
    """The remainder with the sign of the dividend."""
    if not a.dtype.is_float:
        return _integer_remainder(a, b, floor=False)
    x, y = abs(a), abs(b)
    quotient = x / y
    long = (quotient >= 2.0 ** FORMATS[a.dtype].precision) & (y > 0) & (x < math.inf)
    remainder = (x < y).select(x, _short_remainder(x, y, quotient))
    return with_sign(a.builder.rarely(long, remainder, _long_remainder, x, y), a)


def gcd(a: Value, b: Value) -> Value:
    """Euclid's algorithm, until the slowest lane is done."""
    builder = a.builder
    larger, smaller = (Variable(unsigned(abs(x)) if x.dtype.kind == "i" else x) for x in builder.unify(a, b))
    with builder.loop():
        x, y = larger.get(), smaller.get()
        builder.stay(y.ne(0).any())
        larger.set(y.ne(0).select(y, x))
        smaller.set(fmod(x, y))
    return larger.get().bitcast(a.dtype)


def _opposed(remainder: Value, divisor: Value) -> Value:
    """Whether the truncated quotient that left this remainder is one more than the floored quotient."""
    return remainder.ne(0) & ((remainder < 0) ^ (divisor < 0))


def _short_remainder(x: Value, y: Value, quotient: Value) -> Value:
    """`x mod y` for positive floats, if the integer part of the quotient fits the significand."""
    remainder = fma(-x.builder.op("trunc", quotient), y, x)
    return (remainder < 0).select(remainder + y, remainder)  # The quotient may have rounded up.


def _long_remainder(x: Value, y: Value) -> Value:
    """Long division, in digits as wide as the significand."""
    builder, radix = x.builder, 2.0 ** FORMATS[x.dtype].fraction_bits
    remainder, divisor = Variable(x), Variable(y)
    with builder.loop():
        larger = divisor.get() * radix
        builder.stay(larger <= x)
        divisor.set(larger)
    with builder.loop():
        left, place = remainder.get(), divisor.get()
        remainder.set(_short_remainder(left, place, left / place))
        builder.stay(place > y)
        divisor.set(place / radix)
    return remainder.get()


def _is_power_of_two(x: Value) -> bool:
    return isinstance(x.literal, int) and x.literal > 0 and x.literal.bit_count() == 1


def _integer_remainder(a: Value, b: Value, floor: bool) -> Value:
    return b.eq(0).select(0, a - _quotient(a, b, floor) * b)


def _quotient(a: Value, b: Value, floor: bool) -> Value:
    """The floored or truncated quotient of integers. It wraps on overflow, and is arbitrary if `b` is 0."""
    if floor and _is_power_of_two(b):
        return a >> int(b.literal).bit_length() - 1
    exact = _floored if floor and a.dtype.kind == "i" else _truncated
    if isinstance(b.literal, int) or a.lanes == b.lanes == 1:  # LLVM multiplies by a literal's reciprocal.
        return exact(a, b)
    real = F32 if a.dtype.size < 4 else F64
    shifter = a.builder.value(FORMATS[real].shifter, real)
    if a.dtype.size < 8:
        x, y = a.cast(real), b.cast(real)
    else:  # Through the shifter, since not every target converts 64-bit integers in vectors.
        x, y = ((value.bitcast(I64) + shifter.bits()).bitcast(F64) - shifter for value in (a, b))
    whole = a.builder.op("floor" if floor else "trunc", x / y)
    quotient = ((whole + shifter).bits() - shifter.bits()).cast(a.dtype)
    if a.dtype.size < 8:
        return quotient
    magnitudes = unsigned(abs(a) | abs(b)) if a.dtype.kind == "i" else a | b
    return a.builder.rarely(magnitudes >= 1 << 51, quotient, exact, a, b)


def _truncated(a: Value, b: Value) -> Value:
    """The machine's division, kept away from the divisors that can trap."""
    if isinstance(b.literal, int):
        return -a if b.literal in (0, -1) else _by_literal(a, b.literal)
    traps = b.eq(0) | b.eq(-1) if a.dtype.kind == "i" else b.eq(0)
    return traps.select(-a, a // traps.select(1, b))


def _by_literal(a: Value, divisor: int) -> Value:
    """Granlund and Montgomery's reciprocal, where LLVM has none for vectors."""
    if a.dtype is not U64 or a.lanes == 1 or divisor < 2:
        return a // divisor
    bits = (divisor - 1).bit_length()
    upper = a.builder.op("mulhi", a, ((1 << bits) - divisor << 64) // divisor + 1)
    return upper + (a - upper >> 1) >> bits - 1


def _floored(a: Value, b: Value) -> Value:
    if isinstance(b.literal, int) and b.literal > 0:
        sign = a >> a.dtype.bits - 1  # For a negative dividend, floor(a / b) is ~(~a / b).
        return _by_literal(unsigned(a ^ sign), b.literal).bitcast(a.dtype) ^ sign
    quotient = _truncated(a, b)
    return quotient - _opposed(a - quotient * b, b).cast(a.dtype)
