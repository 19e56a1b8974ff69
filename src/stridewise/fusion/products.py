"""What may share a kernel with a matrix product.

Pointwise work on its result is its epilogue. On a CPU, work along the rows of a thin product may join too,
and so may further products of those rows. Such a chain runs a band of rows from end to end, so attention's
scores never leave the cache:

    for head, band:                           # outer
        s = q[band] @ k.T
        p = exp(s - max(s)), row by row
        out[band] = p @ v / sum(p)
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from stridewise.fusion.nest import Kind, Nest, axes_of, estimate
from stridewise.fusion.order import MAX_ROW
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis
from stridewise.ir.sizes import ceil_div

if TYPE_CHECKING:
    from stridewise.fusion.groups import Group

BAND = 96
"""The fewest rows that pay for packing a right factor."""
_THIN = 256  # With a longer depth and more columns, arithmetic hides the trip of a result to memory.
_MIN_BANDS = 6  # Fewer would leave threads idle,
_SERIAL_WORK = 1 << 20  # unless there are only this many multiplications.


def epilogue_refusal(merged: Group) -> str | None:
    for nest in merged.nests:
        if nest.is_product and any(merged.stores(load.attr.buffer) for load in nest.loads):
            return "a matrix product needs the whole of its factors first"
        if set(nest.axes) - nest.folded != merged.outer or not (nest.is_product or nest.kind is Kind.STORE):
            return "only pointwise work on its result joins a matrix product"
    return None


def multiplied(product: Nest) -> list[Node]:
    """The terms that a product multiplies, before they are widened."""
    return [term.args[0] if term.op == "cast" else term for term in product.value.args]


def columns_of(product: Nest, outer: frozenset[Axis]) -> list[Axis]:
    return [axis for axis in product.axes if axis not in outer and axis not in product.folded]


def forms_chain(merged: Group, first: Group, second: Group) -> bool:
    """Whether `second` can and should continue along the rows of the products in `first`."""
    if not any(nest.is_product for nest in first.nests) or not any(map(first.stores, second.accesses)):
        return False
    return all(
        _is_link(nest, merged) if nest.is_product else _follows_rows(nest, merged.outer)
        for nest in merged.nests
    )


def _follows_rows(nest: Nest, outer: frozenset[Axis]) -> bool:
    inner = [axis for axis in nest.axes if axis not in outer]
    plain = nest.kind in (Kind.STORE, Kind.REDUCE) and not nest.writes_argument
    return plain and (not inner or nest.axes[-1] in inner) and estimate(inner) <= MAX_ROW


def _is_link(product: Nest, merged: Group) -> bool:
    """Whether a product suits a chain: it is thin, and its right factor is ready before the chain starts."""
    columns = columns_of(product, merged.outer)
    if len(columns) != 1 or len(product.value.args) != 2 or len(product.loads) != 2:
        return False
    left, right = multiplied(product)
    if {left, right} != set(product.loads) or merged.stores(right.attr.buffer):
        return False
    batch = merged.outer.intersection(axes_of(right.attr.address))
    bands = estimate(batch) * ceil_div(estimate(merged.outer - batch), BAND)
    sides = estimate(columns), estimate(product.folded)
    thin = min(sides) <= _THIN and max(sides) <= MAX_ROW and columns[0] not in axes_of(left.attr.address)
    return thin and (bands >= _MIN_BANDS or product.size <= _SERIAL_WORK)
