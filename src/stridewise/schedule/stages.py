"""Assigns a group's nests to stages: the inner loop nests that run, in turn, at each outer index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Access, Kind, Nest, axes_of, lookup_axes
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis


@dataclass(eq=False)
class Stage:
    """Nests that share the loops over `inner`. One task runs the `sequential` ones from end to end."""

    inner: frozenset[Axis]
    sequential: frozenset[Axis] = frozenset()
    nests: list[Nest] = field(default_factory=list)

    def accepts(self, nest: Nest, inner: frozenset[Axis]) -> bool:
        if inner != self.inner or (nest.kind is Kind.SCAN) != self.scans:
            return False
        return not nest.sequential or self.sequential in (frozenset(), nest.sequential)

    @property
    def loads(self) -> list[Node]:
        return [load for nest in self.nests for load in nest.loads]

    @property
    def scans(self) -> bool:
        return self.nests[0].kind is Kind.SCAN

    @property
    def loops(self) -> list[Axis]:
        """Memory order, except that the loops of a fold are innermost, to keep its total in registers."""
        axes = [axis for axis in self.nests[0].axes if axis in self.inner]
        return sorted(axes, key=self.sequential.__contains__)

    @property
    def fastest(self) -> Axis | None:
        """The inner axis for vectors to run along, unless each of its steps needs the one before."""
        first = self.nests[0]
        axes = [axis for axis in first.axes if axis in self.inner]
        clashes = first.kind is Kind.SCATTER and (first.combiner or not _moves_along(first, axes[-1:]))
        rounds = any(n.value.dtype.is_float and n.combiner in ("add", "mul") for n in self.nests)
        in_order = (self.scans and rounds) or clashes
        return None if not axes or (in_order and axes[-1] in self.sequential) else axes[-1]


def assign_stages(group: Group) -> list[Stage]:
    """Each nest joins the first stage that has its loops and in which its operands are ready."""
    stages: list[Stage] = []
    ready: dict[Access | None, int] = {}
    writes = [nest for nest in group.nests if nest.writes_argument]

    def operands_ready(nests: list[Nest]) -> int:
        return max([ready.get(load.attr, 0) for nest in nests for load in nest.loads], default=0)

    def place(nest: Nest, earliest: int) -> int:
        inner = frozenset(nest.axes) - group.outer
        willing = (k for k in range(earliest, len(stages)) if stages[k].accepts(nest, inner))
        number = next(willing, len(stages))
        if number == len(stages):
            stages.append(Stage(inner))
        stages[number].nests.append(nest)
        stages[number].sequential |= nest.sequential
        return number

    for nest in group.nests:
        if not nest.writes_argument:
            ready[nest.target] = place(nest, operands_ready([nest])) + (nest.kind is not Kind.STORE)
    # Writes follow everything that may read the old contents, and one may read what another overwrites.
    last = max(len(stages) - 1, operands_ready(writes))
    for nest in writes:
        place(nest, last)
    return stages


def _moves_along(nest: Nest, axes: Sequence[Axis]) -> bool:
    """Whether the address that a nest stores to depends on any of the axes. Lanes can't share one."""
    assert nest.target
    return not {*axes_of(nest.target.address), *lookup_axes(nest.target.address)}.isdisjoint(axes)
