"""The vector math library: every pointwise op and cast, with NumPy's meaning, in kernel instructions.

Transcendentals are within 4 ULP over their whole domain, and all other ops are exact. Routines call no
library and don't branch, apart from the few that hand their hardest inputs to `Builder.rarely`; zeros,
which fill the masked-off lanes of a tail, are never among those.
"""

from __future__ import annotations

from collections.abc import Callable

from stridewise.ir.dtypes import F32
from stridewise.ir.kernel import Value
from stridewise.ir.ops import OPS
from stridewise.lower.math import basic, division, error_function, exponential, logarithm, power, trigonometry
from stridewise.lower.math.casts import cast, rounded_result

__all__ = ["apply", "cast"]

_ON_BITS: dict[str, Callable[..., Value]] = {  # These take 16-bit floats as they are.
    "neg": basic.negate,
    "abs": basic.absolute,
    "copysign": basic.copysign,
    "select": basic.select,
    "nextafter": basic.nextafter,
}
_ROUTINES: dict[str, Callable[..., Value]] = {  # An op in neither table is an instruction.
    "min": basic.minimum,
    "max": basic.maximum,
    "not": Value.__invert__,
    "shl": basic.shift_left,
    "shr": basic.shift_right,
    "ldexp": basic.ldexp,
    "floordiv": division.floordiv,
    "mod": division.mod,
    "fmod": division.fmod,
    "gcd": division.gcd,
    "pow": power.power,
    "hypot": power.hypot,
    "cbrt": power.cbrt,
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "asinh": logarithm.asinh,
    "acosh": logarithm.acosh,
    "atanh": logarithm.atanh,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
}


def apply(op: str, *args: Value) -> Value:
    """A row of `ir.ops.OPS`. Scalar operands broadcast, and the result has the lanes of the widest."""
    dtype = args[0].dtype
    if op in _ON_BITS:
        result = _ON_BITS[op](*args)
    elif dtype.is_half:
        result = apply(op, *(cast(x, F32) if x.dtype is dtype else x for x in args))
        if not OPS[op].compares:
            result = (cast if op in _ROUTINES else rounded_result)(result, dtype)
    elif op in _ROUTINES:
        result = _ROUTINES[op](*args)
    else:
        result = args[0].builder.op(op, *args)
    return result.splat(max(x.lanes for x in args))
