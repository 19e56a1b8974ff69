"""Lowers a schedule's loops and statements. How a vector loop runs is up to a subclass."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from stridewise.fusion.nest import cost_of
from stridewise.ir.graph import Node, reachable
from stridewise.ir.kernel import Builder, Function, Memory, Operand, Space, Value, Variable
from stridewise.lower import math, memory
from stridewise.lower.folds import BLOCK, Accumulator, only_live
from stridewise.lower.memory import Place, Span
from stridewise.lower.terms import Evaluator
from stridewise.schedule import tree
from stridewise.schedule.tree import Check, Evaluate, Fold, For, Schedule, Statement, Store, Walk
from stridewise.targets import Target

Evaluated = tuple[Store, Place, list[Value | None]]


class Lowering(abc.ABC):
    def __init__(self, builder: Builder, schedule: Schedule, target: Target) -> None:
        self.builder, self.schedule, self.target = builder, schedule, target
        self.value = Evaluator(builder)
        self._accumulators: dict[Node, Accumulator] = {}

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
        start, stop, outside = self.value(loop.start), self.value(loop.stop), self.value.span.lanes
        folds = [s for s in tree.walk(loop.body) if isinstance(s, Fold) and s.scope == loop.axis]
        holders = [next(s for s in tree.walk((loop,)) if isinstance(s, For) and f in s.body) for f in folds]
        for fold, holder in zip(folds, holders, strict=True):
            lanes = self._widths(holder)[0] if holder.vector else outside
            self._accumulators[fold.result] = Accumulator(self.builder, fold, lanes)
        blocked = [self._accumulators[s.result] for s in loop.body if isinstance(s, Fold) and not s.running]
        if loop.vector:
            self._vector_loop(loop, start, stop, blocked)
        else:
            self._whole_steps(loop, Variable(start), stop, None, blocked, 1)
        for fold, holder in zip(folds, holders, strict=True):
            if not fold.running:
                result = self._accumulators[fold.result].result(outside)
                result = self._finish_fold(fold.combiner, result) if holder.vector else result
                self.value.define(fold.result, result)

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
        in_blocks = any(accumulator.error is not None for accumulator in folds)
        with builder.loop() if in_blocks else nullcontext():
            end = builder.op("min", stop, counter.get() + BLOCK * step) if in_blocks else stop
            with fold_block(folds, (span or self.value.span).lanes), builder.loop():
                index = counter.get()
                with self.value.scope(loop.axis, index, span):
                    self.body(loop.body)
                counter.set(builder.opaque(index + step))
                builder.stay(counter.get() < end)
            if in_blocks:
                builder.stay(counter.get() < stop)

    def vector_terms(self, loop: For) -> set[Node]:
        """The terms of a vector loop that have a value for each lane."""
        roots = {term for statement in tree.walk(loop.body) for term in tree.operands(statement)}
        values = {statement.value for statement in tree.walk(loop.body) if isinstance(statement, Fold)}
        for term in reversed(reachable(roots)):
            if (term in values or term in roots) and loop.axis in tree.loops_of(term, self.value.loops):
                values.add(term)
                values.update(arg for arg in _vector_operands(term) if loop.axis in self.value.loops[arg])
        return values

    @staticmethod
    def cost(terms: set[Node]) -> int:
        """Roughly, the instructions of one step of one register's width."""
        sites = [term.attr for term in terms if term.op == "load"]
        shuffles = sum(12 * site.run**2 for site in sites if site.run > 1)
        gathers = sum(70 for site in sites if site.walk in (Walk.STRIDED, Walk.INDEXED))
        return cost_of(terms) + shuffles + gathers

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
        live = self.value.span.live if self.value.scopes[-1].span else None
        result = self._accumulators[fold.result].add(only_live(fold.combiner, self.value(fold.value), live))
        if fold.running:
            self.value.define(fold.result, result)

    def _check(self, check: Check) -> None:
        failed, live = ~self.value(check.valid), self.value.span.live
        status, code = self.value(check.status), self.value(check.code)
        with self.builder.when((failed if live is None else failed & live).any()):
            self.builder.store(code, status, memory=Memory(Space.GLOBAL, 8))


@contextmanager
def fold_block(accumulators: Sequence[Accumulator], lanes: int) -> Iterator[None]:
    for accumulator in accumulators:
        accumulator.begin_block(lanes)
    yield
    for accumulator in accumulators:
        accumulator.end_block()


def _vector_operands(term: Node) -> tuple[Node, ...]:
    """The operands that may differ between lanes, as opposed to those that describe the first lane."""
    if term.op == "load":
        return term.args[::2] if term.attr.walk is Walk.INDEXED else term.args[:1]
    return () if term.op in ("inside", "ramp", "folded") else term.args
