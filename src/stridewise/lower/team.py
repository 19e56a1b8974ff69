"""A team of GPU threads: who is who, waiting for one another, and folding across them."""

from __future__ import annotations

from stridewise.ir.dtypes import BOOL, I32, I64, SIGNED, U8
from stridewise.ir.kernel import Builder, Memory, Operand, Space, Value, Variable
from stridewise.lower import math
from stridewise.lower.folds import only_live
from stridewise.schedule.tree import TEAM_HEADER

_SLOTS = Memory(Space.SHARED, 8)
_CLUSTER_SLOT = TEAM_HEADER - 8  # In the header of shared memory, after a slot for each warp.


class Team:
    """`member` is this thread's place in its team, `number` the team's in its block, and `rank` the
    block's in its cluster."""

    def __init__(self, builder: Builder, width: Value, cluster: int, warp: int) -> None:
        self.builder, self.width, self.cluster, self.warp = builder, width, cluster, warp
        thread, threads, block = (
            builder.emit("special", (), I64, 1, name) for name in ("thread", "threads", "block")
        )
        shift = builder.op("ctz", width)
        self.member, self.number = thread & width - 1, thread >> shift
        self.rank = block & cluster - 1
        self.task = (block >> cluster.bit_length() - 1) * (threads >> shift) + self.number
        self.leads = (self.member | self.rank).eq(0)
        self._in_warp = builder.op("min", width, warp)
        ones = (builder.value(2) << self._in_warp - 1) - 1
        self._lanes = (ones << (thread & warp - 1 & -width)).cast(SIGNED[warp // 8])

    def sync(self) -> None:
        """Wait for this block's part of the team, and see its stores."""
        builder = self.builder
        with builder.when(self.width > self.warp):
            builder.effect("sync_block")
        with builder.otherwise():
            builder.effect("sync_lanes", (self._lanes,))

    def _warp_totals(self, total: Value) -> Value:
        """In a team of n warps, thread t gets the total of warp t % n."""
        builder, zero = self.builder, self.builder.value(0)
        with builder.when((self.member & self.warp - 1).eq(0)):
            builder.store(_word(total), zero, self.member // self.warp * 8, memory=_SLOTS)
        builder.effect("sync_block")
        share = builder.load(I64, zero, (self.member & self.width // self.warp - 1) * 8, memory=_SLOTS)
        builder.effect("sync_block")
        return _from_word(share, total)

    def scan(self, combiner: str, value: Value) -> tuple[Value, Value]:
        """The fold of the values up to this thread's own, and the fold of them all."""
        builder, prefix, total = self.builder, Variable(value), Variable(value)
        distance = builder.variable(1)
        with builder.loop():
            builder.stay(distance.get() < self._in_warp)
            other, mine = self._exchange(total.get(), distance.get().cast(I32)), prefix.get()
            prefix.set((self.member & distance.get()).ne(0).select(math.apply(combiner, other, mine), mine))
            total.set(math.apply(combiner, total.get(), other))
            distance.set(distance.get() * 2)
        with builder.when(self.width > self.warp):
            warps, share = self.width // self.warp, self._warp_totals(total.get())
            earlier = only_live(combiner, share, self.member & warps - 1 < self.member // self.warp)
            after = math.apply(combiner, self._butterfly(combiner, earlier, warps), prefix.get())
            prefix.set((self.member < self.warp).select(prefix.get(), after))
            total.set(self._butterfly(combiner, share, warps))
        return prefix.get(), total.get()

    def fold(self, combiner: str, value: Value) -> Value:
        """Every thread gets the fold of all their values, in an order that the team's size fixes."""
        builder = self.builder
        total = Variable(self._butterfly(combiner, value, self._in_warp))
        with builder.when(self.width > self.warp):
            total.set(self._butterfly(combiner, self._warp_totals(total.get()), self.width // self.warp))
        if self.cluster > 1:
            with builder.when(self.member.eq(0)):
                builder.store(_word(total.get()), builder.value(0), _CLUSTER_SLOT, memory=_SLOTS)
            builder.effect("sync_cluster")
            rank = self.member & self.cluster - 1
            share = builder.emit("load_remote", (builder.value(_CLUSTER_SLOT), rank), I64)
            builder.effect("sync_cluster")
            total.set(self._butterfly(combiner, _from_word(share, value), self.cluster))
        return total.get()

    def _butterfly(self, combiner: str, value: Value, lanes: Operand) -> Value:
        builder, total = self.builder, Variable(value)
        distance = Variable(builder.value(lanes).cast(I32) >> 1)
        with builder.loop():
            builder.stay(distance.get() > 0)
            total.set(math.apply(combiner, total.get(), self._exchange(total.get(), distance.get())))
            distance.set(distance.get() >> 1)
        return total.get()

    def _exchange(self, value: Value, distance: Value) -> Value:
        """The value of the lane whose number differs in the bit `distance`. A shuffle moves 32 bits."""

        def shuffle(half: Value) -> Value:
            return self.builder.emit("exchange", (self._lanes, half.cast(I32), distance), I32).cast(I64)

        word = _word(value)
        if value.dtype.size < 8:
            return _from_word(shuffle(word), value)
        return _from_word(shuffle(word >> 32) << 32 | shuffle(word) & 0xFFFF_FFFF, value)


def _word(value: Value) -> Value:
    return (value.cast(U8) if value.dtype is BOOL else value).bits().cast(I64)


def _from_word(word: Value, like: Value) -> Value:
    return word.ne(0) if like.dtype is BOOL else word.cast(SIGNED[like.dtype.size]).bitcast(like.dtype)
