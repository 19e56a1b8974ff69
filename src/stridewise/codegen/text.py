"""The spelling of LLVM's types, constants and names, and the bookkeeping of a module's text."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.ir.dtypes import BF16, BOOL, F16, F32, F64, DType
from stridewise.ir.kernel import Function, Value, Variable

# LLVM would call helper functions for most bfloat arithmetic, so bfloat16 travels as its bits.
_SPECIAL_TYPES = {BOOL: "i1", F16: "half", BF16: "i16", F32: "float", F64: "double"}


def scalar_type(dtype: DType) -> str:
    return _SPECIAL_TYPES.get(dtype) or f"i{dtype.bits}"


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_of(value: Value | Variable) -> str:
    return vector_type(scalar_type(value.dtype), value.lanes)


def suffix(value: Value) -> str:
    """The part of an intrinsic's name that stands for this value's type."""
    element = f"f{value.dtype.bits}" if value.dtype in (F16, F32, F64) else scalar_type(value.dtype)
    return element if value.lanes == 1 else f"v{value.lanes}{element}"


def literal(number: Any, dtype: DType, lanes: int = 1) -> str:
    element = scalar_type(dtype)
    if isinstance(number, tuple):
        return "<" + ", ".join(f"{element} {literal(each, dtype)}" for each in number) + ">"
    if lanes > 1:
        return f"splat ({element} {literal(number, dtype)})"
    if dtype is BF16:
        return str(np.array(number, dtype.numpy).view(np.int16))
    if dtype.is_float:
        return "0x" + struct.pack(">d", number).hex()
    return str(int(number))


class Module:
    """The functions to print, which grow as calls are found, and the declarations that they need."""

    def __init__(self, exported: Sequence[Function]) -> None:
        self.exported = tuple(exported)
        self.functions = list(exported)
        self.declarations: dict[str, None] = {}
        self._tables: dict[str, str] = {}

    def name(self, function: Function) -> str:
        if function not in self.functions:
            self.functions.append(function)
        number = "" if function in self.exported else f".{self.functions.index(function)}"
        return f'@"{function.name}{number}"'

    def table(self, numbers: tuple[Any, ...], dtype: DType, space: int) -> str:
        contents = f"[{len(numbers)} x {scalar_type(dtype)}] [{literal(numbers, dtype)[1:-1]}]"
        name = self._tables.setdefault(contents, f"@table{len(self._tables)}")
        self.declarations[f"{name} = private addrspace({space}) constant {contents}, align 64"] = None
        return name


class Text:
    """The lines of one function."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self.names: dict[Value, str] = {}
        self.label = "entry"

    def line(self, text: str) -> None:
        self.lines.append("  " + text)

    def let(self, expression: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {expression}")
        return name

    def labels(self, *roles: str) -> list[str]:
        return [f"{role}{len(self.lines)}" for role in roles]

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def allocate(self, type_: str) -> str:
        name = f"%slot{len(self.allocations)}"
        self.allocations.append(f"  {name} = alloca {type_}, align 64")
        return name

    def name(self, value: Value) -> str:
        return (
            self.names[value] if value.literal is None else literal(value.literal, value.dtype, value.lanes)
        )

    def typed(self, value: Value) -> str:
        return f"{type_of(value)} {self.name(value)}"

    def lane(self, value: Value, lane: int) -> str:
        """A scalar stands for all lanes."""
        return (
            self.name(value)
            if value.lanes == 1
            else self.let(f"extractelement {self.typed(value)}, i32 {lane}")
        )

    def intrinsic(self, name: str, result: str, *operands: str) -> str:
        """Call an intrinsic on typed operands. LLVM declares it, and rejects a name it does not know."""
        call = f"call {result} @llvm.{name}({', '.join(operands)})"
        if result != "void":
            return self.let(call)
        self.line(call)
        return ""

    def shuffle(self, element: str, lanes: int, first: str, second: str, picks: Sequence[int]) -> str:
        vector = f"<{lanes} x {element}>"
        if len(picks) == 1:
            source, lane = divmod(picks[0], lanes)
            return self.let(f"extractelement {vector} {(first, second)[source]}, i32 {lane}")
        mask = ", ".join(f"i32 {pick}" if pick >= 0 else "i32 undef" for pick in picks)
        return self.let(f"shufflevector {vector} {first}, {vector} {second}, <{len(picks)} x i32> <{mask}>")
