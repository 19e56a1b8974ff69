"""Lowers a schedule's loops and statements. How a vector loop runs is up to a subclass."""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from stridewise.ir.graph import Node, reachable
from stridewise.ir.kernel import (
    Block,
    Builder,
    Function,
    Memory,
    Operand,
    Space,
    Value,
    Variable,
    interleaved,
)
from stridewise.lower import math, memory
from stridewise.lower.folds import BLOCK, Accumulator, narrow, only_live
from stridewise.lower.memory import Place, Span
from stridewise.lower.shuffles import first_lanes
from stridewise.lower.terms import Evaluator, Scope
from stridewise.schedule import tree
from stridewise.schedule.tree import Check, Evaluate, Fold, For, Schedule, Statement, Store, Walk
from stridewise.targets import Target

Evaluated = tuple[Store, Place, list[Value | None]]


class Lowering(abc.ABC):
    def __init__(self, builder: Builder, schedule: Schedule, target: Target) -> None:
        self.builder, self.schedule, self.target = builder, schedule, target
        self.value = Evaluator(builder)
        self._accumulators: dict[Node, list[Accumulator]] = {}

    def finish(self) -> Function:
        self.body(self.schedule.body)
        return self.builder.function

    @abc.abstractmethod
    def _widths(self, loop: For) -> tuple[int, int]:
        """The lanes of a vector loop's narrow and wide steps; 0 if it takes no wide ones."""

    @abc.abstractmethod
    def _vector_loop(self, loop: For, start: Value, stop: Value, folds: list[Accumulator]) -> None: ...

    def _finish_fold(self, combiner: str, value: Value) -> Value:
        """The fold over a whole vector loop, given this thread's."""
        return value

    def _storing(self) -> AbstractContextManager[None]:
        return nullcontext()

    def body(self, statements: Sequence[Statement]) -> None:
        for are_stores, run in itertools.groupby(statements, lambda statement: isinstance(statement, Store)):
            if not are_stores:
                for statement in run:
                    self._statement(statement)
                continue
            # Evaluate everything first: a store may overwrite what another's value reads.
            stores = [self._evaluate(store) for store in run if isinstance(store, Store)]
            with self._storing():
                self._store(stores)

    def _statement(self, statement: Statement) -> None:
        if isinstance(statement, For):
            self._loop(statement)
        elif isinstance(statement, Fold):
            self._fold(statement)
        elif isinstance(statement, Check):
            self._check(statement)
        elif isinstance(statement, Evaluate):
            self.value(statement.term)

    def _loop(self, loop: For) -> None:
        start, stop = self.value(loop.start), self.value(loop.stop)
        loops = [statement for statement in tree.walk((loop,)) if isinstance(statement, For)]
        holders = {fold: each for each in loops for fold in _folds(each) if fold.scope == loop.axis}
        for fold, holder in holders.items():
            lanes = self._widths(holder)[0] if holder.vector else self.value.span.lanes
            # Each step of a short loop has its own, unless that loop is all that they fold over.
            copies = len(range(0, holder.most, lanes)) if holder.most and holder is not loop else 1
            self._accumulators[fold.result] = [
                Accumulator(self.builder, fold, lanes, not loop.most) for _ in range(copies)
            ]
        unrolled = [each for each in loop.body if isinstance(each, For) and each.most]
        folds = [*_folds(loop), *(f for each in unrolled for f in _folds(each) if f.scope != each.axis)]
        blocked = [each for fold in folds if not fold.running for each in self._accumulators[fold.result]]
        if loop.most:
            for step in self._short_steps(loop):
                with self.value.within(step):
                    self.body(loop.body)
        elif loop.vector:
            self._vector_loop(loop, start, stop, blocked)
        elif loop.together > 1:
            self._interleaved_steps(loop, start, stop)
        else:
            self._whole_steps(loop, Variable(start), stop, None, blocked, 1)
        for fold, holder in holders.items():
            if not fold.running:
                self._define_result(fold, holder)

    def _interleaved_steps(self, loop: For, start: Value, stop: Value) -> None:
        builder, copies = self.builder, [Block() for _ in range(loop.together)]
        with builder.count(start, stop, loop.together) as first:
            for number, block in enumerate(copies):
                index = builder.opaque(builder.op("min", first + number, stop - 1))
                with builder.inside(block), self.value.scope(loop.axis, index):
                    self.body(loop.body)
            builder.block += interleaved(copies)

    def _short_steps(self, loop: For) -> list[Scope]:
        """Only the last may need a mask, which is the same for every row."""
        known, builder, (lanes, _) = self.value.scopes[-1].steps, self.builder, self._widths(loop)
        if loop.axis not in known:
            start, stop = self.value(loop.start), self.value(loop.stop)
            with builder.inside(self.value.scopes[0].block):
                counters = [start + first for first in range(0, loop.most, lanes)]
                count = stop - counters[-1]
                spans = [Span(lanes)] * len(counters)
                if not loop.is_full or loop.most % lanes:
                    spans[-1] = Span(lanes, count, first_lanes(count, lanes))
            known[loop.axis] = [
                Scope(loop.axis, builder.block, counters[k], x, k) for k, x in enumerate(spans)
            ]
        return known[loop.axis]

    def _define_result(self, fold: Fold, holder: For) -> None:
        totals = [accumulator.result() for accumulator in self._accumulators[fold.result]]
        if holder.most and holder.axis in tree.loops_of(fold.result, self.value.loops):
            for step, total in zip(self._short_steps(holder), totals, strict=True):
                step.values[fold.result] = total
            return
        total = functools.reduce(functools.partial(math.apply, fold.combiner), totals)
        result = narrow(fold.combiner, total, self.value.span.lanes)
        self.value.define(fold.result, self._finish_fold(fold.combiner, result) if holder.vector else result)

    def _whole_steps(
        self,
        loop: For,
        counter: Variable,
        stop: Value,
        span: Span | None,
        folds: list[Accumulator],
        step: Operand,
    ) -> None:
        """Take unmasked steps, at least one, up to `stop`; in blocks, if a sum's accuracy needs them."""
        builder = self.builder
        in_blocks = any(accumulator.is_compensated for accumulator in folds)
        with (
            fold_block(folds, span.lanes if span else 0, loop),
            builder.loop() if in_blocks else nullcontext(),
        ):
            end = builder.op("min", stop, counter.get() + BLOCK * step) if in_blocks else stop
            with builder.loop(counted=not loop.vector):
                index = counter.get()
                with self.value.scope(loop.axis, index, span):
                    self.body(loop.body)
                counter.set(builder.opaque(index + step))
                builder.stay(counter.get() < end)
            if in_blocks:
                builder.stay(counter.get() < stop)
                for accumulator in folds:
                    accumulator.end_block()

    def vector_terms(self, loop: For) -> set[Node]:
        """The terms of a vector loop that have a value for each lane."""
        roots = {term for statement in tree.walk(loop.body) for term in tree.operands(statement)}
        values = {statement.value for statement in tree.walk(loop.body) if isinstance(statement, Fold)}
        for term in reversed(reachable(roots)):
            if (term in values or term in roots) and loop.axis in tree.loops_of(term, self.value.loops):
                values.add(term)
                values.update(arg for arg in _vector_operands(term) if loop.axis in self.value.loops[arg])
        return values

    def _evaluate(self, store: Store) -> Evaluated:
        place = self.value.place(store.site)
        return store, place, [self.value(term) if term else None for term in store.values]

    def _store(self, stores: Sequence[Evaluated]) -> None:
        for store, place, values in stores:
            if store.combiner:
                assert values[0] is not None
                values = [math.apply(store.combiner, *memory.load(place, None), values[0])]
            memory.store(place, values)

    def _fold(self, fold: Fold) -> None:
        step, accumulators = self.value.scopes[-1], self._accumulators[fold.result]
        accumulator = accumulators[step.number if accumulators[1:] else 0]
        value = only_live(fold.combiner, self.value(fold.value), step.span.live if step.span else None)
        if not fold.running:
            accumulator.add(value)
        elif step.span:
            self.value.define(fold.result, accumulator.scan(value.splat(step.span.lanes)))
        else:
            self.value.define(fold.result, accumulator.add(value))

    def _check(self, check: Check) -> None:
        failed, live = ~self.value(check.valid), self.value.span.live
        status, code = self.value(check.status), self.value(check.code)
        with self.builder.when((failed if live is None else failed & live).any()):
            self.builder.store(code, status, memory=Memory(Space.GLOBAL, 8))


@contextmanager
def fold_block(accumulators: Sequence[Accumulator], lanes: int, loop: For) -> Iterator[None]:
    """Steps of a loop, of so many lanes, or with 0 of as many as each total has."""
    for accumulator in accumulators:
        accumulator.begin_block(lanes or accumulator.total.lanes)
    yield
    for accumulator in accumulators:
        accumulator.end_block(ending=loop.axis)


def _folds(loop: For) -> list[Fold]:
    return [statement for statement in loop.body if isinstance(statement, Fold)]


def _vector_operands(term: Node) -> tuple[Node, ...]:
    """The operands that may differ between lanes, as opposed to those that describe the first lane."""
    if term.op == "load":
        return term.args[::2] if term.attr.walk in (Walk.INDEXED, Walk.TABULATED) else term.args[:1]
    return () if term.op in ("inside", "ramp", "folded") else term.args
