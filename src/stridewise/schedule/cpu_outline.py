"""The outline of a kernel on a CPU: what it unrolls and interleaves, and how its caches shape the tasks."""

from __future__ import annotations

from collections.abc import Collection

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Buffer, Kind, volume
from stridewise.fusion.order import CORE_CACHE
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis
from stridewise.ir.sizes import ceil_div, hint
from stridewise.schedule import short_rows
from stridewise.schedule.flattening import period_of
from stridewise.schedule.outline import Outline, Tiles
from stridewise.schedule.tiles import (
    TRANSPOSED_TILE,
    choose_tiles,
)
from stridewise.schedule.tree import MAX_VECTOR_BYTES, TRANSPOSE_PIECE
from stridewise.targets import Target

_NARROW, _TALL = 32, 32  # Columns, and rows.
_UNSHARED_STRIP = 2048  # Bytes.
_SCANS_TOGETHER, _MAX_SCANS_COST = 4, 60
_WORK_PER_SHARE = 16  # A task covers this many times the elements that it leaves for a later kernel.


class CpuOutline(Outline):
    def __init__(self, group: Group, escaping: Collection[Buffer], target: Target) -> None:
        self.target = target
        super().__init__(group, escaping)

    @property
    def repeated(self) -> dict[Node, tuple[Axis, int]]:
        lane = self.lane
        return {load: (lane, n) for load in self.group.inputs if lane and (n := period_of(load, lane))}

    @property
    def rows_together(self) -> int:
        group = self.group
        accumulates = any(nest.kind in (Kind.PARTIAL, Kind.SCATTER) for nest in group.nests)
        if self.lane or not self.outer or accumulates or group.writes_argument:  # The last may be repeated.
            return 1
        if self.rows_stay_in_registers:
            (row,) = self.short
            return short_rows.rows_together(group, row, self.target)
        is_serial = any(stage.scans and not stage.fastest for stage in self.stages)
        is_cheap = sum(nest.cost for nest in group.nests) <= _MAX_SCANS_COST
        are_many = hint(self.outer[-1].extent) >= 2 * _SCANS_TOGETHER
        return _SCANS_TOGETHER if is_serial and is_cheap and are_many else 1

    def _short_axes(self) -> Tiles:
        short = {}
        for axis in filter(None, map(self.lane_of, self.stages)):
            steps = short_rows.steps_along(self.group, axis, self.target)
            walks_apart = steps > 1 and axis is self.lane and self.has_inner  # Each down its own columns.
            if steps and not walks_apart and self._is_whole(axis):
                short[axis] = short_rows.rounded_length(axis, self.target)
        return short

    def _is_whole(self, axis: Axis) -> bool:
        """Whether every task covers all of a short axis."""
        return not (self.transposed and axis is self.lane) or axis.extent <= TRANSPOSED_TILE

    def _least_transposed(self, size: int) -> int:
        return TRANSPOSE_PIECE // size

    def _sums_down_columns(self, lane: Axis) -> bool:
        """For few columns: in memory, each masked store would stall the next load. A short row has a
        register for each of its steps in any case."""
        is_kept = lane in self.short and self.outer[-2] in self.group.largest.folded
        return hint(lane.extent) <= _NARROW and not is_kept

    def _tile(self) -> tuple[Tiles, Tiles]:
        largest = self.group.largest
        inner_size = volume(axis for axis in largest.axes if axis not in self.group.outer)
        lanes = self._strip_bytes() // largest.widest if hint(inner_size) >= _TALL else MAX_VECTOR_BYTES
        shared = max((nest.size for nest in self.group.nests if nest.kind is Kind.PARTIAL), default=1)
        step = lanes if self.lane else self.rows_together
        least_rows = ceil_div(_WORK_PER_SHARE * shared, largest.size)
        return self._tiles_from(choose_tiles, inner_size, step, least_rows)

    def _strip_bytes(self) -> int:
        """The least width of a task that walks down columns. Cores that store to neighbouring strips take
        each other's lines, which costs more than it gains while one core's cache would hold everything."""
        stores = any(stage.inner and self.stores_to_memory(stage) for stage in self.stages)
        return _UNSHARED_STRIP if stores and hint(self.traffic) < CORE_CACHE else MAX_VECTOR_BYTES
