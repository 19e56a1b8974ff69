"""Merges nests that can share their outer loops.

A group's `outer` axes are shared by all its nests, and are what tasks divide. For each outer index
the nests run one after another over their remaining, inner axes. So softmax is one group:

    for i:                                  # outer
        m = max(x[i, j] for j)
        e[j] = exp(x[i, j] - m) for j       # never leaves the chip
        s = sum(e[j] for j)
        out[i, j] = e[j] / s for j

Axes of two groups are identified by comparing the addresses at which both touch one buffer.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product

from stridewise.fusion.nest import (
    TINY,
    Access,
    Buffer,
    Kind,
    Margins,
    Nest,
    Terms,
    estimate,
    split_at,
    substitute_axes,
)
from stridewise.fusion.order import MANY_ROWS, MAX_ROW, without_tiny_tail
from stridewise.fusion.products import epilogue_refusal, forms_chain
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis, Index

_MAX_NESTS = 32
_MAX_COST = 1500
_MIN_TASKS = 8
_MAX_SERIAL_SIZE = 1 << 15


@dataclass(frozen=True)
class Group:
    nests: tuple[Nest, ...]  # Producers first.
    outer: frozenset[Axis]
    accesses: dict[Buffer, dict[Access, bool]] = field(init=False, compare=False)  # True where stored.

    def __post_init__(self) -> None:
        accesses: dict[Buffer, dict[Access, bool]] = {}
        for nest in self.nests:
            for load in nest.loads:
                accesses.setdefault(load.attr.buffer, {}).setdefault(load.attr, False)
            if nest.target and not nest.writes_argument:
                accesses.setdefault(nest.target.buffer, {})[nest.target] = True
        object.__setattr__(self, "accesses", accesses)

    @staticmethod
    def of(nest: Nest) -> Group:
        return Group((nest,), frozenset(nest.axes) - nest.sequential)

    @property
    def axes(self) -> dict[Axis, None]:
        return {axis: None for nest in self.nests for axis in nest.axes}

    @property
    def largest(self) -> Nest:
        return max(self.nests, key=lambda nest: nest.size)

    @property
    def loads(self) -> list[Node]:
        return [load for nest in self.nests for load in nest.loads]

    @property
    def inputs(self) -> list[Node]:
        """The loads of what the group does not compute itself."""
        return [load for load in self.loads if not self.stores(load.attr.buffer)]

    @property
    def writes_argument(self) -> bool:
        return any(nest.writes_argument for nest in self.nests)

    def stores(self, buffer: Buffer) -> bool:
        return any(self.accesses.get(buffer, {}).values())

    def substitute(self, terms: Terms, replacements: Mapping[Axis, Index], margins: Margins = None) -> Group:
        nests = tuple(nest.substitute(terms, replacements, margins) for nest in self.nests)
        return Group(nests, frozenset(substitute_axes(self.outer, replacements)))


def merge(terms: Terms, first: Group, second: Group, chains: bool) -> Group | str:
    """The two as one group, or the reason why not. Only `second` may depend on the other.

    `chains` says that the target has a template for chains of products.
    """
    nests = first.nests + second.nests
    if any(nest.kind is Kind.SCATTER for nest in nests):
        return "a scatter runs in order, on its own"
    if len(nests) > _MAX_NESTS or sum(nest.cost for nest in nests) > _MAX_COST:
        return "the kernel would be too large"
    for nest in first.nests:
        if nest.kind is Kind.PARTIAL and nest.target and nest.target.buffer in second.accesses:
            return "every task must finish its share of the reduction first"
    scanned = {axis for nest in nests for axis in nest.scanned}
    while splits := next(filter(scanned.isdisjoint, _refinements(first, second)), None):
        first, second = first.substitute(terms, splits), second.substitute(terms, splits)
    second = second.substitute(terms, _matching_axes(first, second))
    merged = Group(first.nests + second.nests, first.outer & second.outer)
    if refusal := _dependence_refusal(first, second):
        return refusal
    if not any(nest.is_product for nest in nests):
        return _locality_refusal(merged, first, second) or merged
    return merged if chains and forms_chain(merged, first, second) else epilogue_refusal(merged) or merged


def _shared_addresses(first: Group, second: Group) -> Iterator[tuple[Index, Index]]:
    """Pairs of affine addresses into one buffer: first what is handed over, then by falling footprint."""
    pairs = [
        (not stored, -min(len(a.address.terms), len(b.address.terms)), a.address, b.address)
        for buffer, accesses in second.accesses.items()
        for (a, stored), b in product(first.accesses.get(buffer, {}).items(), accesses)
        if a.address.is_affine and b.address.is_affine
    ]
    for *_, a, b in sorted(pairs, key=lambda pair: pair[:2]):
        yield a, b


def _refinements(first: Group, second: Group) -> Iterator[dict[Axis, Index]]:
    """Splits after which one side of a reshape has the other side's axes."""
    for pair in _shared_addresses(first, second):
        if pair[0].low != pair[1].low or pair[0].high != pair[1].high:
            continue
        for coarse, fine in (pair, pair[::-1]):
            for (axis, stride), boundary in product(coarse.terms.items(), fine.terms.values()):
                if type(axis) is Axis and (runs := split_at(axis, stride, boundary)):
                    yield runs
        return


def _matching_axes(first: Group, second: Group) -> dict[Axis, Index]:
    """For axes of `second`, the axis of `first` that steps through a shared buffer in the same way."""
    matches: dict[Axis, Axis] = {}
    for ours, theirs in _shared_addresses(first, second):
        for (axis, stride), (other, other_stride) in product(theirs.terms.items(), ours.terms.items()):
            assert isinstance(axis, Axis) and isinstance(other, Axis)
            alike = (stride, axis.extent) == (other_stride, other.extent)
            if alike and axis not in matches and other not in matches.values():
                matches[axis] = other
    return {axis: Index.of(other) for axis, other in matches.items()}


def _dependence_refusal(first: Group, second: Group) -> str | None:
    for read in (load.attr for load in second.loads):
        stores = [access for access, stored in first.accesses.get(read.buffer, {}).items() if stored]
        if stores and (stores != [read] or not read.address.is_affine):
            return "it reads elements that other iterations compute"
    return None


def _locality_refusal(merged: Group, first: Group, second: Group) -> str | None:
    outer = merged.outer
    tasks = estimate(outer)
    for side, other in ((first, second), (second, first)):
        # Few tasks are no new loss if the other side already runs as much work in as few.
        already = tasks == estimate(other.outer) and other.largest.size >= side.largest.size
        starved = tasks < min(estimate(side.outer), _MIN_TASKS) and not (outer and already)
        if starved and (not outer or side.largest.size > _MAX_SERIAL_SIZE):
            return "they share too few outer iterations to keep the threads busy"
        columns = side.largest
        walks_down = estimate(columns.sequential) >= MANY_ROWS and columns.axes[-1] in side.outer
        if walks_down and columns.axes[-1] not in outer and other.largest.size * MANY_ROWS <= columns.size:
            return "a little work across columns would narrow the vectors of much work down them"
    lanes = {
        without_tiny_tail(nest.axes)[-1]
        for nest in merged.nests
        if len(outer) > 1 and set(nest.axes) == outer
    }
    if len(lanes) > 1:
        return "they walk memory in different orders"
    walked = frozenset().union(*(nest.sequential for nest in merged.nests))
    for nest in merged.nests:
        inner = [axis for axis in nest.axes if axis not in outer]
        if estimate(inner) > MAX_ROW and estimate(inner) > min(estimate(nest.sequential), MAX_ROW):
            return "a row would not fit in the cache"
        last_outer = max((k for k, axis in enumerate(nest.axes) if axis in outer), default=0)
        if estimate(axis for axis in nest.axes[:last_outer] if axis not in outer | walked) > TINY:
            return "one of them would walk memory against its layout"
    return None
