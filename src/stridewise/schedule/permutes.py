"""Which loads need no gather, because all that a vector wants lies in a few registers' worth of memory.

Once short rows are flattened, lane k of `image[..., ::-1]` reads element `3 * (k // 3) + 2 - k % 3`. A step
loads the window from its first row on, and one permute puts each element in its lane:

    window     r0 g0 b0 r1 g1 b1 r2 g2 b2 ...
    lanes            r0 b1 g1 r1 b2 g2 r2 ...       from lane 2

Likewise all of a small table is loaded, and permuted by the indices that look it up.
"""

from __future__ import annotations

from stridewise.fusion.nest import Access, axes_of, lookup_axes
from stridewise.ir.index import Axis, Index, Lookup, Quotient
from stridewise.ir.sizes import is_static
from stridewise.schedule.tree import Rows
from stridewise.targets import Target

_MAX_REGISTERS, _MAX_PERMUTED_ROW = 4, 64


def rows_of(access: Access, lane: Axis, target: Target) -> Rows | None:
    """The short rows that lanes run through, if a vector's share of them can be permuted."""
    address, size = access.address, access.dtype.size
    moving = [a for a in address.terms if isinstance(a, Quotient) and lane in axes_of(a.numerator)]
    if size not in target.permuted_sizes or len(moving) != 1 or lane in lookup_axes(address):
        return None
    (row,), step = moving, address.terms.get(lane, 0)
    length, pitch = row.divisor, address.terms[row] + step * row.divisor
    if row.numerator != Index.of(lane) or not is_static((length, pitch, step)) or length > _MAX_PERMUTED_ROW:
        return None
    if pitch < 0 or pitch % size or step % size or lane.extent % length:
        return None
    rows = Rows(length, pitch // size, step // size)
    return rows if _fits(max(rows.places(target.vector_bytes // size)) + 1, size, target) else None


def table_of(access: Access, target: Target) -> int | None:
    """The elements that a table spans, if they can be permuted and the lanes differ only in their lookup."""
    looked_up, *others = (atom for atom in access.address.terms if not isinstance(atom, Axis))
    size, stride = access.dtype.size, access.address.terms[looked_up]
    if others or not isinstance(looked_up, Lookup) or not is_static((looked_up.high, stride)):
        return None
    span = looked_up.high * stride // size + 1
    suits = size in target.permuted_sizes and stride > 0 and not stride % size and not looked_up.low
    return span if suits and _fits(span, size, target) else None


def _fits(elements: int, size: int, target: Target) -> bool:
    return elements * size <= _MAX_REGISTERS * target.vector_bytes
