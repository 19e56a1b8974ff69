"""Operations among the lanes of a warp that a member mask names.

Lanes meet only at the same instruction: compilers never split a convergent operation in two.
"""

from __future__ import annotations

import numpy as np

from stridewise.emulator.faults import Array, Fault, Kind, require
from stridewise.emulator.machine.clocks import Clocks
from stridewise.emulator.machine.launch import Batch
from stridewise.emulator.machine.memory import units


class Warps:
    def __init__(self, batch: Batch, clocks: Clocks) -> None:
        self._batch, self._clocks, self._width = batch, clocks, batch.launch.warp
        self.all_lanes = self._masks(np.ones(self._width, bool))

    def ballot(self, threads: Array, votes: Array | bool = True) -> Array:
        """For each thread, the mask of the lanes of its warp that are among `threads` and vote yes."""
        flags = np.zeros(self._batch.size, bool)
        flags[threads] = votes
        return self._masks(flags)[units(threads, self._width)]

    def absent(self, threads: Array, masks: Array, excuse_exited: bool) -> Array:
        """For each thread, the lanes that its mask names but that are elsewhere."""
        if len(threads) == self._batch.size:
            return np.zeros(1, masks.dtype)
        if excuse_exited:
            masks = masks & self._masks(self._batch.alive)[units(threads, self._width)]
        return masks & ~self.ballot(threads)

    def diagnose(self, threads: Array, masks: Array, excuse_exited: bool) -> Fault:
        lanes = self.absent(threads, masks, excuse_exited)[0]
        detail = f"mask {masks[0]:#010x} names lanes {lanes:#010x}, which never reach this instruction"
        return Fault(Kind.MEMBER_MASK, detail, threads[0])

    def leaders(self, threads: Array, masks: Array) -> Array:
        """The lowest thread that each thread has met, after checking that they agree on their mask."""
        lanes = self._batch.lane[threads]
        self._check_named(threads, masks, lanes, "its own lane")
        met: Array = masks & self.ballot(threads)
        leaders: Array = threads - lanes + np.bitwise_count((met & -met) - 1)
        if len(masks) > 1:
            agreed = self._read(threads, masks, leaders) == masks
            agreed &= np.bincount(leaders)[leaders] == np.bitwise_count(met)
            require(
                agreed,
                threads,
                Kind.MEMBER_MASK,
                lambda k: f"not all lanes of {masks[k]:#010x} use that mask",
            )
        return leaders

    def shuffle(self, threads: Array, masks: Array, values: Array, sources: Array) -> Array:
        """Each thread's source lane's value. This orders no memory accesses."""
        if len(masks) > 1 or ~masks[0]:
            self.leaders(threads, masks)
            self._check_named(threads, masks, sources, "the source lane")
        return self._read(threads, values, (threads & -self._width) + sources)

    def synchronize(self, threads: Array, masks: Array) -> None:
        leaders, groups = np.unique(self.leaders(threads, masks), return_inverse=True)
        table = self._clocks.table(len(leaders))
        self._clocks.release(threads, table, groups)
        self._clocks.acquire(threads, table, groups)

    def _masks(self, flags: Array) -> Array:
        return np.packbits(flags, bitorder="little").view(f"<u{self._width // 8}")

    def _read(self, threads: Array, values: Array, sources: Array) -> Array:
        if len(values) < self._batch.size:
            spread = np.empty(self._batch.size, values.dtype)
            spread[threads] = values
            values = spread
        return values[sources]

    def _check_named(self, threads: Array, masks: Array, lanes: Array, role: str) -> None:
        require(
            masks >> lanes.astype(masks.dtype) & 1 != 0,
            threads,
            Kind.MEMBER_MASK,
            lambda k: f"mask {masks[k % len(masks)]:#010x} leaves out {role}, {lanes[k]}",
        )
