"""Floating-point arithmetic, and the comparisons and conversions of every type.

An approximate instruction gives the correctly rounded result, which is within its documented error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.emulator import floats
from stridewise.emulator.arithmetic import ARITHMETIC, COMPARISONS
from stridewise.emulator.faults import Array
from stridewise.emulator.floats import bits
from stridewise.emulator.ptx.decoder import Operation, computes
from stridewise.emulator.ptx.integers import packed
from stridewise.emulator.ptx.syntax import TYPES

Function = Callable[..., Array]

_FLOAT = r"(b?f16|f32|f64)"
_INTEGER = r"([su](?:8|16|32|64))"


def _sign_bit(x: Array) -> int:
    return 1 << 8 * x.itemsize - 1


def _canonical(x: Array) -> Array:
    """Below float64, a GPU makes every NaN all ones but the sign, which bit tricks must survive."""
    nan = x != x
    if x.itemsize == 8 or not np.count_nonzero(nan):
        return x
    return np.where(nan, _sign_bit(x) - 1, bits(x)).view(x.dtype)


def _flushed(x: Array) -> Array:
    if x.dtype.kind in "iu":
        return x
    return np.where(np.abs(x) < floats.smallest_normal(x.dtype), np.copysign(np.zeros_like(x), x), x)


def _flushing(function: Function, ftz: str) -> Function:
    return (lambda *operands: _flushed(function(*map(_flushed, operands)))) if ftz else function


def _extreme(pick: Function, of_signs: Function) -> Function:
    """-0 counts as less than +0. Equal values differ in the sign bit at most."""
    return lambda a, b: np.where(a == b, of_signs(bits(a), bits(b)).view(a.dtype), pick(a, b))


def _in_double(function: Function) -> Function:
    return lambda x: floats.convert(function(x.astype(np.float64)), x.dtype)


_OPERATIONS: dict[str, tuple[int, Function]] = {
    "add": (2, np.add),
    "sub": (2, np.subtract),
    "mul": (2, np.multiply),
    "div": (2, np.divide),
    "fma": (3, floats.fma),
    "mad": (3, floats.fma),
    "min": (2, _extreme(np.fmin, np.bitwise_or)),
    "max": (2, _extreme(np.fmax, np.bitwise_and)),
    "min.NaN": (2, _extreme(np.minimum, np.bitwise_or)),
    "max.NaN": (2, _extreme(np.maximum, np.bitwise_and)),
    "sqrt": (1, np.sqrt),
    "rcp": (1, np.reciprocal),
    "rsqrt": (1, _in_double(lambda x: 1 / np.sqrt(x))),
    "ex2": (1, _in_double(np.exp2)),
    "lg2": (1, _in_double(np.log2)),
    "sin": (1, _in_double(np.sin)),
    "cos": (1, _in_double(np.cos)),
    "tanh": (1, _in_double(np.tanh)),
}


@computes(rf"(add|sub|mul|div|fma|mad|sqrt|rcp)(?:\.rn)?(\.ftz)?()\.{_FLOAT}(x2)?")
@computes(rf"(div|sqrt|rcp|rsqrt|ex2|lg2|sin|cos|tanh)\.(?:approx|full)(\.ftz)?()\.{_FLOAT}(x2)?")
@computes(rf"(min|max)(\.ftz)?(\.NaN)?\.{_FLOAT}(x2)?")
def _arithmetic(name: str, ftz: str, nan: str, type_: str, pair: str) -> Operation:
    arity, exact = _OPERATIONS[name + nan]
    function = _flushing(exact, ftz)
    return packed(Operation(lambda *operands: _canonical(function(*operands)), type_, [type_] * arity), pair)


@computes(r"(add|sub|fma)(?:\.rn)?\.f32\.(b?f16)")
def _mixed(name: str, narrow: str) -> Operation:
    """From sm_100 on. All operands but the last are 16-bit, and are widened first."""
    arity, exact = _OPERATIONS[name]

    def compute(*operands: Array) -> Array:
        return _canonical(exact(*(x.astype(np.float32) for x in operands)))

    return Operation(compute, "f32", [*[narrow] * (arity - 1), "f32"])


@computes(rf"(neg|abs)(\.ftz)?\.{_FLOAT}(x2)?")
def _sign(name: str, ftz: str, type_: str, pair: str) -> Operation:
    def change(x: Array) -> Array:
        return (bits(x) ^ _sign_bit(x) if name == "neg" else bits(x) & _sign_bit(x) - 1).view(x.dtype)

    return packed(Operation(_flushing(change, ftz), type_, [type_]), pair)


@computes(r"copysign\.(f32|f64)")
def _copysign(type_: str) -> Operation:
    return Operation(lambda sign, size: np.copysign(size, sign), type_, [type_] * 2)


# Comparisons

_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_COMPARISONS = COMPARISONS | {name: COMPARISONS[signed] for name, signed in _UNSIGNED.items()}
_SETP = rf"setp\.({'|'.join(_COMPARISONS)})"


@computes(rf"{_SETP}(?:\.(and|or|xor))?\.([bsuf](?:16|32|64)|bf16)")
def _compare(name: str, combiner: str, type_: str) -> Operation:
    compare = _COMPARISONS[name]
    if combiner:
        return Operation(
            lambda a, b, c: ARITHMETIC[combiner](compare(a, b), c), "pred", [type_, type_, "pred"]
        )
    return Operation(compare, "pred", [type_] * 2)


@computes(rf"{_SETP}\.(b?f16)x2")
def _compare_pairs(name: str, type_: str) -> Operation:
    def compare(*pairs: Array) -> tuple[Array, ...]:
        return tuple(_COMPARISONS[name](*(x.view(TYPES[type_])[k::2] for x in pairs)) for k in (0, 1))

    return Operation(compare, "pred", [type_ + "x2"] * 2)


@computes(r"selp\.([bsuf](?:16|32|64))")
def _select(type_: str) -> Operation:
    return Operation(lambda yes, no, condition: np.where(condition, yes, no), type_, [type_, type_, "pred"])


# Conversions

_TO_WHOLE: dict[str, Function] = {"n": np.rint, "z": np.trunc, "m": np.floor, "p": np.ceil}


@computes(rf"cvt(\.sat)?\.{_INTEGER}\.{_INTEGER}")
def _integer_to_integer(saturate: str, new: str, old: str) -> Operation:
    dtype, ranges = TYPES[new], [np.iinfo(TYPES[type_]) for type_ in (new, old)]
    low, high = max(each.min for each in ranges), min(each.max for each in ranges)
    return Operation(lambda x: (np.clip(x, low, high) if saturate else x).astype(dtype), new, [old])


def _saturated(whole: Array, dtype: np.dtype[Any]) -> Array:
    limits, wide = np.iinfo(dtype), whole.astype(np.float64)
    of_nan = 1 << limits.bits - 1 if 8 in (whole.itemsize, dtype.itemsize) else 0
    result = np.maximum(wide, limits.min).astype(dtype)
    result[wide >= limits.max] = limits.max
    bits(result)[wide != wide] = of_nan
    return result


@computes(rf"cvt\.r([nzmp])i(\.ftz)?(?:\.sat)?\.{_INTEGER}\.{_FLOAT}")
def _float_to_integer(direction: str, ftz: str, new: str, old: str) -> Operation:
    whole = _flushing(_TO_WHOLE[direction], ftz)
    return Operation(lambda x: _saturated(whole(x), TYPES[new]), new, [old])


@computes(rf"cvt\.r([nzmp])i(\.ftz)?\.{_FLOAT}\.\3")
def _round_to_whole(direction: str, ftz: str, type_: str) -> Operation:
    whole = _flushing(_TO_WHOLE[direction], ftz)
    return Operation(lambda x: _canonical(whole(x)), type_, [type_])


@computes(rf"cvt(?:\.r([nzmp]))?\.{_FLOAT}\.([su](?:8|16|32|64)|b?f16|f32|f64)")
def _to_float(direction: str, new: str, old: str) -> Operation:
    convert = functools.partial(floats.convert, dtype=TYPES[new], direction=direction or "n")
    return Operation(lambda x: _canonical(convert(x)), new, [old])


@computes(r"cvt\.r([nz])\.(b?f16)x2\.f32")
def _to_pair(direction: str, new: str) -> Operation:
    narrow = _to_float(direction, new, "f32").function
    return Operation(
        lambda high, low: bits(narrow(high)).astype(np.uint32) << 16 | bits(narrow(low)),
        new + "x2",
        ["f32"] * 2,
    )
