"""Single operations of the `arith` and `math` dialects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stridewise.ir.dtypes import BOOL, F32, DType
from stridewise.mlir.text import Block, element_type

_COLUMN = {"f": 0, "i": 1, "u": 2, "b": 2}
Row = tuple[str | None, str | None, str | None]  # For floats, signed integers, and the unsigned or boolean.
EXACT: dict[str, Row] = {  # These mean the same in the graph and in kernel IR.
    "add": ("arith.addf", "arith.addi", "arith.addi"),
    "sub": ("arith.subf", "arith.subi", "arith.subi"),
    "mul": ("arith.mulf", "arith.muli", "arith.muli"),
    "div": ("arith.divf", "arith.divsi", "arith.divui"),
    "neg": ("arith.negf", None, None),
    "abs": ("math.absf", "math.absi", None),
    "min": ("arith.minimumf", "arith.minsi", "arith.minui"),
    "max": ("arith.maximumf", "arith.maxsi", "arith.maxui"),
    "and": (None, "arith.andi", "arith.andi"),
    "or": (None, "arith.ori", "arith.ori"),
    "xor": (None, "arith.xori", "arith.xori"),
    "eq": ("arith.cmpf oeq,", "arith.cmpi eq,", "arith.cmpi eq,"),
    "ne": ("arith.cmpf une,", "arith.cmpi ne,", "arith.cmpi ne,"),
    "lt": ("arith.cmpf olt,", "arith.cmpi slt,", "arith.cmpi ult,"),
    "le": ("arith.cmpf ole,", "arith.cmpi sle,", "arith.cmpi ule,"),
    "select": ("arith.select", "arith.select", "arith.select"),
    "popcount": (None, "math.ctpop", "math.ctpop"),
    "rint": ("math.roundeven", None, None),
    **{op: (f"math.{op}", None, None) for op in ("sqrt", "fma", "floor", "ceil", "trunc", "copysign")},
}


class Scalar(NamedTuple):
    name: str
    dtype: DType
    known: float | None = None  # The value of a constant.

    def __str__(self) -> str:
        return f"{self.name} : {element_type(self.dtype)}"


def names(values: Sequence[Scalar]) -> str:
    return ", ".join(x.name for x in values)


def types(values: Sequence[Scalar]) -> str:
    return ", ".join(element_type(x.dtype) for x in values)


def constant(block: Block, value: float, dtype: DType) -> Scalar:
    return Scalar(block.constant(dtype.represent(value), dtype), dtype, value)


def spelling(op: str, dtype: DType, table: dict[str, Row] = EXACT) -> str | None:
    return table[op][_COLUMN[dtype.kind]] if op in table else None


def instruction(block: Block, op: str, *args: Scalar, table: dict[str, Row] = EXACT) -> Scalar:
    dtype = args[-1].dtype
    spelled = spelling(op, dtype, table)
    assert spelled, (op, dtype)
    name = block.let(f"{spelled} {names(args)} : {element_type(dtype)}")
    return Scalar(name, BOOL if spelled.startswith("arith.cmp") else dtype)


def convert(block: Block, x: Scalar, dtype: DType, op: str = "cast") -> Scalar:
    """A `cast` or a `bitcast`. A float outside an integer type's range gives poison."""
    old = x.dtype
    if element_type(old) == element_type(dtype):
        return Scalar(x.name, dtype)
    if op == "bitcast":
        spelled = op
    elif dtype is BOOL:
        return instruction(block, "ne", x, constant(block, 0, old))
    elif old.is_half and dtype.is_half:
        return convert(block, convert(block, x, F32), dtype)
    elif old.is_float and dtype.is_float:
        spelled = "extf" if dtype.size > old.size else "truncf"
    elif dtype.is_float:
        spelled = "sitofp" if old.kind == "i" else "uitofp"
    elif old.is_float:
        spelled = "fptosi" if dtype.kind == "i" else "fptoui"
    else:
        spelled = "trunci" if dtype.size < old.size else "extsi" if old.kind == "i" else "extui"
    return Scalar(block.let(f"arith.{spelled} {x} to {element_type(dtype)}"), dtype)
