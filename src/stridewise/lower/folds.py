"""Accumulators for reductions and scans.

A loop folds a short block into a register, then the block into a total. A floating-point total also
carries the rounding errors of those additions, so a sum is as accurate as one block's, at any length.
"""

from __future__ import annotations

from stridewise.ir.dtypes import F32, F64
from stridewise.ir.kernel import Builder, Value, Variable
from stridewise.ir.ops import identity
from stridewise.lower import math
from stridewise.lower.shuffles import halves
from stridewise.schedule.tree import Fold

BLOCK = 16
"""Steps in a block: as many as each accumulator of NumPy's pairwise sum takes."""


def narrow(combiner: str, vector: Value, lanes: int) -> Value:
    """Fold a vector's halves together until it has `lanes` lanes."""
    # Testing for NaN once, beside the folds, takes it off their chain of latencies.
    tests_once = combiner in ("min", "max") and vector.dtype in (F32, F64) and lanes == 1 and vector.lanes > 4
    combine, result = vector.builder.op if tests_once else math.apply, vector
    while result.lanes > lanes:
        result = combine(combiner, *halves(result))
    return vector.ne(vector).any().select(float("nan"), result) if tests_once else result


def only_live(combiner: str, value: Value, live: Value | None) -> Value:
    return value if live is None else live.select(value, identity(combiner, value.dtype))


class Accumulator:
    def __init__(self, builder: Builder, fold: Fold, lanes: int, in_blocks: bool) -> None:
        self.builder, self.combiner, self.dtype = builder, fold.combiner, fold.value.dtype
        self.scope, self.total = fold.scope, self._start(lanes)
        self.block = self.total
        rounds = self.combiner == "add" and self.dtype.is_float
        if rounds and fold.running:
            self.total.set(-0.0)  # A scan begins with its first element, whatever its sign.
        self.is_compensated = rounds and in_blocks and not fold.running
        self._error, self._last_blocks = self._start(lanes), self._start(lanes)

    def _start(self, lanes: int) -> Variable:
        return Variable(self.builder.value(identity(self.combiner, self.dtype), self.dtype, lanes))

    def begin_block(self, lanes: int) -> None:
        self.block = self._start(lanes)

    def add(self, value: Value) -> Value:
        result = math.apply(self.combiner, value, self.block.get())  # So `max` tests the value for NaN.
        self.block.set(result)
        return result

    def scan(self, value: Value) -> Value:
        """The running fold at each lane, for a combiner that is exact in any order."""
        lanes = value.lanes
        nothing = self.builder.value(identity(self.combiner, self.dtype), self.dtype, lanes)
        for distance in (1 << k for k in range(lanes.bit_length() - 1)):
            earlier = nothing.shuffle(range(lanes - distance, 2 * lanes - distance), value)
            value = math.apply(self.combiner, value, earlier)
        before = self.total.get()
        self.total.set(math.apply(self.combiner, value.shuffle([lanes - 1] * before.lanes), before))
        return math.apply(self.combiner, value, before.shuffle([k % before.lanes for k in range(lanes)]))

    def end_block(self, ending: int | None = None) -> None:
        """Where the fold's own loop is `ending`, too few additions are left for their errors to matter."""
        block, total = narrow(self.combiner, self.block.get(), self.total.lanes), self.total.get()
        self.block.set(identity(self.combiner, self.dtype))
        if self.is_compensated and ending == self.scope:
            self._last_blocks.set(self._last_blocks.get() + block)
            return
        result = math.apply(self.combiner, total, block)
        if self.is_compensated:
            taken = result - total
            self._error.set(self._error.get() + ((total - (result - taken)) + (block - taken)))
        self.total.set(result)

    def result(self) -> Value:
        if not self.is_compensated:
            return self.total.get()
        error = self._error.get()  # That of an infinite total is NaN.
        return self.total.get() + (error.eq(error).select(error, 0) + self._last_blocks.get())
