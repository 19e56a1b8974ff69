"""SSA values, and the poison that travels with them.

LLVM lets an undefined result be computed and discarded, but not used. So each value has a shadow, which
gives for each thread, lane and byte the number of the line that left it undefined, or 0.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stridewise.emulator.faults import Array, Kind, require
from stridewise.emulator.llvm.syntax import Type
from stridewise.emulator.machine.builder import Reader
from stridewise.emulator.machine.core import Group
from stridewise.emulator.machine.program import Register

CLEAN: Array = np.zeros((1, 1, 1), np.int32)
"""The shadow of most values, which is recognised by its identity. Any other has its type's full shape."""


def in_full(shadow: Array, type_: Type) -> Array:
    return np.broadcast_to(shadow, (len(shadow), type_.lanes, type_.dtype.itemsize))


def shadow_for(origins: Array, type_: Type) -> Array:
    """From anything that broadcasts to its shape."""
    return in_full(origins.astype(np.int32, copy=False), type_) if origins.any() else CLEAN


def by_lane(shadow: Array) -> Array:
    """A lane with an undefined byte is undefined to arithmetic."""
    origins: Array = shadow.max(axis=2, keepdims=True)
    return origins


def check_defined(group: Group, shadow: Array, role: str, used: Array | None = None) -> None:
    """`used` says which equal parts of each thread's value matter."""
    if shadow is CLEAN:
        return
    origins = shadow.reshape(len(shadow), 1 if used is None else used.shape[1], -1).max(axis=2)
    worst = (origins if used is None else origins * used).max(axis=1)
    require(worst == 0, group.threads, Kind.UNDEFINED, lambda k: f"{role} is poison, from line {worst[k]}")


class Value(NamedTuple):
    type: Type
    read: Reader
    shadow: Reader

    def defined(self, role: str) -> Reader:
        """A reader for a use that poison makes undefined."""

        def read(group: Group) -> Array:
            check_defined(group, self.shadow(group), role)
            return self.read(group)

        return read

    def scalar(self, role: str) -> Reader:
        """The same, with a number for each thread in place of a row."""
        read = self.defined(role)
        return lambda group: read(group)[:, 0]


class Variable:
    """The registers of one name."""

    def __init__(self, type_: Type) -> None:
        self.registers = data, shadow = Register(type_.dtype), Register(CLEAN.dtype, lambda machine: CLEAN)
        self.value = Value(type_, lambda group: group[data], lambda group: group[shadow])

    def write(self, group: Group, data: Array, shadow: Array = CLEAN) -> None:
        group[self.registers[0]], group[self.registers[1]] = data, shadow

    def send(self, group: Group, value: Value) -> None:
        """Write for another function, which runs in a group of its own."""
        for register, read in zip(self.registers, (value.read, value.shadow), strict=True):
            group.machine.assign(register, group.threads, read(group))
