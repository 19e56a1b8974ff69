"""The main loop where each warp multiplies by itself, from registers.

Every thread copies its share of each step into a ring, several steps ahead. Fragments are loaded one slice
of the depth ahead, across the one barrier of each step too, so that products have their operands ready.
"""

from __future__ import annotations

from stridewise.ir.dtypes import I32, I64
from stridewise.ir.graph import Node
from stridewise.ir.kernel import Builder, Value, Variable
from stridewise.ir.linear import Image, bits
from stridewise.lower.matmul.copies import ThreadCopy, laid_out
from stridewise.lower.matmul.epilogue import Epilogue
from stridewise.lower.matmul.matrices import Thread, load_matrices, update, zero_sums
from stridewise.lower.matmul.task import Task, clamp
from stridewise.schedule.matmul.tree import Matmul, MatmulSchedule, Pass
from stridewise.targets.fragments import COLUMN, DEPTH, LEFT, RIGHT, ROW, STEP, RowMap

_REGISTERS = 255


def multiply_in_warps(builder: Builder, schedule: MatmulSchedule) -> None:
    builder.function.registers = _REGISTERS
    me, task = Thread.current(builder), Task(schedule.matmul, builder.emit("special", (), I64, 1, "block"))
    sums: dict[Node, list[Variable]] = {}
    for each in schedule.matmul.passes:
        if sums:
            builder.effect("sync_block")  # Others may still be reading the ring.
        sums |= _Sweep(schedule.matmul, each, task, me).run()
    Epilogue(schedule, task, me).run(sums)


def _along(axis: str, images: list[Image]) -> list[Image]:
    """A factor has only one of the result's axes, so what differs along the other holds the same."""
    return [Image(bit for bit in image if bit[0] == axis) for image in images]


class _Sweep:
    def __init__(self, matmul: Matmul, swept: Pass, task: Task, thread: Thread) -> None:
        self.swept, self.task, self.thread, self.builder = swept, task, thread, task.builder
        self.tiling = tiling = matmul.tiling
        self.stage_bytes, self.depth = matmul.demands.stage_bytes(tiling), task(swept.depth)
        self.sums = [zero_sums(self.builder, tiling) for _ in swept.rights]
        down, across = (_along(axis, tiling.repeats) for axis in (ROW, COLUMN))
        slices = bits(DEPTH, STEP, tiling.depth)
        left = LEFT.extended(part=[*filter(None, down), *slices], warp=_along(ROW, tiling.warps))
        # A statement loads four matrices, which are two of a right factor's fragments.
        second, *others = filter(None, across)
        right = RIGHT.extended(element=[second], part=others + slices, warp=_along(COLUMN, tiling.warps))
        self.fragments = [RowMap.of(f.tile, left if f is swept.left else right) for f in swept.factors]

    def run(self) -> dict[Node, list[Variable]]:
        builder, depth, stages = self.builder, self.tiling.depth, self.tiling.stages
        with builder.count(0, stages - 1) as step:
            self._finish(self._start((step * self.stage_bytes).cast(I32), step * depth))
        reading, writing = (Variable(builder.value(k * self.stage_bytes, I32)) for k in (0, stages - 1))
        self._await_stage()
        held = [[Variable(word) for word in words] for words in self._load(reading.get(), 0)]
        with builder.count(0, self.depth, depth) as level:
            current = [[word.get() for word in words] for words in held]
            for part in range(1, depth // STEP):
                following = self._load(reading.get(), part)
                if part == 1:  # Into the stage that everyone had finished with by the last barrier.
                    copies = self._start(writing.get(), level + (stages - 1) * depth)
                self._multiply(current)
                current = following
            self._finish(copies)
            self._await_stage()
            writing.set(stage := reading.get())
            reading.set(stage.eq((stages - 1) * self.stage_bytes).select(0, stage + self.stage_bytes))
            for words, loaded in zip(held, self._load(reading.get(), 0), strict=True):
                for word, value in zip(words, loaded, strict=True):
                    word.set(value)
            self._multiply(current)
        builder.effect("copy_wait", (), 0)
        return dict(zip(self.swept.results, self.sums, strict=True))

    def _start(self, stage: Value, level: Value) -> list[ThreadCopy]:
        """Begin a step's copies. Past the end of the depth they only fill, which spares the loop a branch."""
        limits = self.task.limits | {DEPTH: clamp(self.depth - level, self.tiling.depth)}
        sharing = self.task, self.thread.number, self.tiling.threads, {DEPTH: level}, limits
        copies = [ThreadCopy(factor, *sharing) for factor in self.swept.factors]
        for copy, tile in zip(copies, laid_out(self.swept.factors, stage), strict=True):
            copy.start(tile)
        return copies

    def _finish(self, copies: list[ThreadCopy]) -> None:
        for copy in copies:
            copy.finish()
        self.builder.effect("copy_commit")

    def _await_stage(self) -> None:
        self.builder.effect("copy_wait", (), self.tiling.stages - 2)
        self.builder.effect("sync_block")

    def _load(self, stage: Value, part: int) -> list[list[Value]]:
        """Each factor's words, for one slice of a step's depth."""
        words = []
        for tile, rows in zip(laid_out(self.swept.factors, stage), self.fragments, strict=True):
            count = rows.fragment.size("part") * STEP // self.tiling.depth
            words.append(load_matrices(tile, rows, self.thread, range(part * count, (part + 1) * count)))
        return words

    def _multiply(self, words: list[list[Value]]) -> None:
        """Back and forth across the rows, so that each product shares an operand with the one before."""
        left, *rights = words
        for right, sums in zip(rights, self.sums, strict=True):
            down, across = len(left) // 4, len(right) // 2
            for column in range(across):
                for row in range(down)[:: -1 if column % 2 else 1]:
                    operands = *left[4 * row :][:4], *right[2 * column :][:2]
                    block = sums[4 * (row * across + column) :][:4]
                    update(block, "multiply_fragments", *operands, attr=self.swept.left.dtype)
