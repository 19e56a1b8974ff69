"""Parses LLVM text into functions, blocks and constants, without knowing what any instruction means."""

from __future__ import annotations

import functools
import re
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stridewise.emulator.faults import Array, EmulatorError, Kind
from stridewise.emulator.machine.modules import Symbol

_ELEMENT = r"(?:i\d+|half|float|double|ptr(?: addrspace\(\d+\))?)"
TYPE = rf"(?:<\d+ x {_ELEMENT}>|{_ELEMENT})"
NAME = r'(?:"[^"]*"|[-\w.$]+)'
VALUE = rf"(?:splat \([^)]*\)|<[^>]*>|[%@]{NAME}|[-+\w.]+)"
OPERAND = rf"{TYPE}(?: align \d+)? {VALUE}"

_SCALARS: dict[str, np.dtype[Any]] = {
    **{f"i{8 * size}": np.dtype(f"u{size}") for size in (1, 2, 4, 8)},
    **{name: np.dtype(f"f{size}") for name, size in (("half", 2), ("float", 4), ("double", 8))},
    "i1": np.dtype(bool),
    "i128": np.dtype(object),
}
_BUFFER_DESCRIPTOR = 8  # An address space, whose pointers have 128 bits.

_OPERAND = re.compile(rf"({TYPE})(?: align (\d+))? ({VALUE})")
_PARAMETER = re.compile(rf"({TYPE})(?: byref\(\[(\d+) x ({_ELEMENT})\]\) align (\d+))? (%{NAME})")
_DEFINITION = re.compile(
    rf"define (?:internal )?(amdgpu_kernel )?(void|{TYPE}) @({NAME})\((.*?)\)([^()]*)\{{"
)
_TABLE = re.compile(
    rf"(@{NAME}) = private (?:addrspace\([014]\) )?constant \[\d+ x \w+\] \[(.*)\], align (\d+)"
)
_SHARED = re.compile(rf"(@{NAME}) = external addrspace\(3\) global \[0 x i8\], align (\d+)")
_INSTRUCTION = re.compile(rf"(?:(%{NAME}) = )?(.*)")


class Type(NamedTuple):
    """A value is an array with a row of lanes for each thread. Integers and pointers are unsigned."""

    dtype: np.dtype[Any]
    lanes: int = 1
    space: int = 0  # Of a pointer.

    @property
    def bits(self) -> int:
        return {"b": 1, "O": 128}.get(self.dtype.kind, 8 * self.dtype.itemsize)

    @property
    def size(self) -> int:
        return self.lanes * self.dtype.itemsize


class Instruction(NamedTuple):
    result: str | None
    text: str
    line: int


class Parameter(NamedTuple):
    name: str
    type: Type
    size: int  # Of what it refers to, if that is passed with it; else 0.
    alignment: int


@dataclass(eq=False, slots=True)
class Function:
    name: str
    is_kernel: bool
    result: Type | None
    parameters: list[Parameter]
    attributes: str
    blocks: dict[str, list[Instruction]] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Unit:
    functions: dict[str, Function] = field(default_factory=dict)
    tables: list[Symbol] = field(default_factory=list)
    shared: dict[str, int] = field(default_factory=dict)  # The alignment of each dynamic shared array.


@functools.cache
def type_of(text: str) -> Type:
    lanes, _, element = text.strip("<>").rpartition(" x ")
    if element.startswith("ptr"):
        space = int(element.partition("(")[2].rstrip(")") or 0)
        return Type(_SCALARS["i64"], 2 if space == _BUFFER_DESCRIPTOR else int(lanes or 1), space)
    if element not in _SCALARS:
        raise ValueError(f"{element} is not emulated")
    return Type(_SCALARS[element], int(lanes or 1))


def operands(text: str) -> list[tuple[str, str, str]]:
    """The type, the stated alignment and the value of each."""
    return _OPERAND.findall(text)


@functools.lru_cache(4096)
def constant(text: str, type_: Type) -> tuple[Array, Array]:
    """One row, and which of its lanes are undefined."""
    if text.startswith(("<", "splat")):
        words = [value for _, _, value in operands(text)] * (1 if text[0] == "<" else type_.lanes)
    else:
        words = [text] * type_.lanes
    if len(words) != type_.lanes:
        raise ValueError(f"expected {type_.lanes} lanes")
    undefined = np.array([[word in ("poison", "undef") for word in words]])
    return np.array([[_number(word, type_) for word in words]], type_.dtype), undefined


def _number(text: str, type_: Type) -> float:
    if text in ("poison", "undef", "zeroinitializer", "null", "false", "true"):
        return int(text == "true")
    if type_.dtype.kind != "f":
        return int(text) % (1 << type_.bits)
    return struct.unpack(">d", int(text, 16).to_bytes(8))[0] if text.startswith("0x") else float(text)


def parse(text: str) -> Unit:
    unit, function, block = Unit(), None, list[Instruction]()
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        try:
            if not line or line.startswith((";", "!", "target ", "declare ")):
                continue
            if function is None:
                function = _declare(unit, line)
            elif line == "}":
                function = None
            elif line.endswith(":"):
                block = function.blocks["%" + line[:-1]] = []
            elif function.blocks and (match := _INSTRUCTION.fullmatch(line)):
                block.append(Instruction(match[1], match[2], number))
            else:
                raise ValueError
        except (IndexError, ValueError):
            raise EmulatorError(Kind.MALFORMED, f"can't parse line {number}: {line}") from None
    return unit


def _declare(unit: Unit, line: str) -> Function | None:
    """Returns the function that the line opens, if it opens one."""
    if match := _DEFINITION.fullmatch(line):
        is_kernel, result, name, listed, attributes = match.groups()
        parameters = [
            Parameter(
                own, type_of(type_), int(count) * type_of(element).size if count else 0, int(align or 1)
            )
            for type_, count, element, align, own in _PARAMETER.findall(listed)
        ]
        if len(parameters) != listed.count("%"):
            raise ValueError
        returns = None if result == "void" else type_of(result)
        function = Function(name.strip('"'), bool(is_kernel), returns, parameters, attributes)
        return unit.functions.setdefault(function.name, function)
    if match := _TABLE.fullmatch(line):
        entries = operands(match[2])
        row, _ = constant(f"<{match[2]}>", type_of(f"<{len(entries)} x {entries[0][0]}>"))
        unit.tables.append(Symbol(match[1], row.tobytes(), int(match[3])))
    elif match := _SHARED.fullmatch(line):
        unit.shared[match[1]] = int(match[2])
    else:
        raise ValueError
    return None
