"""NumPy's `astype`. The 16-bit floats convert only to and from float32, which is all that hardware offers."""

from __future__ import annotations

import numpy as np

from stridewise.ir.dtypes import BF16, BOOL, F16, F32, F64, I32, SIGNED, U16, U32, DType
from stridewise.ir.kernel import Value
from stridewise.lower.math.floats import sign_bit, unsigned


def cast(x: Value, dtype: DType) -> Value:
    """`x` as another type. A float outside an integer type's range converts as it does on x86."""
    if x.dtype is dtype:
        return x
    if x.literal is not None and dtype.is_float:  # Staying a literal lets routines specialise on it.
        with np.errstate(all="ignore"):
            numbers = np.array(x.literal, x.dtype.numpy, ndmin=1).astype(dtype.numpy).astype(float)
        return x.builder.vector(numbers.tolist(), dtype).splat(x.lanes)
    if x.dtype.is_half:
        return cast((unsigned(x).cast(U32) << 16).bitcast(F32) if x.dtype is BF16 else x.cast(F32), dtype)
    if dtype is BF16:
        x = _rounded_to_odd(x)
        return x.cast(BF16) if x.builder.target.rounds_bfloat16 else _to_bfloat16(x)
    if dtype is F16:  # An integer that float32 has to round overflows float16 either way.
        return (_rounded_to_odd(x) if x.dtype.is_float else x.cast(F32)).cast(F16)
    if x.dtype.is_float and not dtype.is_float and dtype is not BOOL:
        return _to_integer(x, dtype)
    return x.cast(dtype)


def rounded_result(x: Value, dtype: DType) -> Value:
    """Like `cast`, for what one instruction made of 16-bit floats. A NaN then has no low bits to carry."""
    is_by_hand = dtype is BF16 and not x.builder.target.rounds_bfloat16
    return _to_bfloat16(x, any_nan=False) if is_by_hand else cast(x, dtype)


def _to_bfloat16(x: Value, any_nan: bool = True) -> Value:
    bits = unsigned(x)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    return ((x.eq(x).select(rounded, bits | 0x400000) if any_nan else rounded) >> 16).cast(U16).bitcast(BF16)


def _rounded_to_odd(x: Value) -> Value:
    """A float32 that rounds to the same 16-bit float as `x`, which the nearest float32 may not."""
    if x.dtype is F32 or x.dtype.size < 4:
        return x.cast(F32)
    if x.dtype.size == 8 and not x.dtype.is_float:
        x = (abs(x.cast(F64)) < 2.0**53).select(x, _sticky(x, 11))  # Now float64 holds it exactly.
    # Fourteen bits are enough for either type, and few enough for the subnormals of float32.
    return _sticky(unsigned(x.cast(F64)), 39).bitcast(F64).cast(F32)


def _sticky(x: Value, count: int) -> Value:
    """An integer with its low bits cleared, and the next bit set if any of them was."""
    lost = (1 << count) - 1
    return (x | ((x & lost) + lost)) & ~lost


def _to_integer(x: Value, dtype: DType) -> Value:
    if dtype.size < 4:
        return _to_integer(x, I32).cast(dtype)
    top = sign_bit(dtype)
    if dtype.kind == "i":
        return (abs(x) < top).select(x.cast(dtype), dtype.lowest)
    upper = x >= top
    bits = _to_integer(upper.select(x - top, x), SIGNED[dtype.size]).cast(dtype)
    return upper.select(bits ^ top, bits)
