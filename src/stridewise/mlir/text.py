"""MLIR's spelling of types, literals and strings, and blocks of operations in SSA form."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stridewise.ir.dtypes import BF16, BOOL, UNSIGNED, DType, Number
from stridewise.ir.layout import Shape
from stridewise.ir.sizes import is_static

_DECLARED = {dtype: DType(f"ui{dtype.bits}", "u", dtype.size) for dtype in UNSIGNED.values()}
_NAMES = {BOOL: "i1", BF16: "bf16", **{dtype: dtype.name for dtype in _DECLARED.values()}}


def declared(dtype: DType) -> DType:
    """The type that callers see. Only it says that an integer is unsigned: inside, each op says so."""
    return _DECLARED.get(dtype, dtype)


def element_type(dtype: DType) -> str:
    return _NAMES.get(dtype) or f"{'f' if dtype.is_float else 'i'}{dtype.bits}"


def tensor_type(dtype: DType, shape: Shape) -> str:
    return f"tensor<{''.join(f'{n}x' if is_static(n) else '?x' for n in shape)}{element_type(dtype)}>"


def literal(value: Number, dtype: DType) -> str:
    if not dtype.is_float:
        return str(value).lower()
    number = np.array(value, dtype.numpy)
    if not math.isfinite(value):
        return f"0x{int(number.view(UNSIGNED[dtype.size].numpy)):X}"
    short = float(str(number[()]))
    text = repr(short if dtype.represent(short) == value else float(value))
    return text if "." in text else text.replace("e", ".0e")


def quoted(text: str) -> str:
    """A string literal. It holds one line of ASCII, so it is also how a user's text enters a comment."""
    encoded = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in encoded) + '"'


def listed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


class Tensor(NamedTuple):
    name: str
    dtype: DType
    shape: Shape

    @property
    def type(self) -> str:
        return tensor_type(self.dtype, self.shape)

    def __str__(self) -> str:
        return f"{self.name} : {self.type}"


def operands(*tensors: Tensor) -> str:
    return f"{', '.join(t.name for t in tensors)} : {', '.join(t.type for t in tensors)}"


class Block:
    """The body of a function, or a region inside its `parent`. Each pure operation is written once."""

    def __init__(self, parent: Block | None = None, functions: dict[str, str] | None = None) -> None:
        self.lines: list[str] = []
        shared = parent.functions if parent else functions
        self.functions: dict[str, str] = {} if shared is None else shared  # The module's, by name.
        self.sizes: dict[str, str] = parent.sizes if parent else {}  # The index that holds each symbol.
        self._scopes: list[Block] = [*parent._scopes, self] if parent else [self]
        self._suffixes: dict[str, int] = {}  # For each name, the last suffix that told another from it.
        self._known: dict[str, str] = {}
        self._constants: list[str] = []
        self._numbered: int = parent._numbered if parent else 0

    @property
    def top(self) -> Block:
        """The body of the function."""
        return self._scopes[0]

    def fresh(self, hint: str = "") -> str:
        """A new name, which is a number if there is no hint. What a region hoists must have a hint."""
        if not hint:
            self._numbered += 1
            return f"%{self._numbered - 1}"
        name = stem = re.sub(r"\W+", "_", hint, flags=re.ASCII).lstrip("_0123456789").rstrip("_") or "v"
        while any(name in scope._suffixes for scope in self._scopes):
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._suffixes[name] = 0
        return f"%{name}"

    def let(self, operation: str, hint: str = "") -> str:
        for scope in self._scopes:
            if operation in scope._known:
                return scope._known[operation]
        name = self._known[operation] = self.fresh(hint)
        self.lines.append(f"{name} = {operation}")
        return name

    def tensor(self, operation: str, hint: str, dtype: DType, shape: Shape) -> Tensor:
        """The result of an operation whose text ends with the result's type."""
        return Tensor(self.let(f"{operation} {tensor_type(dtype, shape)}", hint), dtype, shape)

    def constant(self, value: Number, dtype: DType | None = None) -> str:
        """A scalar, or by default an index. Constants gather at the top of the function."""
        if dtype is None:
            text, hint = f"{value} : index", f"c{value}"
        elif dtype is BOOL:
            text = hint = literal(bool(value), dtype)
        else:
            text = f"{literal(value, dtype)} : {element_type(dtype)}"
            hint = "cst" if dtype.is_float else f"c{value}_{element_type(dtype)}"
        top, operation = self.top, f"arith.constant {text}"
        if operation not in top._known:
            top._known[operation] = top.fresh(hint.replace("-", "m"))
            top._constants.append(f"{top._known[operation]} = {operation}")
        return top._known[operation]

    def braced(self, terminator: str, arguments: Iterable[object] = ()) -> str:
        """The text of the finished block."""
        label = [f"^bb0({listing}):"] if (listing := ", ".join(map(str, arguments))) else []
        lines = [line.replace("\n", "\n  ") for line in (*self._constants, *self.lines, terminator)]
        return "\n".join(["{", *label, *(f"  {line}" for line in lines), "}"])
