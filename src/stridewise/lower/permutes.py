"""Loads that permute a window of memory into their lanes (see `schedule.permutes`)."""

from __future__ import annotations

from stridewise.ir.dtypes import BOOL, I64, U64, UNSIGNED, DType
from stridewise.ir.kernel import Value, Variable
from stridewise.lower import masks
from stridewise.lower.shuffles import first_lanes, join
from stridewise.schedule.tree import Rows


def load_rows(dtype: DType, rows: Rows, base: Value, first: Value, lanes: int, extent: Value) -> Value:
    """Lanes from number `first` on. The rows span `extent` elements from `base`, and nothing else is read."""
    builder, width = base.builder, _register_lanes(dtype, base)
    if lanes > width:
        return join([load_rows(dtype, rows, base, first + k, width, extent) for k in range(0, lanes, width)])
    places, unsigned = rows.places(lanes), UNSIGNED[dtype.size]
    row = (first.bitcast(U64) // rows.length).bitcast(I64)
    column = first - row * rows.length
    picks = builder.load(unsigned, builder.table(places, unsigned), column * dtype.size, lanes)
    start, starts = base + row * (rows.pitch * dtype.size), range(0, max(places) + 1, width)
    left, window = extent - row * rows.pitch, [Variable(builder.value(0, dtype, width)) for _ in starts]
    with builder.when(left >= starts[-1] + width):
        for register, k in zip(window, starts, strict=True):
            register.set(builder.load(dtype, start, k * dtype.size, width))
    with builder.otherwise():
        for register, k in zip(window, starts, strict=True):
            register.set(builder.load(dtype, start, k * dtype.size, width, first_lanes(left - k, width)))
    return _permute([register.get() for register in window], picks)


def load_table(dtype: DType, span: int, base: Value, offsets: Value) -> Value:
    """The elements at `offsets`, in bytes, of a table of `span` elements."""
    builder, width, window = base.builder, _register_lanes(dtype, base), []
    for first in range(0, span, width):
        inside = builder.vector([k < span for k in range(first, first + width)], BOOL)
        mask = None if inside.literal is True else inside
        window.append(masks.load(dtype, base, builder.value(first * dtype.size), width, mask))
    return _permute(window, (offsets >> dtype.size.bit_length() - 1).cast(UNSIGNED[dtype.size]))


def _register_lanes(dtype: DType, any_value: Value) -> int:
    return any_value.builder.target.vector_bytes // dtype.size


def _permute(window: list[Value], picks: Value) -> Value:
    dtype, pairs = window[0].dtype, ([x.bitcast(picks.dtype) for x in window[k : k + 2]] for k in (0, 2))
    low, *high = (picks.builder.permute(picks, *pair) for pair in pairs if pair)
    return ((picks < 2 * window[0].lanes).select(low, *high) if high else low).bitcast(dtype)
