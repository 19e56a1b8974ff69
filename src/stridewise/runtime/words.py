"""Helpers for writing the native runtime with the kernel builder, where every value is a 64-bit word."""

from __future__ import annotations

import time

from stridewise.ir.dtypes import I64
from stridewise.ir.kernel import Builder, Operand, Value
from stridewise.targets import lookup

WORD = 8


def routine(name: str, arity: int) -> Builder:
    return Builder(name, (I64,) * arity, lookup("cpu"))


def clock(b: Builder, timespec: Words, which: Operand = time.CLOCK_MONOTONIC) -> Value:
    """Nanoseconds. It needs two words to work in."""
    b.call("clock_gettime", which, timespec.address)
    return timespec[0] * 10**9 + timespec[1]


class Words:
    """An array of words at an address."""

    def __init__(self, address: Value) -> None:
        self.address = address

    def at(self, index: Operand) -> Value:
        return self.address + index * WORD

    def __getitem__(self, index: Operand) -> Value:
        return self.address.builder.load(I64, self.address, index * WORD)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        self.address.builder.store(value, self.address, index * WORD)


class Cursor:
    """Reads or writes consecutive words."""

    def __init__(self, address: Value) -> None:
        self.position = address.builder.variable(address)

    def skip(self, count: Operand) -> Words:
        """Step over `count` words, and return them."""
        start = self.position.get()
        self.position.set(start + count * WORD)
        return Words(start)

    def read(self) -> Value:
        return self.skip(1)[0]

    def write(self, value: Operand) -> None:
        self.skip(1)[0] = value
