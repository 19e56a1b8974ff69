"""The outline of a kernel on a GPU: its teams, and what they keep in shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Access, Buffer, Kind, is_masked, length_of
from stridewise.ir import sizes
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis
from stridewise.ir.sizes import ceil_div, hint
from stridewise.schedule import teams
from stridewise.schedule.bulk import plan_bulk
from stridewise.schedule.outline import KeptRows, Outline, Tiles, with_counts
from stridewise.schedule.stages import Stage
from stridewise.schedule.tree import GPU_VECTOR_BYTES, MAX_GPU_LANES, TEAM_HEADER
from stridewise.targets import Gpu

_SHORT_ROW = 1024  # Elements that are too few to slice, however much is kept of each.
_PADDING = 256  # Bytes that each piece of scratch may lose to alignment.


class GpuOutline(Outline):
    """A team has `width` threads. If a row is `sliced`, each of `cluster` blocks takes `slice` of it."""

    def __init__(self, group: Group, escaping: Collection[Buffer], gpu: Gpu, use_bulk: bool) -> None:
        self.gpu, self._use_bulk, self._room = gpu, use_bulk, gpu.shared_bytes - TEAM_HEADER
        self.width, self.cluster, self.slice = 1, 1, 0
        super().__init__(group, escaping)

    def lane_of(self, stage: Stage) -> Axis | None:
        lane = super().lane_of(stage)
        # A team can scan a row together, except in 16-bit floats, whose every step must round in order.
        if not lane and stage.scans and not any(nest.value.dtype.is_half for nest in stage.nests):
            return stage.loops[-1]
        return None if stage.nests[0].kind is Kind.SCATTER and lane in stage.sequential else lane

    def _contiguous_axis(self, load: Node, lane: Axis) -> Axis | None:
        plain = all(nest.kind is not Kind.PARTIAL for nest in self.group.nests)
        return super()._contiguous_axis(load, lane) if self.lane and plain and not self.has_inner else None

    def _choose_transposed(self) -> tuple[Axis | None, dict[Node, Axis]]:
        """The loads whose tiles don't fit in shared memory are gathered."""
        axis, staged = super()._choose_transposed()
        totals = itertools.accumulate(teams.TILE * teams.tile_pitch(load.dtype.size) for load in staged)
        return axis, dict(itertools.islice(staged.items(), sum(total <= self._room for total in totals)))

    def _tile(self) -> tuple[Tiles, Tiles]:
        self._choose_bulk()
        self._fit_rows()
        stored = [nest for nest in self.group.nests if nest.target and self.in_memory(nest.target.buffer)]
        size = max((nest.value.dtype.size for nest in stored), default=4)
        lanes = min(GPU_VECTOR_BYTES // size, MAX_GPU_LANES)
        self.width = self._team_width(lanes)
        if self.bulk:
            return with_counts({axis: self.bulk.tiles()[axis] for axis in self.outer})
        step = self.width * lanes if self.lane else 1
        return self._tiles_from(teams.team_tiles, step, self.has_inner or not self.lane)

    def _team_width(self, lanes: int) -> int:
        looped = list(filter(None, map(self.lane_of, self.stages)))
        # Threads leave a vector loop at different times, so they can't fold across it from inside.
        across = any(self.lane_of(stage) in self.summed_in_memory(stage, n) for stage, n in self.nests())
        if across or not looped:
            return 1
        if self.transposed or (self.bulk and self.lane):
            return teams.TILE if self.transposed else self.gpu.warp
        longest = max(map(length_of, looped), key=hint)
        width: int = sizes.call(teams.team_width, longest, lanes, not self.lane)
        return width

    def _choose_bulk(self) -> None:
        if not self._use_bulk:
            return
        stored = {nest.target.buffer for nest in self.group.nests if nest.target}
        stored = set(filter(self.in_memory, stored))
        room = 0 if self.transposed else self._room - self._bytes(self.carried)
        self.bulk, self.bulk_refusals = plan_bulk(self.group, self.stages, self.outer, stored, room)

    def _bytes(self, rows: KeptRows) -> int:
        return sum(self.row_length(kept) * access.dtype.size + _PADDING for access, kept in rows.items())

    def row_length(self, kept: list[Axis]) -> int:
        return self.slice if self.sliced else super().row_length(kept)

    def _fit_rows(self) -> None:
        """Keep what later passes need in shared memory: first what is computed, then what is loaded."""
        reread = {} if self.bulk or self.lane else self._reread()
        inner = frozenset().union(*(stage.inner for stage in self.stages))
        plain = all(nest.kind in (Kind.STORE, Kind.REDUCE, Kind.CHECK) for nest in self.group.nests)
        if len(inner) == 1 and plain and not (self.lane or self.bulk):
            (row,), needed = inner, self._bytes(self.carried | reread)
            cluster = teams.cluster_size(hint(needed), self.gpu.max_cluster)
            if cluster > 1 and row.extent > _SHORT_ROW:
                self.cluster, self.sliced = cluster, row
                self.slice = ceil_div(row.extent, cluster * MAX_GPU_LANES) * MAX_GPU_LANES
        if self.lane or (not self.bulk and self._bytes(self.carried) > self._room):
            self.through_memory, self.carried = {access.buffer for access in self.carried}, {}
        for access, kept in reread.items():
            if self._bytes(self.carried | {access: kept}) <= self._room:
                self.carried[access] = kept

    def _reread(self) -> KeptRows:
        """The rows that more than one stage loads."""
        found: KeptRows = {}
        first: dict[Access, Stage] = {}
        inputs = set(self.group.inputs)
        for stage, nest in self.nests():
            for load in nest.loads:
                whole = set(load.attr.address.terms) == set(nest.axes) and not is_masked(load)
                is_row = whole and stage.inner and load in inputs
                if is_row and first.setdefault(load.attr, stage) is not stage:
                    found[load.attr] = [axis for axis in nest.axes if axis in stage.inner]
        return found
