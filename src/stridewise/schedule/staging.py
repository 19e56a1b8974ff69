"""What fills a task's scratch before its loops read it: transposes, repeated rows and bulk copies."""

from __future__ import annotations

import math
from collections.abc import Sequence

from stridewise.fusion.nest import Access, stride_of
from stridewise.ir.dtypes import SIGNED
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis, Index
from stridewise.ir.sizes import round_up
from stridewise.schedule import tree
from stridewise.schedule.bulk import Bulk, MapOperand, map_operand
from stridewise.schedule.gpu_outline import GpuOutline
from stridewise.schedule.operands import Window
from stridewise.schedule.task import Task
from stridewise.schedule.teams import tile_pitch
from stridewise.schedule.tree import LINE, MAX_VECTOR_BYTES, PIPELINE_DEPTH, TRANSPOSE_BLOCK


class Staging:
    """`incoming` says where each staged load is then found, and `outgoing` where to put a staged store."""

    def __init__(self, task: Task) -> None:
        self.task, self.operands = task, task.operands
        self.incoming: dict[Access, Access] = {}
        self.outgoing: dict[Access, Access] = {}
        self.maps: list[MapOperand] = []

    def stride(self, load: Node, axis: Axis | None) -> Node:
        stride = stride_of(load, axis)
        return self.operands.parameter((axis, stride), stride)

    def corner(self, load: Node, axes: Sequence[Axis]) -> Node:
        """The address of a load where this task starts along each of the axes."""
        operands, access = self.operands, load.attr
        corner = access._replace(address=access.address.substitute(dict.fromkeys(axes, Index.of(0))))
        translator = self.task.translator(self.task.outline.outer, None)
        address = operands.add(*translator.pointer(corner))
        if access.buffer in self.task.windows:  # Scratch begins where the task does.
            return address
        for axis, start in self.task.origins(axes).items():
            address = operands.add(address, operands.mul(start, self.stride(load, axis)))
        return address

    def transpose(self, load: Node, lane: Axis, prefetch: Node) -> tree.Transpose:
        task, outline, size = self.task, self.task.outline, load.dtype.size
        row = outline.transposed
        assert row
        margin = round_up(TRANSPOSE_BLOCK * size, LINE)
        pitch = round_up(outline.tiles.get(lane, lane.extent) * size, LINE) + margin
        if isinstance(outline, GpuOutline):
            pitch = tile_pitch(size)
        lead = TRANSPOSE_BLOCK * pitch + margin
        buffer = task.reserve(outline.tiles[row] * pitch, task.origins([row, lane]), load, lead)
        staged = load.attr._replace(buffer=buffer, address=Index({row: pitch, lane: size}))
        self.incoming[load.attr] = staged
        memory = task.translator([], None).memory
        sides = (memory(side, tree.Walk.STRIDED) for side in (load.attr, staged))
        element, extents = tree.Element(SIGNED[size], *sides), (task.length(row), task.length(lane))
        source = self.corner(load, [row, lane]), self.stride(load, lane)
        scratch = task.windows[buffer].base, self.operands.parameter((row, pitch), pitch)
        block = TRANSPOSE_BLOCK if row.extent >= TRANSPOSE_BLOCK else tree.TRANSPOSE_PIECE // size
        return tree.Transpose(element, *extents, *source, *scratch, prefetch, block)

    def repeat(self, load: Node, lane: Axis, period: int) -> tree.For:
        """Lay a short row out in scratch again and again, so that a vector may start anywhere in it."""
        task, operands, size = self.task, self.operands, load.dtype.size
        place = Axis(period + round_up(MAX_VECTOR_BYTES // size, period))
        length = operands.parameter((load, "period"), period)
        buffer = task.reserve(place.extent * size, {}, load)
        source = Access(load.attr.buffer, load.attr.address.substitute({lane: Index.of(place)}), SIGNED[size])
        translator = task.translator([place], place)
        value = translator.load(source)
        site, _ = translator.site(Access(buffer, Index({place: size}), SIGNED[size]))
        # A step reads from the start of the turn that its first lane is in.
        turn = operands.mul(operands.quotient(operands.counter(lane), length), length)
        task.windows[buffer] = Window(task.windows[buffer].base, {lane: turn})
        self.incoming[load.attr] = load.attr._replace(buffer=buffer, address=Index({lane: size}))
        return task.loop(place, place, [tree.Store(site, (value,))])

    def pipeline(self, bulk: Bulk, node: Node) -> tuple[tree.Pipeline, tree.Await]:
        """A pipeline without its body, and the wait for a step. The stepped axis then covers one step."""
        task, operands, term, integer = self.task, self.operands, self.operands.term, self.operands.integer
        number, chunk = operands.number(Axis(0)), operands.parameter("chunk", bulk.chunk)
        step, steps = term("counter", attr=number), self._pieces(bulk.stepped, chunk)
        start = operands.add(task.bounds(bulk.stepped)[0], operands.mul(step, chunk))
        task.confine(bulk.stepped, start, chunk)
        slot = term("and", step, integer(PIPELINE_DEPTH - 1))
        barriers = task.windows[task.reserve(8 * PIPELINE_DEPTH, {}, node)].base
        barrier = operands.add(barriers, operands.mul(slot, integer(8)))
        parity = term("and", operands.quotient(step, integer(PIPELINE_DEPTH)), integer(1))
        loads = tuple(self._copy(bulk, access, slot, self.incoming) for access in bulk.loads)
        stores = tuple(self._copy(bulk, access, slot, self.outgoing) for access in bulk.stores)
        width = operands.parameter("box", bulk.box[-1])
        boxes = self._pieces(bulk.axes[-1], width)
        pipeline = tree.Pipeline(number, steps, boxes, width, barrier, loads, stores, ())
        return pipeline, tree.Await(barrier, parity, ())

    def _pieces(self, axis: Axis, length: Node) -> Node:
        """How many of this length cover the task's part of an axis."""
        operands, one = self.operands, self.operands.integer(1)
        return operands.add(operands.quotient(operands.sub(self.task.length(axis), one), length), one)

    def _copy(self, bulk: Bulk, access: Access, slot: Node, places: dict[Access, Access]) -> tree.Copy:
        task, operands, dtype, size = self.task, self.operands, access.dtype, bulk.slot_bytes(access)
        origins = task.origins(bulk.axes[-2:])
        buffer = task.reserve(PIPELINE_DEPTH * size, origins, access.buffer.node)
        offset = operands.mul(slot, operands.parameter((buffer, "slot"), size))
        task.windows[buffer] = window = Window(operands.add(task.windows[buffer].base, offset), origins)
        strides = zip(bulk.axes[::-1], (dtype.size, bulk.columns * dtype.size), strict=False)
        places[access] = Access(buffer, Index(dict(strides)), dtype)
        self.maps.append(map_operand(access, bulk.axes, bulk.box))
        box_bytes = operands.parameter((buffer, "box"), math.prod(bulk.box) * dtype.size)
        return tree.Copy(len(self.maps) - 1, window.base, box_bytes, tuple(task.origins(bulk.axes).values()))
