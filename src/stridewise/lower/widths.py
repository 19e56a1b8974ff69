"""How many lanes each step of a CPU's vector loop takes, from the terms that have a value for each lane.

A step of several registers spends less on the loop. More important, its registers are independent chains
of instructions. A core looks only so far ahead, so one long chain would leave most of its units idle.
"""

from __future__ import annotations

from collections.abc import Collection

from stridewise.fusion.nest import cost_of, widest_of
from stridewise.ir.graph import Node
from stridewise.schedule.tree import MAX_VECTOR_BYTES, Fold, For, Walk
from stridewise.targets import Target

_SHORT_COST = 20
_CHEAP_COST = 260  # A step that stays under this is widened in any case.
_CHAINS = 5  # Others are widened until they have this many,
_MAX_COST = 1800  # unless that is too slow to compile.
_MASKED_COST = 600  # Beside a body this long masks cost nothing, and a second copy is slow to compile.
_BY_LANE = Walk.PERMUTED, Walk.STRIDED, Walk.INDEXED


def step_cost(terms: Collection[Node]) -> int:
    """Roughly, the instructions of one step of one register's width."""
    sites = [term.attr for term in terms if term.op == "load"]
    shuffles = sum(12 * site.run**2 for site in sites if site.run > 1)
    return cost_of(terms) + shuffles + sum(70 for site in sites if site.walk in _BY_LANE)


def lanes_of(terms: Collection[Node], target: Target) -> int:
    """Those of one register of the widest type. A few 64-bit terms take two each, rather than halve all."""
    widest = widest_of(terms)
    wide = [t for t in terms if t.dtype.size == 8 or (t.op == "load" and t.attr.walk in _BY_LANE)]
    return target.vector_bytes // (4 if widest == 8 and 8 * step_cost(wide) < step_cost(terms) else widest)


def of_loop(loop: For, terms: Collection[Node], target: Target) -> tuple[int, int]:
    """The lanes of its masked steps, and of its wide ones; 0 if it takes none of those."""
    lanes, cost, share = lanes_of(terms, target), step_cost(terms), target.vector_registers / 32
    folds = any(isinstance(statement, Fold) for statement in loop.body)
    # A short body gains little from more, and would leave short rows wholly to the masked steps.
    short = cost <= _SHORT_COST and not folds and not any(isinstance(each, For) for each in loop.body)
    most = min(2 if short else 4, MAX_VECTOR_BYTES // widest_of(terms) // lanes)
    copies, chains = 1, cost_of(terms) / _longest_chain(terms)
    while copies < most:
        is_starved = copies * chains < _CHAINS * share
        if 2 * copies * cost > (_MAX_COST if is_starved else _CHEAP_COST * share):
            break
        copies *= 2
    if target.cheap_masks and cost > _MASKED_COST and not folds:
        return lanes * copies, 0
    return lanes, lanes * copies


def _longest_chain(terms: Collection[Node]) -> int:
    """The cost of the costliest path through the terms."""
    lengths: dict[Node, int] = {}
    for term in sorted(terms, key=lambda term: term.id):
        lengths[term] = cost_of((term,)) + max([lengths.get(arg, 0) for arg in term.args], default=0)
    return max([1, *lengths.values()])
