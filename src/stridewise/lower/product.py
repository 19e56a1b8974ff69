"""The inner kernels of a matrix product: a block of rows by a block of columns, in registers.

Two factors that are contiguous along the depth can give dot products, with vectors along the depth.
Otherwise each element of a row scales vectors that run along the columns of the right factor, read where
it lies or from a packed panel. Either way that factor comes from memory once, while the blocks of rows take
turns to prefetch what is next. Each block of the depth is summed from zero, which keeps long sums accurate.
A level is an index along the depth.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from stridewise.ir.dtypes import BF16, I64, DType
from stridewise.ir.kernel import Operand, Value, Variable
from stridewise.lower import math
from stridewise.lower.shuffles import first_lanes, pick, transpose_tile
from stridewise.lower.terms import Evaluator
from stridewise.schedule.tree import LINE, TRANSPOSE_BLOCK, Matrix, Packing, Product
from stridewise.targets import Target


def multiply(product: Product, value: Evaluator, target: Target) -> None:
    (_Dots if product.blocking.dots else _Scaled)(product, value, target).run()


class _Factor(NamedTuple):
    """A Matrix whose operands have been evaluated."""

    dtype: DType
    start: Value
    pitch: Value
    step: Value

    def at(self, index: Operand, level: Operand) -> _Factor:
        return self._replace(start=self.start + self.pitch * index + self.step * level)


class _Kernel(abc.ABC):
    def __init__(self, product: Product, value: Evaluator, target: Target) -> None:
        self.builder, self.dtype, self.product = value.builder, product.dtype, product
        self.value, self.target, self.blocking = value, target, product.blocking
        self.lanes = target.vector_bytes // product.dtype.size
        self.rows, self.columns, self.depth = map(value, (product.rows, product.columns, product.depth))
        self.left, self.right = (
            _Factor(m.dtype, value(m.start), value(m.pitch), value(m.step))
            for m in (product.left, product.right)
        )
        self.scratch, self.pitch = value(product.scratch), value(product.scratch_pitch)
        self.turns = (self.rows + (self.blocking.rows - 1)) // self.blocking.rows

    @abc.abstractmethod
    def run(self) -> None: ...

    @contextmanager
    def _each_level(self, step: Operand) -> Iterator[tuple[Value, Value]]:
        """The start and length of each block of the depth."""
        with self.builder.count(0, self.depth, step) as level:
            yield level, self.builder.op("min", self.depth - level, step)

    @contextmanager
    def _each_turn(self, left: _Factor) -> Iterator[tuple[Value, list[Value], Value]]:
        """For each block of rows: its number, its rows' addresses, and its first row in scratch. A ragged
        block repeats its last row, into spare rows of scratch."""
        height = self.blocking.rows
        with self.builder.count(0, self.turns) as turn:
            rows = [self.builder.op("min", turn * height + k, self.rows - 1) for k in range(height)]
            starts = [self.builder.opaque(left.start + row * left.pitch) for row in rows]
            yield turn, starts, self.builder.opaque(self.scratch + turn * height * self.pitch)

    def _load(
        self, dtype: DType, base: Value, offset: Operand, lanes: int, mask: Value | None = None
    ) -> Value:
        return math.cast(self.builder.load(dtype, base, offset, lanes, mask), self.dtype)

    def _zeros(self) -> list[list[Variable]]:
        zero = self.builder.value(0, self.dtype, self.lanes)
        return [[Variable(zero) for _ in range(self.blocking.width)] for _ in range(self.blocking.rows)]

    def _add(self, total: Variable, a: Value, b: Value) -> None:
        total.set(self.builder.fma(a, b, total.get()) if self.dtype.is_float else a * b + total.get())

    def _deposit(self, sums: Sequence[Sequence[Value]], corner: Value, level: Value) -> None:
        """Store the sums of the first block of the depth, and add those of the others."""
        builder, stride = self.builder, sums[0][0].lanes * self.dtype.size
        rows = [corner + self.pitch * k for k in range(len(sums))]
        places = [(x, row, k * stride) for row, xs in zip(rows, sums, strict=True) for k, x in enumerate(xs)]
        with builder.when(level.eq(0)):
            for vector, row, offset in places:
                builder.store(vector, row, offset)
        with builder.otherwise():
            for vector, row, offset in places:
                builder.store(vector + builder.load(self.dtype, row, offset, vector.lanes), row, offset)


class _Dots(_Kernel):
    """Vectors run along the depth, and their lanes are added up at the end of each block."""

    @property
    def _in_pairs(self) -> bool:
        return self.left.dtype is self.right.dtype is BF16 and self.target.has_pair_dots

    def _load(
        self, dtype: DType, base: Value, offset: Operand, lanes: int, mask: Value | None = None
    ) -> Value:
        return (self.builder.load if self._in_pairs else super()._load)(dtype, base, offset, lanes, mask)

    def _add(self, total: Variable, a: Value, b: Value) -> None:
        if not self._in_pairs:
            return super()._add(total, a, b)
        total.set(self.builder.emit("pair_dot", (total.get(), a, b), self.dtype, self.lanes))

    def run(self) -> None:
        builder, width, right = self.builder, self.blocking.width, self.right
        # Even blocks, since each prefetches only its own length of the next.
        blocks = (self.depth - 1) // self.blocking.depth + 1
        step = ((self.depth - 1) // blocks + 2 * self.lanes) & (-2 * self.lanes)
        with builder.count(0, self.columns, width) as column, self._each_level(step) as (level, length):
            last = self.columns - 1
            rights = [right.at(builder.op("min", column + k, last), level).start for k in range(width)]
            more = level + length < self.depth
            following = more.select(right.at(column, level + length).start, right.at(column + width, 0).start)
            with self._each_turn(self.left.at(0, level)) as (turn, lefts, corner):
                share = self.blocking.prefetches
                ahead = [following + (turn * share + k) % width * right.pitch for k in range(share)]
                sums = self._block(lefts, rights, ahead, length)
                self._deposit(sums, corner + column * self.dtype.size, level)

    def _block(
        self, lefts: list[Value], rights: list[Value], ahead: list[Value], length: Value
    ) -> list[list[Value]]:
        builder, totals, lanes = self.builder, self._zeros(), self.lanes * (2 if self._in_pairs else 1)
        left_type, right_type = self.left.dtype, self.right.dtype

        def step(index: Value, mask: Value | None) -> None:
            left = [self._load(left_type, base, index * left_type.size, lanes, mask) for base in lefts]
            for k, base in enumerate(rights):  # One at a time, to leave the registers to the totals.
                weight = self._load(right_type, base, index * right_type.size, lanes, mask)
                for row, vector in zip(totals, left, strict=True):
                    self._add(row[k], vector, weight)

        whole, counter = length & -lanes, builder.variable(0)
        with builder.loop():
            index = counter.get()
            builder.stay(index < whole)
            step(index, None)
            for base in ahead:
                builder.effect("prefetch", (base, index * right_type.size))
            counter.set(builder.opaque(index + lanes))
        with builder.when(whole < length):
            step(whole, first_lanes(length - whole, lanes))
        return [[_sum_each([total.get() for total in row])] for row in totals]


class _Scaled(_Kernel):
    """Vectors run along the columns, and each element of a row scales them."""

    def run(self) -> None:
        builder, right = self.builder, self.right
        with self._each_level(self.blocking.depth) as (level, length):
            left = self._pack(self.product.left, self.left.at(0, level), self.rows, length)
            more = level + length < self.depth
            following = more.select(right.at(0, level + length).start, right.at(self.columns, 0).start)
            with builder.count(0, self.columns, self.blocking.width * self.lanes) as column:
                self._panel(left, column, level, length, following + column * right.pitch)

    def _panel(self, left: _Factor, column: Value, level: Value, length: Value, following: Value) -> None:
        count = self.builder.op("min", self.columns - column, self.blocking.width * self.lanes)
        right = self._pack(self.product.right, self.right.at(column, level), count, length)

        def sweep(masks: Sequence[Value | None]) -> None:
            with self._each_turn(left) as (turn, lefts, corner):
                sums = self._block(lefts, left, right, masks, length, self._prefetcher(following, turn))
                self._deposit(sums, corner + column * self.dtype.size, level)

        if self.product.right.packing:
            sweep([None] * self.blocking.width)
        else:
            self._masked_if_short(count, sweep)

    def _masked_if_short(self, count: Value, body: Callable[[Sequence[Value | None]], None]) -> None:
        width = self.blocking.width
        with self.builder.when(count >= width * self.lanes):
            body([None] * width)
        with self.builder.otherwise():
            body([first_lanes(count - k * self.lanes, self.lanes) for k in range(width)])

    def _block(
        self,
        lefts: list[Value],
        left: _Factor,
        right: _Factor,
        masks: Sequence[Value | None],
        length: Value,
        prefetch: Callable[[Value, Value], None],
    ) -> list[list[Value]]:
        builder, totals, stride = self.builder, self._zeros(), self.lanes * right.dtype.size
        level, offset, weights = builder.variable(0), builder.variable(0), builder.variable(right.start)
        with builder.loop():
            prefetch(level.get(), weights.get())
            vectors = [
                self._load(right.dtype, weights.get(), k * stride, self.lanes, mask)
                for k, mask in enumerate(masks)
            ]
            for row, base in zip(totals, lefts, strict=True):
                scale = self._load(left.dtype, base, offset.get(), 1)
                for total, vector in zip(row, vectors, strict=True):
                    self._add(total, scale, vector)
            for counter, step in ((offset, left.step), (weights, right.step), (level, 1)):
                counter.set(builder.opaque(counter.get() + step))
            builder.stay(level.get() < length)
        return [[total.get() for total in row] for row in totals]

    def _prefetcher(self, following: Value, turn: Value) -> Callable[[Value, Value], None]:
        """What a step does, given its level and its weights, to fetch the panel at `following`. Streamed
        weights keep memory busy throughout; for packed ones, each turn fetches a line at each step."""
        builder, right, packing = self.builder, self.right, self.product.right.packing
        panel, depth = self.blocking.width * self.lanes, self.blocking.depth
        # The panel lies in memory as `runs` runs of `run` elements, and the turns share out each run's lines.
        run, runs = (depth, panel) if packing is Packing.TRANSPOSED else (panel, depth)
        lines = max(run * right.dtype.size // LINE, 1)
        first, ahead = following + (turn * max(depth // runs, 1) & lines - 1) * LINE, right.step * depth

        def prefetch(level: Value, weights: Value) -> None:
            if packing is Packing.TRANSPOSED:
                line = level >> runs.bit_length() - 1
                builder.effect("prefetch", (first + line * LINE, (level & runs - 1) * right.pitch))
            elif packing is Packing.COPIED:
                builder.effect("prefetch", (first, level * right.step))
            else:
                for offset in range(0, self.blocking.prefetches * LINE, LINE):
                    builder.effect("prefetch", (weights + ahead, builder.value(offset)))

        return prefetch

    def _pack(self, matrix: Matrix, source: _Factor, count: Value, length: Value) -> _Factor:
        """A block of a factor, with `count` elements side by side at each level, in the product's type."""
        if not matrix.packing:
            return source
        assert matrix.panel and matrix.panel_step
        builder, size, lanes, width = self.builder, self.dtype.size, self.lanes, self.blocking.width
        start, step = self.value(matrix.panel), self.value(matrix.panel_step)
        panel = _Factor(self.dtype, start, builder.value(size), step)
        if matrix.packing is Packing.TRANSPOSED:
            tile = length, count, source.start, source.pitch
            transpose_tile(size, TRANSPOSE_BLOCK, *tile, start, step, builder.value(0))
            return panel
        offsets: list[Operand] = [k * lanes * source.dtype.size for k in range(width)]
        if matrix.packing is Packing.GATHERED:
            numbers = (builder.vector(range(k * lanes, (k + 1) * lanes), I64) for k in range(width))
            offsets = [lane * source.pitch for lane in numbers]
        with builder.count(0, length) as level, builder.count(0, count, width * lanes) as first:
            origin, target = (builder.opaque(x.at(first, level).start) for x in (source, panel))

            def copy(masks: Sequence[Value | None]) -> None:
                for k, (offset, mask) in enumerate(zip(offsets, masks, strict=True)):
                    vector = self._load(source.dtype, origin, offset, lanes, mask)
                    builder.store(vector, target, k * lanes * size)

            self._masked_if_short(count - first, copy)
        return panel


def _sum_each(vectors: list[Value]) -> Value:
    """A vector whose first lanes are the sums of the vectors, of which there are no more than lanes."""
    lanes = vectors[0].lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = [(vectors[k], vectors[min(k + 1, len(vectors) - 1)]) for k in range(0, len(vectors), 2)]
        vectors = [pick(pair, range(0, 2 * lanes, 2)) + pick(pair, range(1, 2 * lanes, 2)) for pair in pairs]
    return vectors[0]
