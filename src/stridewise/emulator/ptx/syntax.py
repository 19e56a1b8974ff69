"""Parses PTX text into functions, statements and scopes, without knowing what any instruction means."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stridewise.emulator.faults import EmulatorError, Kind
from stridewise.emulator.floats import BFLOAT16

TYPES: dict[str, np.dtype[Any]] = {
    **{f"{k}{8 * size}": np.dtype(f"{c}{size}") for k, c in ("bu", "uu", "si") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **dict.fromkeys(("f16x2", "bf16x2", "s16x2", "u16x2"), np.dtype("u4")),
    "f32x2": np.dtype("u8"),
    "bf16": BFLOAT16,
    "pred": np.dtype(bool),
}

_LINKAGE = r"(?:\.(?:visible|extern|weak|common)\s+)*"
_TOKEN = re.compile(
    rf"""\s*(?:
        (?P<label>[\w$]+)\s*:(?!:)
      | (?P<instruction>(?:@(?P<guard>!?[%\w$]+)\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*));
      | (?P<brace>[{{}}])
      | \.target\s+sm_(?P<target>\d+).*
      | \.(?:version|address_size|file|loc|pragma)\b.*
      | {_LINKAGE}\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)
            \s*(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{{;]*)(?P<body>[{{;])
      | \.reg\s*\.(?P<type>\w+)\s+(?P<registers>[^;]+);
      | (?P<variable>\.[^;]+);
      | (?P<junk>\S.*)
    )""",
    re.VERBOSE,
)
_VARIABLE = re.compile(
    rf"\s*{_LINKAGE}\.(?P<space>global|const|shared|local|param)\s+(?:\.align\s+(?P<align>\d+)\s+)?"
    r"\.(?P<type>\w+)\s+(?:\.ptr\s*(?:\.\w+\s+)?\.align\s+\d+\s+)?(?P<name>[\w$]+)(?P<shape>(?:\[\d*\])*)"
    r"\s*(?:=(?P<values>[^;]*))?"
)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")


@dataclass(eq=False, slots=True)
class Variable:
    name: str
    space: str
    size: int  # 0 for dynamic shared memory.
    alignment: int
    initial: bytes


class Statement(NamedTuple):
    guard: str | None
    opcode: str
    operands: list[str]
    scope: Scope
    source: str


@dataclass(eq=False, slots=True)
class Label:
    position: int


@dataclass(eq=False, slots=True)
class Scope:
    parent: Scope | None
    symbols: dict[str, Variable | Label] = field(default_factory=dict)
    registers: dict[str, np.dtype[Any]] = field(default_factory=dict)  # `%r<9>` is filed under `%r<`.


@dataclass(eq=False, slots=True)
class Function:
    name: str
    is_entry: bool
    results: list[Variable]
    parameters: list[Variable]
    directives: dict[str, int]  # Each with the product of its numbers.
    statements: list[Statement] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Unit:
    architecture: int = 0
    functions: dict[str, Function] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)  # Those in global and constant memory.


def split(operands: str) -> list[str]:
    """Split at the commas outside brackets."""
    return [operand.strip() for operand in _OPERAND.findall(operands)]


def elements(operand: str) -> list[str]:
    """Of a vector in braces, or of a lone operand."""
    return split(operand.strip("{}"))


def literal(text: str, dtype: np.dtype[Any]) -> bytes:
    """The bytes of a number as a value of `dtype`."""
    if dtype.kind == "b":
        return bytes([int(text, 0) != 0])
    if text[:2].lower() in ("0f", "0d"):
        raw = bytes.fromhex(text[2:])[::-1]
        return (
            raw if len(raw) == dtype.itemsize else np.frombuffer(raw, f"f{len(raw)}").astype(dtype).tobytes()
        )
    if dtype.kind not in "iu" and not text.startswith("0x"):
        return np.array(float(text), dtype).tobytes()
    return (int(text.rstrip("U"), 0) % (1 << 8 * dtype.itemsize)).to_bytes(dtype.itemsize, "little")


def parse(text: str) -> Unit:
    text = re.sub(r"//.*|/\*[\s\S]*?\*/", lambda comment: "\n" * comment[0].count("\n"), text)
    parser, line = _Parser(), 1
    for token in _TOKEN.finditer(text):
        line += token[0].count("\n")
        try:
            parser.take(token, line)
        except (KeyError, ValueError):
            raise EmulatorError(Kind.MALFORMED, f"can't parse line {line}: {token[0].strip()}") from None
    return parser.unit


class _Parser:
    def __init__(self) -> None:
        self.unit, self._scope = Unit(), Scope(None)
        self._function: Function | None = None

    def take(self, token: re.Match[str], line: int) -> None:
        function, scope = self._function, self._scope
        if token["instruction"] and function:
            source = f"line {line} of {function.name}: {' '.join(token['instruction'].split())}"
            operands = split(token["operands"])
            function.statements.append(Statement(token["guard"], token["opcode"], operands, scope, source))
        elif token["label"] and function:
            scope.symbols[token["label"]] = label = Label(len(function.statements))
            function.labels.append(label)
        elif token["brace"] and scope.parent:
            self._scope = Scope(scope) if token["brace"] == "{" else scope.parent
            self._function = function if self._scope.parent else None
        elif token["registers"]:
            for name in split(token["registers"]):
                scope.registers[re.sub(r"\d+>", "", name)] = TYPES[token["type"]]
        elif token["variable"]:
            self._declare(token["variable"])
        elif token["target"]:
            self.unit.architecture = int(token["target"])
        elif token["body"] == "{":
            self._define(token)
        elif token["junk"] or token["instruction"] or token["label"] or token["brace"]:
            raise ValueError

    def _define(self, header: re.Match[str]) -> None:
        self._scope = Scope(self._scope)
        results, parameters = (
            [self._declare(text) for text in (header[part] or "").split(",") if text.strip()]
            for part in ("results", "parameters")
        )
        directives = {
            name: math.prod(map(int, re.findall(r"\d+", numbers)))
            for name, numbers in re.findall(r"\.(\w+)([^.]*)", header["directives"])
        }
        self._function = Function(header["name"], header["kind"] == "entry", results, parameters, directives)
        self.unit.functions[header["name"]] = self._function

    def _declare(self, text: str) -> Variable:
        match = _VARIABLE.fullmatch(text)
        if match is None:
            raise ValueError
        dtype = TYPES[match["type"]]
        size = dtype.itemsize * math.prod(int(n or 0) for n in re.findall(r"\[(\d*)\]", match["shape"]))
        initial = b"".join(literal(value, dtype) for value in re.findall(r"[^\s,{}]+", match["values"] or ""))
        alignment = int(match["align"] or dtype.itemsize)
        variable = Variable(match["name"], match["space"], max(size, len(initial)), alignment, initial)
        self._scope.symbols[variable.name] = variable
        if variable.space in ("global", "const"):
            self.unit.variables.append(variable)
        return variable
