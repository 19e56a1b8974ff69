"""Lowering for GPUs, where a team of threads shares each vector loop (see `schedule.teams`).

Each thread takes 16 bytes at a step where the addresses allow, and single elements elsewhere, so that
neighbouring threads touch neighbouring memory. The ragged end of a loop is single elements too, unless the
target has buffers: there a mask needs no branch, and the end is one masked step. Code outside vector loops
is the same in every thread of a team, and only its leader stores.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from stridewise.ir.dtypes import BOOL
from stridewise.ir.kernel import Builder, Value, Variable
from stridewise.lower import math
from stridewise.lower.bulk import await_phase, run_pipeline
from stridewise.lower.folds import Accumulator
from stridewise.lower.loops import Lowering, fold_block
from stridewise.lower.memory import Span
from stridewise.lower.shuffles import first_lanes
from stridewise.lower.team import Team
from stridewise.lower.widths import step_cost
from stridewise.schedule import tree
from stridewise.schedule.tree import (
    Await,
    Fold,
    For,
    Pipeline,
    Schedule,
    Site,
    Statement,
    Store,
    Transpose,
    Walk,
)
from stridewise.targets import BUFFER_WORD, Target

_MAX_WIDE_COST = 400  # Beyond this, arithmetic hides narrow accesses, and wide ones would spill.
_CONSECUTIVE = Walk.FORWARD, Walk.BACKWARD, Walk.INTERLEAVED
_IN_FLIGHT = 8  # Loads of a transposed tile that a thread issues before it needs the first.


class SimtLowering(Lowering):
    def __init__(self, name: str, schedule: Schedule, target: Target) -> None:
        super().__init__(Builder(name, (), target), schedule, target)
        assert schedule.team and target.gpu
        self.builder.function.words = sum(term.op == "parameter" for term in schedule.terms)
        self.builder.function.tensor_maps = schedule.team.tensor_maps
        width = self.value(schedule.team.width)
        self.team = Team(self.builder, width, schedule.team.cluster, target.gpu.warp)
        self.value.identity = {"task": self.team.task, "worker": self.team.number, "rank": self.team.rank}
        with self.builder.when(self.team.task >= self.value(schedule.team.tasks)):
            self.builder.leave()
        self._masks_tails = target.gpu.has_buffers
        self._several_passes = sum(map(_is_pass, tree.walk(schedule.body))) > 1

    def _widths(self, loop: For) -> tuple[int, int]:
        values = self.vector_terms(loop)
        sites = [term for term in values if term.op == "load"]
        widest = max((site.dtype.size for site in sites), default=4)
        lanes = min(self.target.vector_bytes // widest, tree.MAX_GPU_LANES)
        worthwhile = any(self._is_wide(site.attr) for site in sites)
        return 1, lanes if worthwhile and step_cost(values) <= _MAX_WIDE_COST else 0

    def _is_wide(self, site: Site) -> bool:
        """Whether one instruction moves a vector of it."""
        needed = BUFFER_WORD if site.memory.bounds else self.target.vector_bytes
        return site.walk in _CONSECUTIVE and site.memory.alignment >= needed

    def _vector_loop(self, loop: For, start: Value, stop: Value, folds: list[Accumulator]) -> None:
        if any(isinstance(statement, Fold) and statement.running for statement in loop.body):
            self._scan_loop(loop, start, stop)
        else:
            self._strided_loops(loop, start, stop, folds)
        if self._several_passes:  # The next pass may give each element to another thread.
            self.team.sync()

    def _scan_loop(self, loop: For, start: Value, stop: Value) -> None:
        """All threads take every step, to scan together. Those past the end repeat the last element."""
        builder, team = self.builder, self.team
        with builder.count(start, stop, team.width) as first:
            index = first + team.member
            with self.value.scope(loop.axis, builder.op("min", index, stop - 1), Span(1)):
                for fold in (statement for statement in loop.body if isinstance(statement, Fold)):
                    carry = self._accumulators[fold.result][0].total
                    combine = functools.partial(math.apply, fold.combiner)
                    prefix, total = team.scan(fold.combiner, self.value(fold.value))
                    self.value.define(fold.result, combine(carry.get(), prefix))
                    carry.set(combine(carry.get(), total))
                stores = [self._evaluate(each) for each in loop.body if isinstance(each, Store)]
                with builder.when(index < stop):
                    self._store(stores)

    def _strided_loops(self, loop: For, start: Value, stop: Value, folds: list[Accumulator]) -> None:
        builder, team, (_, lanes) = self.builder, self.team, self._widths(loop)
        end = start
        if lanes:
            aligned = self._aligned(loop, start, lanes)
            end = aligned.select(start + (stop - start & -lanes), start)
            counter = Variable(start + team.member * lanes)
            with builder.when(counter.get() < end):
                self._whole_steps(loop, counter, end, Span(lanes), folds, team.width * lanes)
            if self._masks_tails:
                with builder.when(aligned & (counter.get() < stop)):  # In one thread, whose turn it is.
                    self._masked_step(loop, end, stop - end, lanes, folds)
                if aligned.literal:
                    return
                end = aligned.select(stop, start)
        counter = Variable(end + team.member)
        with builder.when(counter.get() < stop):
            self._whole_steps(loop, counter, stop, Span(1), folds, team.width)

    def _masked_step(
        self, loop: For, index: Value, count: Value, lanes: int, folds: list[Accumulator]
    ) -> None:
        span = Span(lanes, count, first_lanes(count, lanes))
        with fold_block(folds, lanes, loop), self.value.scope(loop.axis, index, span):
            self.body(loop.body)

    def _aligned(self, loop: For, start: Value, lanes: int) -> Value:
        """Whether the sites that the schedule expects to be aligned are, for this row of this call."""
        misfits, builder = [], self.builder
        inner = [statement for statement in tree.walk(loop.body) if isinstance(statement, For)]
        loads = (term for term in self.vector_terms(loop) if term.op == "load")
        sites = [load for load in loads if load.attr.memory.alignment > load.dtype.size]
        if not sites:
            return builder.value(True, BOOL)
        with self.value.scope(loop.axis, start, Span(lanes)), ExitStack() as scopes:
            for nested in inner:  # Their strides keep the alignment.
                scopes.enter_context(self.value.scope(nested.axis, self.value(nested.start)))
            for site in sorted(sites, key=lambda site: site.id):
                place = self.value.place(site)
                misfits.append(place.base + place.offsets() & place.memory.alignment - 1)
        return functools.reduce(operator.or_, misfits).eq(0)

    def _finish_fold(self, combiner: str, value: Value) -> Value:
        return self.team.fold(combiner, value)

    @contextmanager
    def _storing(self) -> Iterator[None]:
        if any(scope.span for scope in self.value.scopes):
            yield
            return
        self.team.sync()  # The others may still be reading what the leader overwrites, or be about to.
        with self.builder.when(self.team.leads):
            yield
        self.team.sync()

    def _statement(self, statement: Statement) -> None:
        if isinstance(statement, Pipeline):
            run_pipeline(statement, self.team, self.value, self.body)
        elif isinstance(statement, Await):
            for load in statement.first:
                self.value(load)
            await_phase(self.value(statement.barrier), self.value(statement.parity))
        elif isinstance(statement, Transpose):
            self._transpose(statement.element, *map(self.value, tree.operands(statement)[:6]))
        else:
            super()._statement(statement)

    def _transpose(
        self,
        site: tree.Element,
        rows: Value,
        columns: Value,
        source: Value,
        source_pitch: Value,
        scratch: Value,
        pitch: Value,
    ) -> None:
        """Each thread fills one row of the tile, whose odd pitch keeps their stores in different banks."""
        builder, row = self.builder, self.team.member
        with builder.when(row < rows), builder.count(0, columns, _IN_FLIGHT) as first:
            offsets = [first + k for k in range(_IN_FLIGHT)]
            clamped = [builder.op("min", column, columns - 1) * source_pitch for column in offsets]
            loaded = [
                builder.load(site.dtype, source + row * site.dtype.size, at, memory=site.source)
                for at in clamped
            ]
            for column, element in zip(offsets, loaded, strict=True):
                builder.store(element, scratch + row * pitch, column * site.dtype.size, memory=site.scratch)
        self.team.sync()


def _is_pass(statement: Statement) -> bool:
    innermost = isinstance(statement, For) and not any(isinstance(inner, For) for inner in statement.body)
    return innermost or isinstance(statement, Transpose)
