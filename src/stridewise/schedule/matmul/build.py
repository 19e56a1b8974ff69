"""Assembles the schedule of a group of matrix products on tensor cores."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Buffer, Terms, axes_of, stride_of, volume
from stridewise.ir.dtypes import F32
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis
from stridewise.schedule.build import Assembler, Result
from stridewise.schedule.bulk import map_operand
from stridewise.schedule.factors import find_products
from stridewise.schedule.launch import Launch
from stridewise.schedule.matmul.outline import MatmulOutline, Operand, Sweep
from stridewise.schedule.matmul.tilings import CHUNK_ROWS, CONSUMERS
from stridewise.schedule.matmul.tree import Copying, Matmul, MatmulSchedule, Matrix, Pass, Range, Staged
from stridewise.schedule.operands import Parameter
from stridewise.schedule.task import Task
from stridewise.schedule.teams import Block
from stridewise.schedule.translator import Masked, Translator
from stridewise.schedule.tree import Statement, Walk
from stridewise.targets import Gpu
from stridewise.targets.fragments import COLUMN, DEPTH, ELEMENT, PIECE, ROW, WARPGROUP, Tile

_BAND = 16  # Rows of tiles.
_WALKS = {Copying.BULK: Walk.BULK, Copying.PIECES: Walk.FACTOR, Copying.ELEMENTS: Walk.STRIDED}


def assemble_matmul(
    terms: Terms, group: Group, escaping: Collection[Buffer], gpu: Gpu, use_bulk: bool
) -> Launch | None:
    """None unless the group is products that tensor cores take. A dot product is better as a reduction."""
    found = find_products(terms, group)
    if not found or not (found.row or found.column):
        return None
    for result, (left, right, _) in found.products.items():
        if not (result.dtype is F32 and left.dtype is right.dtype and left.dtype in gpu.matrix_dtypes):
            return None
    launch = _MatmulAssembler(MatmulOutline(terms, found, escaping, gpu, use_bulk, aligned=True)).launch()
    if not (launch.maps or launch.aligned):
        return launch
    fallback = _MatmulAssembler(MatmulOutline(terms, found, escaping, gpu, use_bulk, aligned=False)).launch()
    return replace(launch, fallback=fallback)


class _Translator(Translator):
    def find_runs(self, accesses: Iterable[Masked]) -> None:
        """None: an interleaved access takes no mask, and a tile's ragged edge needs one."""


class _Task(Task):
    def translator(self, loops: list[Axis], lane: Axis | None) -> Translator:
        return _Translator(self.operands, loops, lane, self.windows)


class _MatmulAssembler(Assembler):
    outline: MatmulOutline

    def __init__(self, outline: MatmulOutline) -> None:
        super().__init__(outline)
        self.task = self.staging.task = _Task(outline, self.operands)
        self._outputs: list[Staged] = []
        self._aligned: dict[Buffer, int] = {}  # What the kernel assumes of each array's address.

    def launch(self) -> Launch:
        outline, operands, tiling = self.outline, self.operands, self.outline.tiling
        self._order_tasks()
        passes = tuple(map(self._pass, outline.sweeps))
        inputs = tuple(
            Staged(self._chunked(self._read(operand)), self._fragment(operand.load))
            for operand in outline.inputs.values()
        )
        (stage,) = outline.stages
        body = tuple(self._stage(stage))
        *batch, rows, columns = (Range(operands.number(a), *self.task.bounds(a)) for a in outline.outer)
        tasks, epilogue = operands.parameter("tasks", outline.tasks), (inputs, tuple(self._outputs))
        matmul = Matmul(
            tiling, outline.demands, tasks, tuple(batch), rows, columns, passes, *epilogue, outline.lanes
        )
        schedule = MatmulSchedule(body, tuple(operands.graph.nodes), matmul=matmul)
        specialised = outline.gpu.has_warpgroups
        threads = WARPGROUP + CONSUMERS if specialised else tiling.threads
        block = Block(threads, outline.demands.shared_bytes(tiling, outline.gpu), 1)
        report = outline.template, self.loads, self.traffic, outline.bulk_refusals
        launch = Launch(schedule, operands.parameters, outline.tasks, 0, self.work, *report, block)
        aligned = tuple((Parameter(0, buffer), alignment) for buffer, alignment in self._aligned.items())
        return replace(launch, maps=tuple(self.staging.maps), aligned=aligned, persistent=specialised)

    def _order_tasks(self) -> None:
        """Tasks go down each column of a band of tiles in turn. Those that run together then form a block
        that is nearly square, whose factors come from memory once and are shared through the cache."""
        outline, operands, term = self.outline, self.operands, self.operands.term
        down, across = (operands.parameter((a, "count"), outline.counts[a]) for a in outline.outer[-2:])
        number = term("task")
        if outline.batch:
            _, number = operands.divmod(number, operands.mul(down, across))
        band, within = operands.divmod(number, operands.mul(across, operands.integer(_BAND)))
        top = operands.mul(band, operands.integer(_BAND))
        column, row = operands.divmod(within, term("min", operands.sub(down, top), operands.integer(_BAND)))
        for axis, position in ((outline.row, operands.add(top, row)), (outline.column, column)):
            tile = operands.integer(outline.tiles[axis])
            self.task.confine(axis, operands.mul(position, tile), tile)

    def _pass(self, sweep: Sweep) -> Pass:
        tiling = self.outline.tiling
        extents = {ROW: tiling.rows, COLUMN: tiling.columns, DEPTH: tiling.depth}
        factors = [sweep.left, *sweep.rights.values()]
        left, *rights = (self._matrix(self._read(factor), extents) for factor in factors)
        self.traffic += sum(volume(axes_of(factor.load.attr.address)) * ELEMENT for factor in factors)
        self.work += volume([*self.outline.outer, sweep.depth]) * len(rights)
        results = tuple(map(self._fragment, sweep.rights))
        return Pass(self.operands.extent(sweep.depth), left, tuple(rights), results)

    def _fragment(self, load: Node) -> Node:
        """The term that stands in for a load."""
        counters = map(self.operands.counter, self.outline.outer[-2:])
        term = self.operands.term("fragment", *counters, dtype=load.dtype, attr=len(self.handed_over))
        self.handed_over[load.attr] = term
        return term

    def _read(self, operand: Operand) -> Operand:
        self._note(operand.load.attr, _WALKS[operand.copying])
        if operand.refusal:
            self.outline.bulk_refusals[operand.load.attr.buffer] = operand.refusal
        return operand

    def _chunked(self, operand: Operand) -> Matrix:
        return self._matrix(operand, {ROW: CHUNK_ROWS, COLUMN: self.outline.tiling.chunk_columns})

    def _matrix(self, operand: Operand, extents: dict[str, int]) -> Matrix:
        (load, named, copying, _), (slow, fast) = operand, operand.axes
        access, dtype = load.attr, load.dtype
        tile, axes = Tile(slow, fast, extents[slow], extents[fast]), list(named.values())
        if copying is Copying.BULK:
            batch, maps = self.outline.batch, self.staging.maps
            maps.append(map_operand(access, batch + axes, (*[1] * len(batch), *tile.box), tile.span))
            return Matrix(dtype, tile, copying, len(maps) - 1)
        if copying is Copying.PIECES:
            self._assume(access.buffer, PIECE * ELEMENT)
        dense = self.operands.integer(ELEMENT)
        strides = [dense if stride_of(load, a) == ELEMENT else self.staging.stride(load, a) for a in axes]
        memory = self.task.translator([], None).memory(access, Walk.STRIDED)
        return Matrix(dtype, tile, copying, 0, self.staging.corner(load, axes), tuple(strides), memory)

    def _assume(self, buffer: Buffer, alignment: int) -> None:
        if not (buffer.temporary or buffer.node.op == "buffer"):  # Those that a program makes are aligned.
            self._aligned[buffer] = max(alignment, self._aligned.get(buffer, 1))

    def _stores(self, translator: Translator, results: list[Result]) -> list[Statement]:
        staged, values = self.outline.outputs, {result.access: result.value for result in results}
        self._outputs = [Staged(self._chunked(operand), values[access]) for access, operand in staged.items()]
        stores = super()._stores(translator, [r for r in results if r.access not in staged])
        for access, walk in translator.walks.items():
            if walk is Walk.FORWARD and self.outline.lanes > 1:
                self._assume(access.buffer, self.outline.lanes * access.address.terms[self.outline.column])
        return stores
