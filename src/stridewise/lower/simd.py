"""Lowering for CPUs, where one thread runs a task in wide vectors: `kernel(parameters, task, worker)`.

A vector loop holds its body twice. The wide copy takes several registers at a step, with no masks.
The narrow copy takes one register under a mask, and serves for the tail and for an unaligned head.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from contextlib import nullcontext

from stridewise.ir.dtypes import BOOL, I64
from stridewise.ir.kernel import Builder, Function, Value, Variable
from stridewise.lower import memory, widths
from stridewise.lower.folds import Accumulator
from stridewise.lower.loops import Evaluated, Lowering, fold_block
from stridewise.lower.memory import Span
from stridewise.lower.product import multiply
from stridewise.lower.shuffles import first_lanes, transpose_tile
from stridewise.schedule import tree
from stridewise.schedule.tree import Fold, For, Prefetch, Product, Schedule, Statement, Store, Transpose
from stridewise.targets import Target

_STORE_AHEAD = 2048  # Bytes.
_STREAMED_ROW = 2048  # Bytes. The ends of a row go through the cache, and share lines with what does not.


class SimdLowering(Lowering):
    def __init__(self, name: str, schedule: Schedule, target: Target) -> None:
        super().__init__(Builder(name, (I64, I64, I64), target), schedule, target)
        _, self.value.identity["task"], self.value.identity["worker"] = self.builder.parameters
        self._streaming: tuple[Value, For] | None = None  # In the wide steps of a loop: whether they stream.
        self._known_widths: dict[int, tuple[int, int]] = {}

    def finish(self) -> Function:
        function = super().finish()
        if any(isinstance(each, Store) and each.stream for each in tree.walk(self.schedule.body)):
            self.builder.effect("drain")
        return function

    def _statement(self, statement: Statement) -> None:
        if isinstance(statement, Transpose):
            operands = map(self.value, tree.operands(statement))
            transpose_tile(statement.element.dtype.size, statement.block, *operands)
        elif isinstance(statement, Product):
            multiply(statement, self.value, self.target)
        elif isinstance(statement, Prefetch):
            self._prefetch(statement)
        else:
            super()._statement(statement)

    def _vector_loop(self, loop: For, start: Value, stop: Value, folds: list[Accumulator]) -> None:
        builder, (lanes, wide) = self.builder, self._widths(loop)
        head = self._plan_streaming(loop, start, stop, wide)
        first = start if head is None else builder.op("min", start + head, stop)
        counter, end = Variable(first), first + (stop - first & -wide)
        if wide:
            with builder.when(first < end):
                self._whole_steps(loop, counter, end, Span(wide), folds, wide)
        self._streaming = None
        # The masked steps run on past the end, and around to the lanes before `first`.
        counter.set(end)
        limit = stop if head is None else stop + (first - start)
        with builder.when(end < limit), fold_block(folds, lanes, loop), builder.loop():
            index = position = counter.get()
            left = stop - position
            if head is not None:
                index = (left > 0).select(index, start - left)
                left = (left > 0).select(left, limit - position)
            count = builder.op("min", left, lanes)
            with self.value.scope(loop.axis, index, Span(lanes, count, first_lanes(count, lanes))):
                self.body(loop.body)
            counter.set(builder.opaque(position + count))
            builder.stay(counter.get() < limit)

    def _widths(self, loop: For) -> tuple[int, int]:
        if loop.most:
            return self._short_lanes[loop.axis], 0
        if id(loop) not in self._known_widths:
            self._known_widths[id(loop)] = widths.of_loop(loop, self.vector_terms(loop), self.target)
        return self._known_widths[id(loop)]

    @functools.cached_property
    def _short_lanes(self) -> dict[int, int]:
        """The loops along one short axis share their steps."""
        lanes: dict[int, int] = {}
        for loop in (each for each in tree.walk(self.schedule.body) if isinstance(each, For) and each.most):
            enough = lanes.get(loop.axis, 1 << (loop.most - 1).bit_length())
            terms = self.vector_terms(loop)
            lanes[loop.axis] = min(enough, widths.lanes_of(terms, self.target)) if terms else enough
        return lanes

    def _plan_streaming(self, loop: For, start: Value, stop: Value, wide: int) -> Value | None:
        """Decide whether the wide steps stream their stores, which they can if one head of lanes
        aligns them all. Returns the length of that head."""
        stores = [s for s in loop.body if isinstance(s, Store) and _can_stream(s, wide)]
        scans = any(isinstance(s, Fold) and s.running for s in loop.body)  # It can't leave a head for last.
        if not stores or not stores[0].stream or scans:
            return None
        builder, head = self.builder, self.builder.variable(0)
        streaming = builder.variable(builder.value(False, BOOL))
        is_large = self.value(stores[0].stream).ne(0)
        is_long = (stop - start) * stores[0].site.dtype.size >= _STREAMED_ROW
        with builder.when(is_large & is_long), self.value.scope(loop.axis, start, Span(wide)):
            gap, misfits = None, []
            for place in [self.value.place(store.site) for store in stores]:
                size, address = place.dtype.size, place.base + place.offset
                low_bits = min(self.target.vector_bytes, wide * size) - 1
                gap = (-address & low_bits) >> size.bit_length() - 1 if gap is None else gap
                misfits.append(address + gap * (place.site.run * size) & low_bits)
            assert gap is not None
            streaming.set(functools.reduce(operator.or_, misfits).eq(0))
            head.set(streaming.get().select(gap, 0))
        self._streaming = streaming.get(), loop
        return head.get()

    def _store(self, stores: Sequence[Evaluated]) -> None:
        lanes = self.value.span.lanes
        if self.value.span.live is not None:  # Hardware does not prefetch for masked accesses.
            for place in (place for store, place, _ in stores if store.stream):
                self.builder.effect("prefetch", (place.base + _STORE_AHEAD, place.offset))
        condition, loop = self._streaming or (None, None)
        streamed = [each for each in stores if loop and each[0] in loop.body and _can_stream(each[0], lanes)]
        super()._store([each for each in stores if not any(each is other for other in streamed)])
        if not streamed or condition is None:
            return
        with self.builder.when(condition):
            for _, place, values in streamed:
                memory.store(place, values, stream=True)
        with self.builder.otherwise():
            super()._store(streamed)

    def _prefetch(self, prefetch: Prefetch) -> None:
        span, base, offset = self.value.span, self.value(prefetch.base), self.value(prefetch.offset)
        with self.builder.when(self.value(prefetch.wanted).ne(0)) if span.live is None else nullcontext():
            for line in range(0, span.lanes * prefetch.step, tree.LINE):
                self.builder.effect("prefetch", (base, offset + line))


def _can_stream(store: Store, lanes: int) -> bool:
    return store.stream is not None and lanes * store.site.dtype.size >= 16
