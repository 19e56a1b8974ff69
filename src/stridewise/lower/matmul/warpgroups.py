"""The main loop where warpgroups multiply straight from shared memory.

A block lives on through many tasks. Its first warpgroup is the producer, which fills a ring of stages and
runs ahead into the next task during an epilogue. The other two are consumers: one team, or two that take
turns. Each stage has an mbarrier that says it is full, and one that says it is empty again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from stridewise.ir.dtypes import I32, I64, U64
from stridewise.ir.graph import Node
from stridewise.ir.kernel import Builder, Operand, Value, Variable
from stridewise.lower.bulk import await_phase
from stridewise.lower.matmul.chunks import Chunks
from stridewise.lower.matmul.copies import ThreadCopy, laid_out, load_bulk
from stridewise.lower.matmul.epilogue import Epilogue
from stridewise.lower.matmul.matrices import Thread, update, zero_sums
from stridewise.lower.matmul.task import Task, clamp
from stridewise.lower.terms import Evaluator
from stridewise.schedule.matmul.tilings import CONSUMERS
from stridewise.schedule.matmul.tree import Copying, MatmulSchedule, Pass
from stridewise.targets.fragments import DEPTH, ROW, STEP, WARP, WARPGROUP

_REGISTERS = 168  # For each of three warpgroups, at first. The producer then keeps what its copies need.
_PRODUCER_REGISTERS = {Copying.BULK: 40, Copying.PIECES: 72, Copying.ELEMENTS: 136}
_BARRIER = 8  # Bytes.


class _Ring:
    """A position among the stages, and the parity of the number of laps."""

    def __init__(self, steps: Value, stages: int, stage_bytes: int, barriers: int) -> None:
        self._stages, self._stage_bytes, self._barriers = stages, stage_bytes, barriers
        laps, slot = (x.cast(I32) for x in (steps.cast(U64) // stages, steps.cast(U64) % stages))
        self._slot, self.parity = Variable(slot), Variable(laps & 1)

    def stage(self) -> Value:
        return self._slot.get() * self._stage_bytes

    def full(self) -> Value:
        return self._slot.get() * _BARRIER + self._barriers

    def empty(self) -> Value:
        return self.full() + self._stages * _BARRIER

    def advance(self) -> None:
        wraps = self._slot.get().eq(self._stages - 1)
        self._slot.set(wraps.select(0, self._slot.get() + 1))
        self.parity.set(self.parity.get() ^ wraps.cast(I32))


class WarpgroupKernel:
    def __init__(self, builder: Builder, schedule: MatmulSchedule) -> None:
        self.builder, self.schedule, self.matmul = builder, schedule, schedule.matmul
        self.tiling, demands = self.matmul.tiling, self.matmul.demands
        self.stage_bytes, self.warp_bytes = demands.stage_bytes(self.tiling), demands.warp_bytes(self.tiling)
        self.chunks, self.barriers = demands.starts(self.tiling)
        self.chunk_barriers = self.barriers + 2 * self.tiling.stages * _BARRIER
        self.copying = {factor.copying for each in self.matmul.passes for factor in each.factors}
        self.by_threads = self.copying != {Copying.BULK}

    def run(self) -> None:
        builder = self.builder
        builder.function.registers = _REGISTERS
        thread, lane, warp = Thread.current(builder)
        with builder.when(thread.eq(0)):
            self._set_up()
        builder.effect("sync_block")
        warp = builder.emit("uniform", (warp,), I32) - WARPGROUP // WARP
        kept = max(map(_PRODUCER_REGISTERS.__getitem__, self.copying))
        with builder.when(warp < 0):
            builder.effect("set_registers", (), kept)
            with nullcontext() if self.by_threads else builder.when(thread.eq(0)):
                self._produce(thread)
        with builder.otherwise():
            builder.effect("set_registers", (), _REGISTERS + (_REGISTERS - kept) // 2)
            self._consume(lane, warp)

    def _set_up(self) -> None:
        builder, stages = self.builder, self.tiling.stages
        for number in range(builder.function.tensor_maps):
            builder.effect("prefetch_map", (), number)
        producers = (Copying.BULK in self.copying) + WARPGROUP * self.by_threads
        arrivals = [producers] * stages + [self.tiling.threads // WARP] * stages
        for number, count in enumerate(arrivals + [1] * (CONSUMERS // WARP) * bool(self.matmul.inputs)):
            builder.effect("barrier_init", (builder.value(self.barriers + number * _BARRIER),), count)
        builder.effect("fence_async")

    @contextmanager
    def _tasks(self, first: Operand, stride: int) -> Iterator[tuple[Task, _Ring, Value, Value]]:
        """Every `stride`th of the block's tasks, the ring as that begins, and whether it has tasks before
        and after."""
        builder, value = self.builder, Evaluator(self.builder)
        block, blocks = (builder.emit("special", (), I64, 1, name) for name in ("block", "blocks"))
        depths = [value(each.depth) + (self.tiling.depth - 1) for each in self.matmul.passes]
        steps = sum((depth >> self.tiling.depth.bit_length() - 1 for depth in depths), builder.value(0))
        tasks, turn = value(self.matmul.tasks), builder.variable(first)
        with builder.loop():
            number = block + turn.get() * blocks
            builder.stay(number < tasks)
            ring = _Ring(turn.get() * steps, self.tiling.stages, self.stage_bytes, self.barriers)
            yield Task(self.matmul, number), ring, turn.get() > 0, number + blocks < tasks
            turn.set(turn.get() + stride)

    def _produce(self, thread: Value) -> None:
        """Threads announce their copies a step late, so that two steps' are in flight."""
        builder, depth = self.builder, self.tiling.depth
        unannounced = Variable(builder.value(0, I32))
        with self._tasks(0, 1) as (task, ring, _, _):
            for swept in self.matmul.passes:
                with builder.count(0, task(swept.depth), depth) as level:
                    await_phase(ring.empty(), ring.parity.get() ^ 1)  # The first lap passes at once.
                    self._fill(swept, task, ring, level, thread)
                    if self.by_threads:
                        builder.effect("copy_commit")
                        self._announce(unannounced.get(), 1)
                        unannounced.set(ring.full())
                    ring.advance()
        if self.by_threads:
            self._announce(unannounced.get(), 0)

    def _fill(self, swept: Pass, task: Task, ring: _Ring, level: Value, thread: Value) -> None:
        builder, origin = self.builder, {DEPTH: level}
        tiles = list(zip(swept.factors, laid_out(swept.factors, ring.stage()), strict=True))
        bulk = [(factor, tile) for factor, tile in tiles if factor.copying is Copying.BULK]
        if Copying.BULK in self.copying:
            with builder.when(thread.eq(0)):
                size = builder.value(sum(factor.tile.size for factor, _ in bulk))
                builder.effect("barrier_expect", (ring.full(), size))
                for factor, tile in bulk:
                    load_bulk(factor, task, tile, origin, ring.full())
        limits = task.limits | {DEPTH: clamp(task(swept.depth) - level, self.tiling.depth)}
        for factor, tile in tiles:
            if factor.copying is not Copying.BULK:
                ThreadCopy(factor, task, thread, WARPGROUP, origin, limits).run(tile)

    def _announce(self, full: Value, pending: int) -> None:
        builder = self.builder
        builder.effect("copy_wait", (), pending)
        builder.effect("fence_async")
        with builder.when(full.ne(0)):
            builder.effect("barrier_arrive", (full,))

    def _consume(self, lane: Value, warp: Value) -> None:
        builder, tiling = self.builder, self.tiling
        team, member = warp >> tiling.down.bit_length() - 1, warp & tiling.down - 1
        me = Thread(member * WARP + lane, lane, member)
        room, barrier = warp * self.warp_bytes + self.chunks, warp * _BARRIER + self.chunk_barriers
        chunks = Chunks(self.matmul, me, room, barrier)
        with self._tasks(team.cast(I64), tiling.teams) as (task, ring, follows, precedes):
            chunks.fetch(task)
            if tiling.teams > 1:  # Turns also keep a team from being a whole lap early.
                with builder.when(follows):
                    builder.effect("sync_named", (team + 1,), CONSUMERS)
            sums: dict[Node, list[Variable]] = {}
            for swept in self.matmul.passes:
                totals = [zero_sums(builder, tiling) for _ in swept.rights]
                last = self._sweep(swept, task, ring, me, totals)
                if tiling.teams > 1 and swept is self.matmul.passes[-1]:
                    with builder.when(precedes):
                        builder.effect("arrive_named", (2 - team,), CONSUMERS)
                update([each for total in totals for each in total], "tiles_wait", attr=0)
                self._release(last, me)
                sums |= zip(swept.results, totals, strict=True)
            Epilogue(self.schedule, task, me, chunks).run(sums)
        chunks.drain()

    def _sweep(
        self, swept: Pass, task: Task, ring: _Ring, me: Thread, totals: Sequence[list[Variable]]
    ) -> Value:
        """Issue every step's products, one step ahead of those that finish. Returns the empty barrier of the
        stage that is still in use."""
        builder, everything = self.builder, [each for total in totals for each in total]
        in_use, remaining = Variable(builder.value(0, I32)), Variable(task(swept.depth))
        with builder.loop():
            await_phase(ring.full(), ring.parity.get())
            update(everything, "tiles_fence")
            self._multiply(swept, ring.stage(), me, totals)
            builder.effect("tiles_commit")
            update(everything, "tiles_wait", attr=1)
            self._release(in_use.get(), me)
            in_use.set(ring.empty())
            ring.advance()
            remaining.set(remaining.get() - self.tiling.depth)
            builder.stay(remaining.get() > 0)
        return in_use.get()

    def _multiply(self, swept: Pass, stage: Value, me: Thread, totals: Sequence[list[Variable]]) -> None:
        """An instruction takes 16 of the depth, 64 rows, and all the columns."""
        tiling, tile, count = self.tiling, swept.left.tile, self.tiling.columns // 2
        left, *rights = laid_out(swept.factors, stage)
        left += (tile.layout @ tiling.layout)(warp=me.warp & -(WARPGROUP // WARP))["byte"]
        for level, first in itertools.product(range(0, tiling.depth, STEP), range(0, tiling.sums, count)):
            row = tiling.layout(chunk=first * tiling.chunks // tiling.sums)[ROW]
            rows = tile, tile.offset(row=row, depth=level)
            for factor, right, sums in zip(swept.rights, rights, totals, strict=True):
                attr = factor.dtype, rows, (factor.tile, factor.tile.offset(depth=level))
                update(sums[first : first + count], "multiply_tiles", left, right, attr=attr)

    def _release(self, empty: Value, me: Thread) -> None:
        with self.builder.when(empty.ne(0) & me.lane.eq(0)):
            self.builder.effect("barrier_arrive", (empty,))
