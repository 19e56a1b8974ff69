"""The pointwise primitives, on scalars, with the op table's meaning.

Where `arith` or `math` has an op of that meaning, it is used. Anything else calls one of `routines`.
"""

from __future__ import annotations

import functools

from stridewise.ir.dtypes import F32, F64, DType
from stridewise.lower import math
from stridewise.mlir.instructions import Scalar, constant, convert, instruction, names, spelling
from stridewise.mlir.routines import call
from stridewise.mlir.text import Block, element_type

_IN_MATH = ("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tan", "tanh")


def _in_math(op: str, x: Scalar) -> str | None:
    """`math` has more ops, but consumers lower them through formulas that lose accuracy (`sinh`) or negative
    numbers (`powf`), or not at all (`erfc`)."""
    if op == "pow":
        return "powf" if x.dtype is F64 and x.known is not None and 1 < x.known < F64.highest else None
    return op if op in _IN_MATH or (op, x.dtype) == ("erf", F32) else None


def apply(block: Block, op: str, dtype: DType, *args: Scalar) -> Scalar:
    """A `cast`, a `bitcast` or a row of the op table, with a result of `dtype`."""
    first = args[0]
    if op == "cast" and first.dtype.is_float and dtype.kind in "iu":
        return call(block, f"{first.dtype}_to_{dtype}", lambda x: math.cast(x, dtype), dtype, args)
    if op in ("cast", "bitcast"):
        return convert(block, first, dtype, op)
    if op == "not":
        return instruction(block, "xor", first, constant(block, -1, dtype))
    if op == "neg" and not dtype.is_float:
        return instruction(block, "sub", constant(block, 0, dtype), first)
    if spelling(op, args[-1].dtype):
        return instruction(block, op, *args)
    if dtype.is_half and op != "nextafter":
        wide = (convert(block, x, F32) if x.dtype is dtype else x for x in args)
        return convert(block, apply(block, op, F32, *wide), dtype)
    if name := _in_math(op, first):
        return Scalar(block.let(f"math.{name} {names(args)} : {element_type(dtype)}"), dtype)
    return call(block, f"{op}_{dtype}", functools.partial(math.apply, op), dtype, args)
