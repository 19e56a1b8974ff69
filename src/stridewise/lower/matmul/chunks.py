"""A warp's own room in shared memory, through which the epilogue's large operand arrives and its results
leave. Both then move in whole lines, though a thread holds only pairs of elements.

A result overwrites the operand. So one tile is filled by a copy, under its ordinary map, and then read and
written by matrix statements, each under a row map of its own.
"""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.ir.dtypes import I32
from stridewise.ir.kernel import Value, Variable
from stridewise.ir.linear import bits
from stridewise.lower.bulk import await_phase
from stridewise.lower.matmul.copies import ThreadCopy, boxes, load_bulk
from stridewise.lower.matmul.matrices import Thread, load_matrices, store_matrices
from stridewise.lower.matmul.task import Task
from stridewise.schedule.matmul.tree import Copying, Matmul, Matrix
from stridewise.targets.fragments import COLUMN, ROW, SUMS, WARP, RowMap


class Chunks:
    def __init__(self, matmul: Matmul, thread: Thread, room: Value, barrier: Value) -> None:
        self.matmul, self.tiling, self.thread, self.builder = matmul, matmul.tiling, thread, room.builder
        self._room, self._barrier, self._slots = room, barrier, matmul.demands.slots(matmul.tiling)
        self._parity = Variable(self.builder.value(0, I32))
        self._fragment = SUMS.extended(
            element=bits(COLUMN, 8, 16), part=bits(COLUMN, 16, self.tiling.chunk_columns)
        )

    def _tile(self, number: int, chunk: Value) -> Value:
        return self._room + ((chunk & self._slots - 1) + number * self._slots) * self.tiling.chunk_bytes

    def _origin(self, chunk: Value) -> dict[str, Value]:
        at = self.tiling.layout(warp=self.thread.warp, chunk=chunk)
        return {name: self.builder.value(at[name], I32) for name in (ROW, COLUMN)}

    def _rows(self, matrix: Matrix) -> RowMap:
        return RowMap.of(matrix.tile, self._fragment)

    def _sync(self) -> None:
        self.builder.effect("sync_lanes", (self.builder.value(-1, I32),))

    def drain(self, pending: int = 0) -> None:
        """Wait until the results of all but the latest `pending` chunks have left."""
        if self.matmul.outputs:
            with self.builder.when(self.thread.lane.eq(0)):
                self.builder.effect("bulk_wait", (), pending)
        self._sync()

    def fetch(self, task: Task) -> None:
        """Start to copy all of the warp's chunks of the operand."""
        builder, lane, chunks = self.builder, self.thread.lane, self.tiling.chunks
        for matrix, _ in self.matmul.inputs:
            self.drain()
            if matrix.copying is Copying.BULK:
                with builder.when(lane.eq(0)):
                    builder.effect(
                        "barrier_expect", (self._barrier, builder.value(chunks * matrix.tile.size))
                    )
                    with builder.count(builder.value(0, I32), chunks) as chunk:
                        load_bulk(matrix, task, self._tile(0, chunk), self._origin(chunk), self._barrier)
                continue
            with builder.count(builder.value(0, I32), chunks) as chunk:
                origin = self._origin(chunk)
                limits = {name: task.limits[name] - origin[name] for name in origin}
                ThreadCopy(matrix, task, lane, WARP, origin, limits).run(self._tile(0, chunk))
            builder.effect("copy_commit")

    def await_fetch(self) -> None:
        for matrix, _ in self.matmul.inputs:
            if matrix.copying is Copying.BULK:
                await_phase(self._barrier, self._parity.get())
                self._parity.set(self._parity.get() ^ 1)
            else:
                self.builder.effect("copy_wait", (), 0)
                self._sync()

    def load(self, matrix: Matrix, chunk: Value) -> list[Value]:
        return load_matrices(
            self._tile(0, chunk), self._rows(matrix), self.thread, range(self._fragment.size("part"))
        )

    def store(self, task: Task, chunk: Value, results: Sequence[Sequence[Value]]) -> None:
        """Send off one chunk of each result, given as words."""
        builder, matrices = self.builder, [staged.matrix for staged in self.matmul.outputs]
        if self.matmul.inputs:
            self._sync()
        else:
            self.drain(self._slots - 1)
        for number, (matrix, words) in enumerate(zip(matrices, results, strict=True)):
            store_matrices(words, self._tile(number, chunk), self._rows(matrix), self.thread)
        builder.effect("fence_async")  # With no results, it still orders the reads before the next fetch.
        self._sync()
        if matrices:
            with builder.when(self.thread.lane.eq(0)):
                for number, matrix in enumerate(matrices):
                    for operands in boxes(matrix, task, self._tile(number, chunk), self._origin(chunk)):
                        builder.effect("bulk_store", operands, matrix.map)
                builder.effect("bulk_commit")
