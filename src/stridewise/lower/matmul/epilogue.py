"""Runs a product's epilogue on the sums where they lie, in registers.

A loop takes them a chunk at a time, so that the epilogue's code exists once for each element of a chunk
rather than of the whole tile. At each of those points it is ordinary terms, for the ordinary evaluator.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from stridewise.ir.dtypes import I32, I64
from stridewise.ir.graph import Node, reachable
from stridewise.ir.kernel import Value, Variable
from stridewise.lower import memory
from stridewise.lower.matmul.chunks import Chunks
from stridewise.lower.matmul.matrices import Thread
from stridewise.lower.matmul.task import Task
from stridewise.lower.memory import Span
from stridewise.lower.terms import Scope
from stridewise.schedule import tree
from stridewise.schedule.matmul.tree import MatmulSchedule
from stridewise.targets.fragments import COLUMN, ROW

_IN_FLIGHT = 128  # The bytes that a thread loads before it needs the first of them.


class _Point(NamedTuple):
    """A thread's run of neighbouring elements: the scopes of its columns and its row."""

    columns: Scope
    row: Scope
    exists: Value


class Epilogue:
    def __init__(
        self, schedule: MatmulSchedule, task: Task, thread: Thread, chunks: Chunks | None = None
    ) -> None:
        self.matmul, self.task, self.thread, self.builder = schedule.matmul, task, thread, task.builder
        self.tiling, self.lanes = self.matmul.tiling, self.matmul.lanes
        self.chunks = chunks if self.matmul.inputs or self.matmul.outputs else None
        self.stores = [statement for statement in schedule.body if isinstance(statement, tree.Store)]
        self.results = [term for store in self.stores for term in store.values if term]
        self.results += [staged.term for staged in self.matmul.outputs]
        self.loads = [
            term
            for term in reachable(self.results)
            if term.op == "load" and all(each.op != "fragment" for each in reachable(term.args))
        ]

    def run(self, sums: Mapping[Node, Sequence[Variable]]) -> None:
        builder, count = self.builder, self.tiling.layout.size("element")
        if self.chunks:
            self.chunks.await_fetch()
        with builder.count(builder.value(0, I32), self.tiling.chunks) as chunk:
            held = {term: [Variable(each.get()) for each in total[:count]] for term, total in sums.items()}
            for number in range(1, self.tiling.chunks):  # Registers can't be indexed.
                with builder.when(chunk.eq(number)):
                    for term, total in sums.items():
                        for element, each in zip(held[term], total[number * count :], strict=False):
                            element.set(each.get())
            self._chunk(chunk, {term: [each.get() for each in total] for term, total in held.items()})

    def _chunk(self, chunk: Value, fragments: dict[Node, list[Value]]) -> None:
        task, lanes, points = self.task, self.lanes, self._points(chunk)
        for matrix, term in self.matmul.inputs:
            assert self.chunks
            pairs = [
                self.builder.emit("bitcast", (word,), term.dtype, 2)
                for word in self.chunks.load(matrix, chunk)
            ]
            fragments[term] = [pair.shuffle([k]) for pair in pairs for k in range(2)]
        ahead = max(_IN_FLIGHT // max(sum(load.dtype.size for load in self.loads) * lanes, 1), 1)
        outgoing: list[list[Value]] = [[] for _ in self.matmul.outputs]
        for number, point in enumerate(points):
            for later in points[number : number + ahead] if number % ahead == 0 else ():
                with self._at(later):
                    for load in self.loads:
                        task(load)
            with self._at(point):
                for term, elements in fragments.items():
                    task.define(term, _vector(elements[number * lanes :][:lanes]))
                self._store()
                for values, staged in zip(outgoing, self.matmul.outputs, strict=True):
                    values.append(task(staged.term).splat(lanes))
        if self.chunks:
            self.chunks.store(task, chunk, [self._words(values) for values in outgoing])

    def _points(self, chunk: Value) -> list[_Point]:
        """Points in the same columns share that scope, and so load a bias once. The upper one comes first,
        and loads it, since that exists if the lower one does."""
        task, layout, block = self.task, self.tiling.layout, self.builder.block
        first = layout(lane=self.thread.lane, warp=self.thread.warp, chunk=chunk)
        starts = {name: task.starts[name] + first[name].cast(I64) for name in (ROW, COLUMN)}
        limits = {name: task.limits[name] - first[name] for name in (ROW, COLUMN)}

        def scope(name: str, distance: int, span: Span | None = None) -> Scope:
            return Scope(task.ranges[name].axis, block, starts[name] + distance, span)

        places = [layout(element=element) for element in range(0, layout.size("element"), self.lanes)]
        columns = {n: scope(COLUMN, n, Span(self.lanes)) for n in sorted({at[COLUMN] for at in places})}
        return [
            _Point(
                columns[at[COLUMN]],
                scope(ROW, at[ROW]),
                (limits[ROW] > at[ROW]) & (limits[COLUMN] > at[COLUMN]),
            )
            for at in places
        ]

    @contextmanager
    def _at(self, point: _Point) -> Iterator[None]:
        self.task.scopes += [point.columns, point.row]
        self.task.exists = point.exists
        yield
        del self.task.scopes[-2:]

    def _store(self) -> None:
        # Evaluate everything first: a store may overwrite what another's value reads.
        task = self.task
        for term in self.results:
            task(term)
        stores = [
            (task.place(store.site), [task(term) for term in store.values if term]) for store in self.stores
        ]
        if stores:
            with self.builder.when(task.exists):
                for place, values in stores:
                    memory.store(place, values)

    def _words(self, values: list[Value]) -> list[Value]:
        pairs = values if self.lanes == 2 else [_vector(values[k : k + 2]) for k in range(0, len(values), 2)]
        return [self.builder.emit("bitcast", (pair,), I32) for pair in pairs]


def _vector(elements: Sequence[Value]) -> Value:
    """Of one or two."""
    first, *rest = elements
    return first.splat(2).shuffle([0, 2], rest[0].splat(2)) if rest else first
