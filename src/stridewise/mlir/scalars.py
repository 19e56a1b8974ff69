"""The pointwise primitives, on scalars, with the op table's meaning.

Where `arith` or `math` has an op of that meaning, it is used. Anything else calls one of `routines`.
"""

from __future__ import annotations

import functools

from stridewise.ir.dtypes import F32, F64, DType
from stridewise.lower import math
from stridewise.mlir.instructions import Row, Scalar, constant, convert, instruction, spelling
from stridewise.mlir.routines import call
from stridewise.mlir.text import Block

# `math` has more, which consumers lower through formulas that cancel (sinh), or not at all (erfc).
_APPROXIMATE: dict[str, Row] = {
    op: (f"math.{op}", None, None)
    for op in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tan", "tanh", "erf")
}
# A float64 power is a call of libm. A float32 one would become `exp(y * log(x))`, so that `0 ** 0` is NaN.
_FLOAT64 = _APPROXIMATE | {"pow": ("math.powf", None, None)}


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
    if spelling(op, dtype, table := _FLOAT64 if dtype is F64 else _APPROXIMATE):
        return instruction(block, op, *args, table=table)
    return call(block, f"{op}_{dtype}", functools.partial(math.apply, op), dtype, args)
