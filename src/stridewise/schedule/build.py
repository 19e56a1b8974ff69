"""Assembles the loop tree of a group. One template covers them all:

    task = a tile of the outer axes
    for each outer index in the tile:
        for each stage:
            for each inner index of the stage:
                compute, fold and store

Vectors run along the axis that is fastest in memory. If that is an inner axis, this is the rows
schedule; if an outer one, the tile schedule, or with inner loops the columns schedule. A reduction
over outer axes leaves each task's share for a later kernel.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from stridewise.fusion.nest import Access, Buffer, Kind, Nest, axes_of, volume
from stridewise.ir import sizes
from stridewise.ir.dtypes import SIGNED
from stridewise.ir.graph import Node, reachable
from stridewise.ir.index import Axis, Index
from stridewise.ir.kernel import Space
from stridewise.ir.ops import identity
from stridewise.ir.sizes import hint
from stridewise.schedule.bulk import MapOperand
from stridewise.schedule.gpu_outline import GpuOutline
from stridewise.schedule.operands import Operands, Parameter, Region, Translator
from stridewise.schedule.outline import Outline
from stridewise.schedule.stages import Stage
from stridewise.schedule.staging import Staging
from stridewise.schedule.task import Task
from stridewise.schedule.teams import Block, pack
from stridewise.schedule.tree import (
    MAX_VECTOR_BYTES,
    Await,
    Check,
    Evaluate,
    Fold,
    Prefetch,
    Schedule,
    Statement,
    Store,
    Team,
    Walk,
)

# A kernel that touches more than these waits for memory; and leaves nothing useful in the cache.
_PREFETCHING_BYTES, _STREAMING_BYTES = 32 << 20, 64 << 20
_AHEAD = 4096  # Bytes.


@dataclass(frozen=True)
class Launch:
    """A schedule, and the numbers to run it with."""

    schedule: Schedule
    parameters: list[Parameter]
    tasks: int
    scratch: int  # Bytes for each thread.
    work: int  # Roughly, scalar instructions.
    template: str
    loads: dict[Buffer, dict[Walk, None]]
    traffic: int  # The bytes that it must move at least.
    bulk_refusals: dict[Buffer, str]
    block: Block | None = None  # On a GPU, where `tasks` counts blocks, or clusters of them.
    maps: tuple[MapOperand, ...] = ()
    fallback: Launch | None = None  # What to run instead when a map or one of `aligned` is misaligned.
    aligned: tuple[tuple[Parameter, int], ...] = ()  # Addresses, and what each must be a multiple of.
    persistent: bool = False  # Blocks loop over the tasks, so one for each multiprocessor is enough.
    overwrites: bool = False  # Whether it writes to an argument.


class Result(NamedTuple):
    access: Access
    value: Node
    combiner: str | None = None


class Assembler:
    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        gpu = outline.gpu if isinstance(outline, GpuOutline) else None
        self.operands = Operands(self._space, gpu.has_buffers) if gpu else Operands()
        self.task = Task(outline, self.operands)
        self.staging = Staging(self.task)
        self.work = 0  # Beyond that of the nests.
        self.waiting: Await | None = None
        self.traffic = self._traffic()
        self.handed_over: dict[Access, Node | Access] = {}  # What stands in for a load.
        self.spilled: dict[Access, Access] = {}  # The same, once the stage that computes it is over.
        self.closing: dict[Axis, list[Statement]] = {}  # What follows each loop.
        self.loads: dict[Buffer, dict[Walk, None]] = {}

    def launch(self) -> Launch:
        outline, operands, task = self.outline, self.operands, self.task
        body = self._body()
        work = self.work + volume(outline.group.largest.axes) * len(outline.staged)
        for nest in outline.group.nests:
            work += volume(nest.axes) * (nest.cost + 1) * max(nest.value.dtype.size // 4, 1)
        team, block, tasks, scratch = None, None, outline.tasks, task.scratch
        if isinstance(outline, GpuOutline):
            width, count = operands.parameter("width", outline.width), operands.parameter("tasks", tasks)
            team = Team(width, count, outline.cluster, len(self.staging.maps))
            limits = outline.gpu.shared_bytes, outline.gpu.warp
            tasks, threads, shared = sizes.call(pack, tasks, outline.width, scratch, *limits)
            block, scratch = Block(threads, shared, outline.cluster), 0
        tree = Schedule(tuple(body), tuple(operands.graph.nodes), team)
        report = outline.template, self.loads, self.traffic, outline.bulk_refusals
        maps, overwrites = tuple(self.staging.maps), any(n.writes_argument for n in outline.group.nests)
        return Launch(
            tree, operands.parameters, tasks, scratch, work, *report, block, maps, overwrites=overwrites
        )

    def _body(self) -> list[Statement]:
        outline, staging = self.outline, self.staging
        setup = [statement for stage, nest in outline.nests() for statement in self._begin_share(stage, nest)]
        setup += [statement for each in outline.repeated.items() for statement in self._repeat(*each)]
        tiles, tiled = self._tiles()
        pipeline = None
        if outline.bulk:
            pipeline, self.waiting = staging.pipeline(outline.bulk, outline.group.largest.node)
            for access in outline.bulk.loads:
                self._note(access, Walk.BULK)
        self.handed_over |= staging.incoming
        body = [statement for stage in outline.stages for statement in self._stage(stage)]
        for axis in reversed(outline.outer):
            body = [*tiles * (axis is tiled), *self._loops([axis], outline.lane, body)]
        return [pipeline._replace(body=tuple(body))] if pipeline else [*setup, *body]

    def _tiles(self) -> tuple[list[Statement], Axis | None]:
        """What fills tiles of scratch, and the outermost loop over those."""
        tiles: list[Statement] = []
        for load, lane in self.outline.staged.items():
            tiles.append(self.staging.transpose(load, lane, self._exceeds(_PREFETCHING_BYTES)))
            self._note(load.attr, Walk.TRANSPOSED)
        return tiles, self.outline.transposed

    def _repeat(self, load: Node, period: int) -> list[Statement]:
        """Lay a short row out in scratch again and again, so that a vector may start anywhere in it."""
        operands, lane, size = self.operands, self.outline.lane, load.dtype.size
        assert lane
        place, length = Axis(period + MAX_VECTOR_BYTES // size), operands.parameter((load, "period"), period)
        buffer = self.task.reserve(place.extent * size, {}, load)
        translator = self.task.translator([place], place)
        source = Access(load.attr.buffer, load.attr.address.substitute({lane: Index.of(place)}))
        value, _ = translator.site(source, SIGNED[size], operands.true)
        fill = self._stores(translator, [Result(Access(buffer, Index({place: size})), value)])
        turns = operands.term("quotient", operands.counter(lane), length, attr=True)
        self.task.windows[buffer] = self.task.windows[buffer]._replace(
            origins={lane: operands.mul(turns, length)}
        )
        self.staging.incoming[load.attr] = Access(buffer, Index({lane: size}), load.attr.swapped)
        self._note(load.attr, Walk.REPEATED)
        return self._loops([place], place, fill)

    def _note(self, access: Access, walk: Walk) -> None:
        self.loads.setdefault(access.buffer, {})[walk] = None

    def _space(self, buffer: Buffer) -> Space:
        nests = self.outline.group.nests
        overwritten = buffer.node.op == "argument" and any(nest.writes_argument for nest in nests)
        return Space.GLOBAL if overwritten or self.outline.group.stores(buffer) else Space.READ_ONLY

    def _loops(self, axes: list[Axis], lane: Axis | None, body: list[Statement]) -> list[Statement]:
        for axis in reversed(axes):
            body = [self.task.loop(axis, lane, body), *self.closing.pop(axis, ())]
        return body

    def _traffic(self) -> int:
        group, total = self.outline.group, 0
        touched: dict[tuple[Buffer, bool], dict[Index, int]] = {}
        for nest in group.nests:
            uses = [(t.attr, t.dtype, False) for t in nest.loads if not group.stores(t.attr.buffer)]
            uses += [(nest.target, nest.value.dtype, True)] if nest.target else []
            for (buffer, address, _), dtype, stored in uses:
                if self.outline.in_memory(buffer):
                    count = volume(set(axes_of(address)) if address.is_affine else nest.axes)
                    touched.setdefault((buffer, stored), {})[address] = count * dtype.size
        for each in touched.values():
            span = max((a.high for a in each), key=hint) - min((a.low for a in each), key=hint) + 8
            total += min(sum(each.values()), span, key=hint)
        return total

    def _exceeds(self, size: int) -> Node:
        return self.operands.parameter(("exceeds", size), sizes.minimum(self.traffic // size, 1))

    def _begin_share(self, stage: Stage, nest: Nest) -> list[Statement]:
        """Find this task's share of a split reduction, and start it from the identity if it is added into."""
        if nest.kind is Kind.PARTIAL:
            self.task.place_share(nest)
        if not self.outline.summed_in_memory(stage, nest):
            return []
        assert nest.target and nest.combiner
        kept, dtype = [axis for axis in nest.axes if axis not in nest.folded], nest.value.dtype
        lane = kept[-1] if kept else None
        start = Result(nest.target, self.operands.graph.constant(identity(nest.combiner, dtype), dtype))
        return self._loops(kept, lane, self._stores(self.task.translator(kept, lane), [start]))

    def _stage(self, stage: Stage) -> list[Statement]:
        outline, operands, lane = self.outline, self.operands, self.outline.lane_of(stage)
        translator = self.task.translator(outline.loops(stage), lane)
        translator.redirected = self.handed_over
        loads = [load for nest in stage.nests for load in nest.loads]
        translator.find_runs((load.attr, load.dtype) for load in loads if load.attr not in self.handed_over)
        overwrites = any(nest.writes_argument for nest in outline.group.nests)
        body: list[Statement] = []
        results: dict[Axis | None, list[Result]] = {}  # By the loop that they follow.
        for nest in stage.nests:
            translator.translate(nest.terms)
            value, scope = translator.get(nest.value), outline.fold_scope(stage, nest)
            if nest.kind is Kind.CHECK:
                status = operands.parameter("status", Parameter(0, Region.STATUS))
                body.append(Check(value, status, operands.parameter(nest, nest.node.id + 1)))
                continue
            if overwrites and not (nest.writes_argument or stage.inner):
                body.append(Evaluate(value))
            if scope:
                body.append(fold := self._fold(stage, nest, value, scope))
                value, scope = fold.result, None if fold.running else scope
            results.setdefault(scope, []).extend(self._results(stage, nest, value))
        for load in loads:
            results.setdefault(None, []).extend(self._carry(load.attr, translator.get(load)))
        if self.waiting and outline.bulk and any(load.attr in outline.bulk.loads for load in loads):
            ordinary = [translator.get(load) for load in loads if load.attr not in self.handed_over]
            body.insert(0, self.waiting._replace(first=tuple(t for t in ordinary if _is_direct(t))))
        for access, walk in translator.walks.items():
            if access.buffer not in self.task.windows:
                self._note(access, walk)
        body += [*self._prefetches(stage, translator), *self._stores(translator, results.get(None, []))]
        for scope in filter(None, results):
            outside = outline.loops(stage, scope)
            finisher = self.task.translator(outside, lane if lane in outside else None)
            self.closing.setdefault(scope, []).extend(self._stores(finisher, results[scope]))
        self.handed_over |= self.spilled
        return self._loops(stage.loops, lane, body)

    def _fold(self, stage: Stage, nest: Nest, value: Node, scope: Axis) -> Fold:
        assert nest.combiner
        operands, running = self.operands, nest.kind is Kind.SCAN
        enclosing = self.outline.loops(stage, None if running else scope)
        unique = len(operands.graph.nodes)  # Terms are interned, and no two folds may share one.
        attr = unique, operands.number(enclosing[-1]) if enclosing else None
        result = operands.term("folded", *map(operands.counter, enclosing), dtype=value.dtype, attr=attr)
        return Fold(result, nest.combiner, value, operands.number(scope), running)

    def _results(self, stage: Stage, nest: Nest, value: Node) -> list[Result]:
        """Where a nest's value is stored, if anywhere. Later nests of the group take it from the chip."""
        outline, target, lane = self.outline, nest.target, self.outline.lane_of(stage)
        assert target
        if nest.kind is Kind.PARTIAL:
            summed = outline.summed_in_memory(stage, nest)
            if lane and lane in summed:
                attr = (nest.combiner, self.operands.number(lane))
                value = self.operands.term("across", value, dtype=value.dtype, attr=attr)
            return [Result(target, value, nest.combiner if summed else None)]
        if nest.writes_argument or nest.kind is Kind.SCATTER:
            return [Result(target, value, nest.combiner)]
        self.handed_over[target] = value
        if target.buffer in outline.through_memory:
            self.spilled[target] = target
        stored = [Result(target, value)] if outline.in_memory(target.buffer) else []
        return stored + self._carry(target, value)

    def _carry(self, access: Access, value: Node) -> list[Result]:
        """The store that keeps a value for a later stage, the first time that there is one to keep."""
        if access not in self.outline.carried or access in self.spilled:
            return []
        self.spilled[access] = self.task.scratch_row(value, *self.outline.carried[access])
        return [Result(self.spilled[access], value)]

    def _stores(self, translator: Translator, results: list[Result]) -> list[Statement]:
        results = [
            result._replace(access=self.staging.outgoing.get(result.access, result.access))
            for result in results
        ]
        translator.find_runs((access, value.dtype) for access, value, combiner in results if not combiner)
        stores: dict[Node, Store] = {}
        for access, value, combiner in results:
            site, member = translator.site(access, value.dtype, self.operands.true)
            values: list[Node | None] = list(
                stores[site].values if site in stores else [None] * site.attr.run
            )
            values[member] = value
            dense = site.attr.walk in (Walk.FORWARD, Walk.INTERLEAVED) and all(values)
            fresh = access.buffer not in self.task.windows and access.buffer.node.op != "argument"
            stream = (
                self._exceeds(_STREAMING_BYTES)
                if dense and fresh and not combiner and not self.operands.spaces
                else None
            )
            stores[site] = Store(site, tuple(values), combiner, stream)
        return list(stores.values())

    def _prefetches(self, stage: Stage, translator: Translator) -> list[Statement]:
        """Keep memory busy. A single pass fetches a little ahead. The last of several passes over a row
        works from the cache, so it fetches a later row, as does a strip of a stencil."""
        outline, lane = self.outline, translator.lane
        passes = [other for other in outline.stages if other.inner] or [stage]
        if stage is not passes[-1] or not lane or (outline.lane and stage.inner) or self.operands.spaces:
            return []
        leading: dict[Buffer, Node] = {}
        loads = [load for other in passes for nest in other.nests for load in nest.loads]
        for load in sorted(loads, key=_lead):
            strides, size = load.attr.address.terms, load.dtype.size
            dense = strides.get(lane) in (size, -size) or translator.walks.get(load.attr) is Walk.INTERLEAVED
            if dense and set(strides) == set(translator.loops) and load.attr not in self.handed_over:
                leading[load.attr.buffer] = load
        stores = any(
            n.kind is Kind.STORE and n.target and outline.in_memory(n.target.buffer) for n in stage.nests
        )
        prefetches: list[Statement] = []
        for load in leading.values():
            address = load.attr.address
            ahead = address + self._distance(address, translator.loops, len(passes) > 1)
            pointer = translator.pointer(load.attr._replace(address=ahead), load.dtype.size)
            wanted = self._exceeds(_PREFETCHING_BYTES) if stores else None
            prefetches.append(Prefetch(*pointer, abs(address.terms[lane]), wanted))
        return prefetches

    def _distance(self, address: Index, loops: list[Axis], revisits: bool) -> int:
        """How many bytes ahead to prefetch."""
        outline, backward = self.outline, hint(address.terms[loops[-1]]) < 0
        row = loops[-2] if len(loops) > 1 and (outline.rereads_rows or backward) else None
        row = outline.outer[-1] if revisits and outline.outer else row
        if not row:
            return _AHEAD // (4 if outline.transposed else 1) * (-1 if backward else 1)
        pitch = address.terms[row]
        return pitch * max(_AHEAD // 2 // abs(hint(pitch)), 1)


def _lead(load: Node) -> tuple[bool, int]:
    """Of a buffer's loads, the greatest by this meets new memory first. A masked one that lies far off, like
    the end that a roll brings around, is seldom live."""
    address = load.attr.address
    offset, span = hint(address.constant), hint(address.high - address.low)
    return load.args[0].op == "constant" or 4 * abs(offset) < span, offset


def _is_direct(load: Node) -> bool:
    """Whether a load needs no other, nor any fold, to know its address and mask."""
    return not any(term.op in ("load", "folded") for term in reachable(load.args)) and load.op == "load"
