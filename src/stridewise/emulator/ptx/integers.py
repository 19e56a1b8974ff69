"""Integer, bit and predicate instructions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.emulator.arithmetic import ARITHMETIC, leading_zeros
from stridewise.emulator.faults import Array
from stridewise.emulator.ptx.decoder import Operation, computes
from stridewise.emulator.ptx.syntax import TYPES

_INTEGER = r"([su](?:16|32|64))"


def packed(operation: Operation, suffix: str) -> Operation:
    """With the suffix "x2", the same operation on both halves of each register."""
    if not suffix:
        return operation
    half, whole = TYPES[operation.result], operation.result + suffix

    def on_halves(*operands: Array) -> Array:
        result: Array = operation.function(*(x.view(half).reshape(-1, 2) for x in operands))
        return result.reshape(-1).view(TYPES[whole])

    return Operation(on_halves, whole, [whole] * len(operation.operands))


@computes(r"(add|sub|min|max|div|rem)\." + _INTEGER + "(x2)?")
@computes(r"(and|or|xor)\.(b16|b32|b64|pred)()")
def _binary(name: str, type_: str, pair: str) -> Operation:
    return packed(Operation(ARITHMETIC[name], type_, [type_] * 2), pair)


@computes(r"(min|max)\.relu\.(s16|s32)(x2)?")
def _rectified(name: str, type_: str, pair: str) -> Operation:
    return packed(Operation(lambda a, b: np.maximum(ARITHMETIC[name](a, b), 0), type_, [type_] * 2), pair)


@computes(r"(neg|abs)\.(s16|s32|s64)")
@computes(r"(not)\.(b16|b32|b64|pred)")
def _unary(name: str, type_: str) -> Operation:
    return Operation({"neg": np.negative, "abs": np.abs, "not": np.invert}[name], type_, [type_])


def _wide_product(a: Array, b: Array) -> Array:
    wide = f"{a.dtype.kind}{2 * a.itemsize}"
    product: Array = a.astype(wide) * b.astype(wide)
    return product


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (_wide_product(a, b) >> 8 * a.itemsize).astype(a.dtype)
    (a_high, a_low), (b_high, b_low) = ((x >> 32, x & 0xFFFFFFFF) for x in (a, b))
    first = a_high * b_low + ((a_low * b_low) >> 32 & 0xFFFFFFFF)
    second = a_low * b_high + (first & 0xFFFFFFFF)
    high: Array = a_high * b_high + (first >> 32) + (second >> 32)
    return high


@computes(r"(mul|mad)\.(lo|hi)\." + _INTEGER)
@computes(r"(mul|mad)\.(wide)\.([su](?:16|32))")
def _multiply(name: str, part: str, type_: str) -> Operation:
    products: dict[str, Callable[..., Array]] = {
        "lo": np.multiply,
        "hi": _high_product,
        "wide": _wide_product,
    }
    product, result = products[part], f"{type_[0]}{2 * int(type_[1:])}" if part == "wide" else type_
    if name == "mul":
        return Operation(product, result, [type_] * 2)
    return Operation(lambda a, b, c: product(a, b) + c, result, [type_, type_, result])


@computes(r"(shl|shr)\.([bsu](?:16|32|64))")
def _shift(name: str, type_: str) -> Operation:
    shift = np.left_shift if name == "shl" else np.right_shift  # NumPy too shifts everything out.
    return Operation(lambda a, n: shift(a, np.minimum(n, 64).astype(a.dtype)), type_, [type_, "u32"])


def _joined(low: Array, high: Array) -> Array:
    joined: Array = high.astype(np.uint64) << 32 | low
    return joined


@computes(r"shf\.([lr])\.(wrap|clamp)\.b32")
def _funnel_shift(direction: str, mode: str) -> Operation:
    def shift(low: Array, high: Array, count: Array) -> Array:
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        return (_joined(low, high) >> (32 - count if direction == "l" else count)).astype(np.uint32)

    return Operation(shift, "b32", ["b32"] * 3)


def _reversed_bits(x: Array) -> Array:
    return np.packbits(np.unpackbits(x.byteswap().view(np.uint8)), bitorder="little").view(x.dtype)


@computes(r"(popc|clz|brev)\.(b32|b64)")
def _count(name: str, type_: str) -> Operation:
    if name == "brev":
        return Operation(_reversed_bits, type_, [type_])
    count = leading_zeros if name == "clz" else lambda x: np.bitwise_count(x).astype(np.uint32)
    return Operation(count, "u32", [type_])


def _field(dtype: np.dtype[Any], start: Array, length: Array) -> tuple[Array, Array]:
    """A bit field's start and length, cut off at the top of the register."""
    start = np.minimum(start & 0xFF, 8 * dtype.itemsize)
    return start.astype(dtype), np.minimum(length & 0xFF, 8 * dtype.itemsize - start).astype(dtype)


@computes(r"bfe\.([su](?:32|64))")
def _extract(type_: str) -> Operation:
    def extract(x: Array, start: Array, length: Array) -> Array:
        first, kept = _field(x.dtype, start, length)
        spare = 8 * x.itemsize - kept
        return np.where(length & 0xFF, x << spare - first >> spare, 0)

    return Operation(extract, type_, [type_, "u32", "u32"])


@computes(r"bfi\.(b32|b64)")
def _insert(type_: str) -> Operation:
    def insert(field: Array, x: Array, start: Array, length: Array) -> Array:
        first, kept = _field(x.dtype, start, length)
        mask = (1 << kept) - 1 << first
        merged: Array = x & ~mask | field << first & mask
        return merged

    return Operation(insert, type_, [type_, type_, "u32", "u32"])


@computes(r"prmt\.b32")
def _permute() -> Operation:
    def permute(low: Array, high: Array, selector: Array) -> Array:
        pool = _joined(low, high)
        result: Array = np.zeros(1, np.uint32)
        for position in range(4):
            pick = selector >> 4 * position
            byte = (pool >> 8 * (pick & 7)).astype(np.uint32) & 0xFF
            if (pick & 8).any():
                byte = np.where(pick & 8, (byte >> 7) * 0xFF, byte)  # The byte's sign, replicated.
            result = result | byte << 8 * position
        return result

    return Operation(permute, "b32", ["b32"] * 3)


@computes(r"lop3\.b32")
def _truth_table() -> Operation:
    def look_up(a: Array, b: Array, c: Array, table: Array) -> Array:
        result: Array = np.zeros(1, np.uint32)
        for row in range(8):
            if table[0] >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return Operation(look_up, "b32", ["b32"] * 4)
