"""What one task of a kernel has to itself: its tile, its scratch, and its shares of split reductions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from stridewise.fusion.nest import Access, Buffer, Nest
from stridewise.ir.dtypes import DType
from stridewise.ir.graph import Node
from stridewise.ir.index import Atom, Axis, Index
from stridewise.ir.layout import dense_strides
from stridewise.ir.sizes import round_up
from stridewise.schedule.gpu_outline import GpuOutline
from stridewise.schedule.operands import Operands, Parameter, Region, Window
from stridewise.schedule.outline import Outline
from stridewise.schedule.translator import Translator
from stridewise.schedule.tree import BULK_ALIGNMENT, LINE, MAX_VECTOR_BYTES, TEAM_HEADER, For, Statement


class Task:
    def __init__(self, outline: Outline, operands: Operands) -> None:
        self.outline, self.operands = outline, operands
        self.windows: dict[Buffer, Window] = {}
        self.scratch = 0
        self._coordinates: dict[Axis, Node] = {}
        self._bounds: dict[Axis, tuple[Node, Node]] = {}
        rest = operands.term("task")
        for axis in reversed(outline.outer):
            coordinate = rest
            if axis is not outline.outer[0]:
                count = operands.parameter((axis, "count"), outline.counts[axis])
                rest, coordinate = operands.divmod(rest, count)
            tile = operands.parameter((axis, "tile"), outline.tiles[axis])
            self._coordinates[axis] = coordinate
            self.confine(axis, operands.mul(coordinate, tile), tile)
        if isinstance(outline, GpuOutline) and outline.sliced:
            length, rank = operands.parameter("slice", outline.slice), operands.term("rank")
            self.confine(outline.sliced, operands.mul(rank, length), length)

    def confine(self, axis: Axis, start: Node, length: Node) -> None:
        """From here on, an axis's loop covers only this part of it."""
        operands = self.operands
        self._bounds[axis] = start, operands.term("min", operands.add(start, length), operands.extent(axis))

    def bounds(self, axis: Axis) -> tuple[Node, Node]:
        return self._bounds.get(axis) or (self.operands.integer(0), self.operands.extent(axis))

    def origins(self, axes: Sequence[Axis]) -> dict[Axis, Node]:
        return {axis: self.bounds(axis)[0] for axis in axes}

    def length(self, axis: Axis) -> Node:
        start, stop = self.bounds(axis)
        return self.operands.sub(stop, start)

    def loop(self, axis: Axis, lane: Axis | None, body: Sequence[Statement]) -> For:
        most = self.outline.short.get(axis, 0) if axis is lane else 0
        assert not most or self.outline.counts.get(axis, 1) == 1
        is_full = bool(most) and axis.extent == most
        return For(self.operands.number(axis), *self.bounds(axis), axis is lane, tuple(body), most, is_full)

    def translator(self, loops: list[Axis], lane: Axis | None) -> Translator:
        return Translator(self.operands, loops, lane, self.windows)

    def reserve(self, size: int, origins: Mapping[Axis, Node | None], node: Node, lead: int = 0) -> Buffer:
        """Scratch memory of this thread's, with `lead` spare bytes before it."""
        operands, buffer = self.operands, Buffer(node, size, True)
        if isinstance(self.outline, GpuOutline):
            start = operands.parameter(buffer, TEAM_HEADER + self.scratch)
            self.scratch += round_up(size, BULK_ALIGNMENT)
            stride = Parameter(self.scratch)
        else:
            start = operands.parameter(buffer, Parameter(self.scratch + lead, Region.SCRATCH))
            self.scratch += round_up(lead + size, LINE) + LINE
            stride = Parameter(0, Region.SCRATCH_PITCH)
        pitch = operands.parameter("scratch", 0)
        operands.parameters[pitch.attr] = stride  # On a GPU it grows with each reservation.
        mine = operands.mul(operands.term("worker"), pitch)
        self.windows[buffer] = Window(operands.add(start, mine), origins)
        return buffer

    def scratch_row(self, node: Node, kept: list[Axis], dtype: DType) -> Access:
        """Room for the values of one outer index: a vector each, if vectors run along an outer axis."""
        lane = self.outline.lane
        unit = MAX_VECTOR_BYTES if lane else dtype.size
        origins = {lane: None} if lane else self.origins([a for a in kept if a is self.outline.sliced])
        size, together = self.outline.row_length(kept) * unit, self.outline.rows_together
        buffer = self.reserve(size * together, origins, node)
        if together > 1:  # Each of the interleaved rows has its own.
            operands, window = self.operands, self.windows[buffer]
            row = operands.counter(self.outline.outer[-1])
            slot = operands.term("and", row, operands.integer(together - 1))
            offset = operands.mul(slot, operands.parameter((buffer, "slot"), size))
            self.windows[buffer] = window._replace(base=operands.add(window.base, offset))
        strides: dict[Atom, int] = dict(zip(kept, dense_strides([a.extent for a in kept], unit), strict=True))
        return Access(buffer, Index(strides | {lane: dtype.size} if lane else strides), dtype)

    def place_share(self, nest: Nest) -> None:
        """Point a split reduction at this task's share, and tell its finisher how many there are."""
        assert nest.tasks and nest.target
        operands, buffer = self.operands, nest.target.buffer
        if buffer in self.windows:
            return
        base, count = operands.parameter(buffer, Parameter(0, buffer)), 1
        for axis in (axis for axis in reversed(self.outline.outer) if axis in nest.folded):
            stride = operands.parameter((buffer, axis), buffer.size * count)
            base = operands.add(base, operands.mul(self._coordinates[axis], stride))
            count *= self.outline.counts[axis]
        nest.tasks.count, buffer.size = count, buffer.size * count
        self.windows[buffer] = Window(base, {}, on_chip=False)
