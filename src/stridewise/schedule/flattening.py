"""Whether to flatten rows that are too short for vectors, so that each vector runs on across several.

An access that is not dense along both axes then needs more than a plain load. A broadcast row can be
repeated in scratch and other rows can be permuted, both cheaply; anything else is gathered.
"""

from __future__ import annotations

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Kind, index_of, is_masked, is_tiny
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis, Index, Quotient
from stridewise.ir.sizes import is_static, round_up
from stridewise.schedule.permutes import rows_of
from stridewise.targets import Target

_MAX_FLATTENED_ROW = 60
_FULL_ENOUGH = 0.75  # The share of its vectors that a row must fill to do without permutes.
_GATHER_COST = 100


class Flattening:
    """Of a group's last two axes. `replacements` carries it out."""

    def __init__(self, group: Group, slow: Axis, fast: Axis, target: Target) -> None:
        self._group, self._fast, self._target = group, fast, target
        self._lane = Axis(slow.extent * fast.extent)
        self.replacements = {
            slow: Index.of(self._lane) // fast.extent,
            fast: Index.of(self._lane) % fast.extent,
        }
        lanes = target.vector_bytes // max(nest.widest for nest in group.nests)
        self._fill = fast.extent / round_up(fast.extent, lanes)
        indices = {index for nest in group.nests for index in nest.indices()}
        broken = {i for i in indices if not i.is_affine or not act_as_one(group, [i], slow, fast)}
        terms = {term for nest in group.nests for term in nest.terms if index_of(term) in broken}
        scatters = sum(nest.target.address in broken for nest in group.nests if nest.target)
        self.gathers = scatters + sum(not self._is_cheap(term) for term in terms)

    @staticmethod
    def of(group: Group, target: Target) -> Flattening | None:
        """None unless the last axis is short, and every nest treats it and the one before alike."""
        rows = group.largest.axes[-2:]
        if len(rows) < 2 or not is_static(rows[1].extent) or rows[1].extent > _MAX_FLATTENED_ROW:
            return None
        in_order = any(nest.kind is Kind.SCATTER or rows[1] in nest.scanned for nest in group.nests)
        if in_order or not act_as_one(group, [], *rows):
            return None
        return Flattening(group, rows[0], rows[1], target)

    def _is_cheap(self, term: Node) -> bool:
        if not _is_unmasked_load(term) or not term.attr.address.is_affine:
            return False
        if term.attr.address.terms == {self._fast: term.dtype.size} and self._fast in self._group.outer:
            return True
        flat = term.attr._replace(address=term.attr.address.substitute(self.replacements))
        is_wasteful = is_tiny(self._fast) or self._fill < _FULL_ENOUGH
        return is_wasteful and rows_of(flat, self._lane, self._target) is not None

    @property
    def is_worth_its_gathers(self) -> bool:
        """Whether a pointwise body is so long that it gains more from full vectors than it pays in those."""
        group, cost = self._group, sum(nest.cost for nest in self._group.nests)
        is_pointwise = all(nest.kind is Kind.STORE and set(nest.axes) == group.outer for nest in group.nests)
        return is_pointwise and (cost + _GATHER_COST * self.gathers) * self._fill < cost


def act_as_one(group: Group, indices: list[Index], slow: Axis, fast: Axis) -> bool:
    roles = [group.outer, *(axes for nest in group.nests for axes in (nest.axes, nest.folded))]
    if any((slow in axes) != (fast in axes) for axes in roles):
        return False
    return all(index.terms.get(slow, 0) == index.terms.get(fast, 0) * fast.extent for index in indices)


def _is_unmasked_load(term: Node) -> bool:
    return term.op == "load" and not is_masked(term)


def period_of(load: Node, lane: Axis) -> int | None:
    """The n of a load of element `lane % n` of a short row."""
    terms, size = load.attr.address.terms, load.dtype.size
    for n in (atom.divisor for atom in terms if isinstance(atom, Quotient) and is_static(atom.divisor)):
        if n <= _MAX_FLATTENED_ROW and _is_unmasked_load(load) and terms == (Index.of(lane) % n * size).terms:
            return n
    return None
