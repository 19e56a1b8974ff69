"""The outline of a kernel: the order and tiles of its loops, and where vectors run."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Collection, Iterator

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Access, Buffer, Kind, Nest, axes_of, is_masked, volume
from stridewise.ir import sizes
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis, Index
from stridewise.ir.sizes import ceil_div, hint
from stridewise.schedule.bulk import Bulk
from stridewise.schedule.stages import Stage, assign_stages
from stridewise.schedule.tiles import (
    FOLDED,
    LANE,
    REREAD,
    STEPPED,
    SUMMED,
    TRANSPOSED,
)
from stridewise.schedule.tree import TRANSPOSE_BLOCK

_MIN_TRANSPOSED_ROW, _MAX_TRANSPOSED_ROW = 6, 1 << 14

KeptRows = dict[Access, list[Axis]]
"""Values, each with the inner axes that it spans."""
Tiles = dict[Axis, int]


class Outline(abc.ABC):
    """`lane` is the outer axis that vectors run along, if any. The `staged` loads, each given with its
    lane, are contiguous along the outer axis `transposed`, and are read through a transposed tile.
    `carried` rows wait in scratch between stages. Each `short` axis, given with its rounded length, is
    unrolled."""

    def __init__(self, group: Group, escaping: Collection[Buffer]) -> None:
        self.group, self.stages, largest = group, assign_stages(group), group.largest
        self.outer = [axis for axis in largest.axes if axis in group.outer]
        self.lane = self._outer_lane()
        self.transposed, self.staged = self._choose_transposed()
        self.short = self._short_axes()
        if self.transposed:
            self.outer.sort(key=lambda axis: (axis is self.lane, axis is self.transposed))
        elif self.lane and self._is_column_sum() and self._sums_down_columns(self.lane):
            self.outer.sort(key=lambda axis: axis in largest.folded)
        self._escaping = escaping
        self.through_memory: set[Buffer] = set()  # Temporaries that neither escape nor fit on chip.
        self.carried = {} if self.rows_stay_in_registers else self._computed_rows()
        self.sliced: Axis | None = None
        self.bulk: Bulk | None = None
        self.bulk_refusals: dict[Buffer, str] = {}
        self.tiles, self.counts = self._tile()

    def _outer_lane(self) -> Axis | None:
        return self.outer[-1] if self.outer and self.outer[-1] is self.group.largest.axes[-1] else None

    def in_memory(self, buffer: Buffer) -> bool:
        return not buffer.temporary or buffer in self._escaping or buffer in self.through_memory

    def stores_to_memory(self, stage: Stage) -> bool:
        targets = (nest.target for nest in stage.nests if nest.kind is Kind.STORE)
        return any(target and self.in_memory(target.buffer) for target in targets)

    @functools.cached_property
    def traffic(self) -> int:
        """The bytes that the kernel must move at least."""
        touched: dict[tuple[Buffer, bool], dict[Index, int]] = {}
        for nest in self.group.nests:
            uses = [(t.attr, False) for t in nest.loads if not self.group.stores(t.attr.buffer)]
            uses += [(nest.target, True)] if nest.target else []
            for (buffer, address, dtype, _), stored in uses:
                if self.in_memory(buffer):
                    count = volume(set(axes_of(address)) if address.is_affine else nest.axes)
                    touched.setdefault((buffer, stored), {})[address] = count * dtype.size
        total = 0
        for each in touched.values():  # Overlapping accesses, as in a stencil, move only what they span.
            span = max((a.high for a in each), key=hint) - min((a.low for a in each), key=hint) + 8
            total += min(sum(each.values()), span, key=hint)
        return total

    def row_length(self, kept: list[Axis]) -> int:
        return volume(kept)

    def _short_axes(self) -> Tiles:
        return {}

    @property
    def rows_together(self) -> int:
        """How many to interleave, so that each hides the latencies of the others."""
        return 1

    @property
    def repeated(self) -> dict[Node, tuple[Axis, int]]:
        """The loads that go round one short row as the lanes advance, each with its lane and that length."""
        return {}

    @property
    def rows_stay_in_registers(self) -> bool:
        passes = [stage for stage in self.stages if stage.inner]
        alike = len({(*stage.loops, self.lane_of(stage)) for stage in passes}) == 1
        return alike and passes[0].loops == [self.lane_of(passes[0])] and passes[0].loops[0] in self.short

    def _computed_rows(self) -> KeptRows:
        """The rows that one stage computes for a later one."""
        rows: KeptRows = {}
        last_use = {load.attr: stage for stage in self.stages for load in stage.loads}
        for stage, nest in self.nests():
            if not nest.target or nest.writes_argument or last_use.get(nest.target, stage) is stage:
                continue
            if kept := [a for a in nest.axes if a in stage.inner and a in nest.target.address.terms]:
                rows[nest.target] = kept
        return rows

    @property
    def has_inner(self) -> bool:
        return any(stage.inner for stage in self.stages)

    @functools.cached_property
    def rereads_rows(self) -> bool:
        """Whether it is a stencil: one pass that loads neighbouring rows of some buffer."""
        if len(self.outer) < 2 or not self.lane or self.transposed or self.has_inner:
            return False
        loads = {(load.attr.buffer, load.attr.address) for load in self.group.loads}
        row = self.outer[-2]
        return any(row in at.terms and (buffer, at + at.terms[row]) in loads for buffer, at in loads)

    @property
    def tasks(self) -> int:
        return math.prod(self.counts.values())

    @property
    def template(self) -> str:
        if any(nest.kind is Kind.PARTIAL for nest in self.group.nests):
            return "split"
        if self.has_inner:
            return "columns" if self.lane else "rows"
        return "tile"

    def nests(self) -> Iterator[tuple[Stage, Nest]]:
        return ((stage, nest) for stage in self.stages for nest in stage.nests)

    def lane_of(self, stage: Stage) -> Axis | None:
        return self.lane or stage.fastest

    def loops(self, stage: Stage, until: Axis | None = None) -> list[Axis]:
        """The loops around a stage's body, outermost first; or those around one of them."""
        loops = [*self.outer, *stage.loops]
        return loops[: loops.index(until)] if until else loops

    def fold_scope(self, stage: Stage, nest: Nest) -> Axis | None:
        """The outermost of the innermost loops over which a nest can fold in registers."""
        scope, loops = None, self.loops(stage) if nest.kind is not Kind.SCATTER else []
        for axis in reversed(loops[:-1] if self.kept_lane(stage, nest) else loops):
            if axis not in nest.folded or (scope and axis is self.lane_of(stage)):
                break
            scope = axis
        return scope

    def kept_lane(self, stage: Stage, nest: Nest) -> Axis | None:
        """The innermost loop, if it is so short that a nest can fold each of its columns in a register."""
        lane = self.lane_of(stage)
        is_last = lane in self.short and lane is self.loops(stage)[-1]
        return lane if is_last and nest.kind is Kind.PARTIAL and lane not in nest.folded else None

    def summed_in_memory(self, stage: Stage, nest: Nest) -> list[Axis]:
        """The axes along which a task adds into its share in memory, for want of a register."""
        if nest.kind is not Kind.PARTIAL:
            return []
        return [axis for axis in self.loops(stage, self.fold_scope(stage, nest)) if axis in nest.folded]

    def _is_column_sum(self) -> bool:
        sums = all(nest.kind is Kind.PARTIAL and self.lane not in nest.folded for nest in self.group.nests)
        return sums and not self.stages[0].inner

    def _sums_down_columns(self, lane: Axis) -> bool:
        """Whether the loops that fold go inside the vector loop, so that the totals stay in registers."""
        return True

    @abc.abstractmethod
    def _tile(self) -> tuple[Tiles, Tiles]:
        """For each outer axis, a task's extent and the number of tasks."""

    def _tiles_from(self, choose: Callable[..., tuple[int, ...]], *extra: int) -> tuple[Tiles, Tiles]:
        outer = self.outer
        with_role: dict[int, Collection[Axis | None]] = {
            LANE: {self.lane},
            STEPPED: {self.lane} if self.lane else outer[-1:],
            TRANSPOSED: {self.transposed},
            REREAD: {self.lane} if self.rereads_rows else (),
            FOLDED: {axis for nest in self.group.nests for axis in nest.folded},
            SUMMED: {axis for stage, nest in self.nests() for axis in self.summed_in_memory(stage, nest)},
        }
        roles = tuple(sum(role for role, axes in with_role.items() if axis in axes) for axis in outer)
        numbers = sizes.call(choose, tuple(axis.extent for axis in outer), roles, *extra)
        return dict(zip(outer, numbers, strict=False)), dict(zip(outer, numbers[len(outer) :], strict=True))

    def _choose_transposed(self) -> tuple[Axis | None, dict[Node, Axis]]:
        found: dict[Axis, dict[Node, Axis]] = {}
        for stage in self.stages:
            lane = self.lane_of(stage)
            for load in stage.loads:
                if lane and (axis := self._contiguous_axis(load, lane)):
                    found.setdefault(axis, {})[load] = lane
        axis = max(found, key=lambda axis: len(found[axis]), default=None)
        return axis, found[axis] if axis else {}

    def _contiguous_axis(self, load: Node, lane: Axis) -> Axis | None:
        """The outer axis along which a load is contiguous, if staging it would spare a gather."""
        strides, size = load.attr.address.terms, load.dtype.size
        if abs(hint(strides.get(lane, 0))) < TRANSPOSE_BLOCK * size or set(strides) - {*self.outer, lane}:
            return None
        too_long = not self.lane and hint(lane.extent) > _MAX_TRANSPOSED_ROW
        if too_long or is_masked(load) or self.group.stores(load.attr.buffer):
            return None
        axis = next((axis for axis in self.outer if strides.get(axis) == size), None)
        fills_block = axis and axis.extent >= self._least_transposed(size)
        return axis if fills_block and hint(lane.extent) >= _MIN_TRANSPOSED_ROW else None

    def _least_transposed(self, size: int) -> int:
        return TRANSPOSE_BLOCK


def with_counts(tiles: Tiles) -> tuple[Tiles, Tiles]:
    """A task's extent along each axis, and the number of tasks that this makes."""
    return tiles, {axis: ceil_div(axis.extent, tile) for axis, tile in tiles.items()}
