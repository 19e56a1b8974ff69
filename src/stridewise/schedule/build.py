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

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from stridewise.fusion.nest import Access, Buffer, Kind, Nest, is_masked, mask_of, stride_of, volume
from stridewise.ir import sizes
from stridewise.ir.graph import Node, reachable
from stridewise.ir.index import Axis
from stridewise.ir.kernel import Space
from stridewise.ir.ops import identity
from stridewise.schedule.cpu_outline import CpuOutline
from stridewise.schedule.gpu_outline import GpuOutline
from stridewise.schedule.launch import Launch
from stridewise.schedule.operands import Operands, Parameter, Region
from stridewise.schedule.outline import Outline
from stridewise.schedule.prefetch import loads_to_prefetch, worthwhile_bytes
from stridewise.schedule.stages import Stage
from stridewise.schedule.staging import Staging
from stridewise.schedule.task import Task
from stridewise.schedule.teams import Block, pack
from stridewise.schedule.translator import Translator
from stridewise.schedule.tree import (
    LAST_LEVEL_CACHE,
    Await,
    Check,
    Evaluate,
    Fold,
    For,
    Prefetch,
    Schedule,
    Statement,
    Store,
    Team,
    Walk,
)

_ONE_AT_A_TIME = 20  # The work of moving an element alone, beside that of an instruction on one lane.
_STREAMING_BYTES = 2 * LAST_LEVEL_CACHE  # A kernel that touches more leaves nothing useful in the cache.


class Result(NamedTuple):
    """A value to be stored, or folded by `combiner` into what is there."""

    access: Access
    value: Node
    combiner: str | None = None


class Assembler:
    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.gpu = outline.gpu if isinstance(outline, GpuOutline) else None
        cpu = outline.target if isinstance(outline, CpuOutline) else None
        self.operands = Operands(self._space, self.gpu.has_buffers) if self.gpu else Operands(permuting=cpu)
        self.task = Task(outline, self.operands)
        self.staging = Staging(self.task)
        self.work = 0  # Beyond that of the nests.
        self.waiting: Await | None = None
        self.traffic = outline.traffic
        self.handed_over: dict[Access, Node | Access] = {}  # What stands in for a load.
        self.spilled: dict[Access, Access] = {}  # The same, once the stage that computes it is over.
        self.closing: dict[Axis, list[Statement]] = {}  # What follows each loop.
        self.loads: dict[Buffer, dict[Walk, None]] = {}

    def launch(self) -> Launch:
        outline, operands, task = self.outline, self.operands, self.task
        body = self._body()
        team, block, tasks, scratch = None, None, outline.tasks, task.scratch
        if isinstance(outline, GpuOutline):
            width, count = operands.parameter("width", outline.width), operands.parameter("tasks", tasks)
            team = Team(width, count, outline.cluster, len(self.staging.maps))
            limits = outline.gpu.shared_bytes, outline.gpu.warp
            tasks, threads, shared = sizes.call(pack, tasks, outline.width, scratch, *limits)
            block, scratch = Block(threads, shared, outline.cluster), 0
        tree = Schedule(tuple(body), tuple(operands.graph.nodes), team)
        report = outline.template, self.loads, self.traffic, outline.bulk_refusals
        launch = Launch(tree, operands.parameters, tasks, scratch, self._total_work(), *report, block)
        return replace(launch, maps=tuple(self.staging.maps), overwrites=outline.group.writes_argument)

    def _total_work(self) -> int:
        """On a CPU, moving a byte takes about as long as an instruction on one lane."""
        outline = self.outline
        work = self.work + volume(outline.group.largest.axes) * len(outline.staged)
        for nest in outline.group.nests:
            work += volume(nest.axes) * (nest.cost + 1) * max(nest.value.dtype.size // 4, 1)
        return work if self.gpu else sizes.maximum(work, self.traffic)

    def _body(self) -> list[Statement]:
        outline, staging = self.outline, self.staging
        setup = [statement for stage, nest in outline.nests() for statement in self._begin_share(stage, nest)]
        for load, (lane, period) in outline.repeated.items():
            setup.append(staging.repeat(load, lane, period))
            self._note(load.attr, Walk.REPEATED)
        tiles, tiled = self._tiles()
        pipeline = None
        if outline.bulk:
            pipeline, self.waiting = staging.pipeline(outline.bulk, outline.group.largest.node)
            for access in outline.bulk.loads:
                self._note(access, Walk.BULK)
        self.handed_over |= staging.incoming
        body = [statement for stage in outline.stages for statement in self._stage(stage)]
        for axis in reversed(outline.outer):
            loop, *closing = self._loops([axis], outline.lane, body)
            assert isinstance(loop, For)
            together = outline.rows_together if axis is outline.outer[-1] else 1
            body = [*tiles * (axis is tiled), loop._replace(together=together), *closing]
        return [pipeline._replace(body=tuple(body))] if pipeline else [*setup, *body]

    def _tiles(self) -> tuple[list[Statement], Axis | None]:
        """What fills tiles of scratch, and the outermost loop over those."""
        tiles: list[Statement] = []
        for load, lane in self.outline.staged.items():
            prefetch = self._exceeds(LAST_LEVEL_CACHE) or self.operands.integer(0)
            tiles.append(self.staging.transpose(load, lane, prefetch))
            self._note(load.attr, Walk.TRANSPOSED)
        return tiles, self.outline.transposed

    def _note(self, access: Access, walk: Walk) -> None:
        self.loads.setdefault(access.buffer, {})[walk] = None

    def _space(self, buffer: Buffer) -> Space:
        group = self.outline.group
        overwritten = buffer.node.op == "argument" and group.writes_argument
        return Space.GLOBAL if overwritten or group.stores(buffer) else Space.READ_ONLY

    def _loops(self, axes: list[Axis], lane: Axis | None, body: list[Statement]) -> list[Statement]:
        for axis in reversed(axes):
            body = [self.task.loop(axis, lane, body), *self.closing.pop(axis, ())]
        return body

    def _exceeds(self, size: int) -> Node | None:
        """A parameter that is nonzero if the kernel moves that many bytes. None stands for no, so that the
        usual kernel is spared the code for data that outgrows the cache."""
        if sizes.is_static(self.traffic) and self.traffic < LAST_LEVEL_CACHE <= size:
            return None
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
        loads = stage.loads
        whole = [load for load in loads if not is_masked(load)]  # Only these can stand in for others.
        separable = loads if self.operands.permuting and self.operands.permuting.cheap_masks else whole
        translator.find_runs((x.attr, mask_of(x)) for x in separable if x.attr not in self.handed_over)
        body: list[Statement] = []
        # By the loop that they follow, and the lanes that they have kept through it.
        results: dict[tuple[Axis | None, Axis | None], list[Result]] = defaultdict(list)
        for nest in stage.nests:
            translator.translate(nest.terms)
            value, scope = translator.get(nest.value), outline.fold_scope(stage, nest)
            if nest.kind is Kind.CHECK:
                status = operands.parameter("status", Parameter(0, Region.STATUS))
                body.append(Check(value, status, operands.parameter(nest, nest.node.id + 1)))
                continue
            is_lazy = not stage.inner or outline.rows_stay_in_registers
            if outline.group.writes_argument and not nest.writes_argument and is_lazy:
                body.append(Evaluate(value))
            if scope:
                body.append(fold := self._fold(stage, nest, value, scope))
                value, scope = fold.result, None if fold.running else scope
            results[scope, scope and outline.kept_lane(stage, nest)] += self._results(stage, nest, value)
        for load in whole:
            results[None, None] += self._carry(load.attr, translator.get(load))
        if self.waiting and outline.bulk and any(load.attr in outline.bulk.loads for load in loads):
            ordinary = [translator.get(load) for load in loads if load.attr not in self.handed_over]
            body.insert(0, self.waiting._replace(first=tuple(t for t in ordinary if _is_direct(t))))
        self._account_for_walks(translator)
        body += self._prefetches(stage, translator)
        body += self._stores(translator, results.pop((None, None), []))
        for (scope, kept), finished in results.items():
            assert scope
            self._close(stage, scope, kept, finished)
        self.handed_over |= self.spilled
        return self._loops(stage.loops, lane, body)

    def _account_for_walks(self, translator: Translator) -> None:
        for access, walk in translator.walks.items():
            if access.buffer not in self.task.windows:
                self._note(access, walk)
        gathers = sum(walk in (Walk.STRIDED, Walk.INDEXED) for walk in translator.walks.values())
        self.work += volume(translator.loops) * _ONE_AT_A_TIME * (gathers + 2 * (not translator.lane))

    def _close(self, stage: Stage, scope: Axis, kept: Axis | None, results: list[Result]) -> None:
        """Store the results of folds once their loop is over."""
        lane = self.outline.lane_of(stage)
        outside = [*self.outline.loops(stage, scope), *filter(None, [kept])]
        stores = self._stores(self.task.translator(outside, lane if lane in outside else None), results)
        self.closing.setdefault(scope, []).extend([self.task.loop(kept, kept, stores)] if kept else stores)

    def _fold(self, stage: Stage, nest: Nest, value: Node, scope: Axis) -> Fold:
        assert nest.combiner
        operands, running = self.operands, nest.kind is Kind.SCAN
        enclosing = self.outline.loops(stage, None if running else scope)
        enclosing += filter(None, [self.outline.kept_lane(stage, nest)])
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
        self.spilled[access] = self.task.scratch_row(value, self.outline.carried[access], access.dtype)
        return [Result(self.spilled[access], value)]

    def _stores(self, translator: Translator, results: list[Result]) -> list[Statement]:
        results = [r._replace(access=self.staging.outgoing.get(r.access, r.access)) for r in results]
        translator.find_runs((access, None) for access, _, combiner in results if not combiner)
        stores: dict[Node, Store] = {}
        for access, value, combiner in results:
            site, member = translator.site(access)
            values: list[Node | None] = [*stores[site].values] if site in stores else [None] * site.attr.run
            values[member] = value
            dense = site.attr.walk in (Walk.FORWARD, Walk.INTERLEAVED) and all(values)
            fresh = access.buffer not in self.task.windows and access.buffer.node.op != "argument"
            streams = dense and fresh and not combiner and not self.gpu
            stream = self._exceeds(_STREAMING_BYTES) if streams else None
            stores[site] = Store(site, tuple(values), combiner, stream)
        return list(stores.values())

    def _prefetches(self, stage: Stage, translator: Translator) -> list[Statement]:
        prefetches: list[Statement] = []
        wanted = None if self.gpu else self._exceeds(worthwhile_bytes(self.outline))
        if not wanted:
            return prefetches
        for load, distance in loads_to_prefetch(self.outline, stage, translator):
            ahead = load.attr._replace(address=load.attr.address + distance)
            pointer, step = translator.pointer(ahead), abs(stride_of(load, translator.lane))
            prefetches.append(Prefetch(*pointer, step, wanted))
        return prefetches


def _is_direct(load: Node) -> bool:
    """Whether a load needs no other, nor any fold, to know its address and mask."""
    return not any(term.op in ("load", "folded") for term in reachable(load.args)) and load.op == "load"
