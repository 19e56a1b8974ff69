"""Barriers in shared memory, which count arrivals and the bytes of asynchronous copies.

A copy's bytes move as it starts, but are stamped as the work of its mbarrier, whose clock reaches a
thread only through a successful wait. So the race detector catches any earlier use of them.
"""

from __future__ import annotations

import numpy as np

from stridewise.emulator.faults import Array, Fault, Kind, require
from stridewise.emulator.machine.clocks import Clocks
from stridewise.emulator.machine.launch import MBARRIERS, Batch, member_of
from stridewise.emulator.machine.shared import SharedMemory

_LIMIT = 1 << 20  # Of arrivals, and of bytes in flight.


class MBarriers:
    """Methods take barriers' numbers, which `find` gives for their places."""

    def __init__(self, batch: Batch, clocks: Clocks, shared: SharedMemory) -> None:
        self._batch, self._clocks, self._shared = batch, clocks, shared
        count = batch.blocks * MBARRIERS
        self._slots = np.full(shared.pitch // 8, -1)  # By offset; the same in every block.
        self._creation, self._creator, self._quorum, self._pending = np.zeros((4, count), np.int64)
        self._phase, self._expected, self._copied = np.zeros((3, count), np.int64)
        self._fenced = np.zeros(count, bool)
        self._unseen = np.zeros(count, bool)  # No wait has yet succeeded on the last phase,
        self._awaited = np.zeros(count, bool)  # or on the last copy.
        self._gathering, self._completed = clocks.table(count), clocks.table(count)

    def initialize(self, threads: Array, places: Array, quorum: Array) -> None:
        require((quorum > 0) & (quorum < _LIMIT), threads, Kind.BARRIER, "the count must be 1 to 2**20 - 1")
        for word in np.unique(places % self._shared.pitch // 8):
            if self._slots[word] < 0:
                self._slots[word] = self._slots.max() + 1
        if self._slots.max() >= MBARRIERS:
            raise Fault(
                Kind.BARRIER, f"the emulator has only {MBARRIERS} mbarriers for each block", threads[0]
            )
        self._shared.claim(threads, places, 8, self._batch.agent[threads])
        barriers = self._numbers(places)
        self._creation[barriers], self._creator[barriers] = self._shared.last_write(threads, places), threads
        self._quorum[barriers] = self._pending[barriers] = quorum
        for state in (self._phase, self._expected, self._copied, self._fenced, self._unseen):
            state[barriers] = 0
        self._clocks.tick()  # So that a later store over the barrier has another stamp.

    def find(self, threads: Array, places: Array) -> Array:
        barriers, stamps = self._numbers(places), self._shared.last_write(threads, places)
        valid = (barriers >= 0) & (stamps != 0) & (self._creation[barriers] == stamps)
        require(valid, threads, Kind.BARRIER, "this mbarrier is not initialised, or has been overwritten")
        return barriers

    def invalidate(self, barriers: Array) -> None:
        self._creation[barriers] = 0

    def fence(self, threads: Array) -> None:
        """Show the barriers that these threads initialised to the async proxy."""
        self._fenced |= np.isin(self._creator, threads)

    def blocks(self, barriers: Array) -> Array:
        return barriers // MBARRIERS

    def agents(self, barriers: Array, bulk: bool = True) -> Array:
        batch = self._batch
        clusters, in_cluster = np.divmod(barriers, batch.signals)
        agents: Array = batch.agent[clusters * batch.members] + batch.members + in_cluster
        return agents if bulk else agents + batch.signals

    def publish(self, barriers: Array, bulk: bool = True) -> None:
        """Whoever waits for the current phase will follow the copies so far."""
        self._awaited[barriers] = True
        self._gathering[barriers, member_of(self.agents(barriers, bulk))] = self._clocks.tick()

    def expect(self, threads: Array, barriers: Array, size: Array) -> None:
        np.add.at(self._expected, barriers, size.astype(np.int64))
        within = (self._expected - self._copied)[barriers] < _LIMIT
        require(within, threads, Kind.TRANSACTION_COUNT, "an mbarrier can expect at most 2**20 - 1 bytes")

    def arrive(self, threads: Array, barriers: Array, count: Array, release: bool) -> Array:
        """Returns the phase that each thread arrived in."""
        require(~self._unseen[barriers], threads, Kind.MISSING_WAIT, "nothing waited for the previous phase")
        np.subtract.at(self._pending, barriers, count.astype(np.int64))
        require(
            self._pending[barriers] >= 0, threads, Kind.BARRIER, "more arrivals than the mbarrier's count"
        )
        if release:
            self._clocks.release(threads, self._gathering, barriers)
        phases = self._phase[barriers]
        self._advance(barriers)
        return phases

    def complete(self, threads: Array, barriers: Array, size: int) -> None:
        """Count the bytes of one copy for each thread."""
        unfenced = "the thread that initialises an mbarrier must fence before a copy signals it"
        require(self._fenced[barriers], threads, Kind.MISSING_FENCE, unfenced)
        surplus = f"the phase had all the bytes that it expected before this copy of {size} more"
        require(~self._unseen[barriers], threads, Kind.TRANSACTION_COUNT, surplus)
        np.add.at(self._copied, barriers, size)
        self.publish(barriers)
        self._advance(barriers)

    def is_open(self, barriers: Array, parity: Array) -> Array:
        differs: Array = (self._phase[barriers] ^ parity) & 1
        return differs.astype(bool)

    def leave(self, threads: Array, barriers: Array) -> None:
        self._clocks.acquire(threads, self._completed, barriers)
        self._unseen[barriers] = False
        self._awaited[barriers] = self._copied[barriers] > 0

    def diagnose(self, threads: Array, barriers: Array) -> Fault:
        barrier = barriers[0]
        if pending := self._pending[barrier]:
            detail = f"phase {self._phase[barrier]} of this mbarrier lacks {pending} of its arrivals"
            return Fault(Kind.DEADLOCK, detail, threads[0])
        return self._miscount(barrier, threads[0])

    def check_exit(self) -> None:
        for barrier in np.flatnonzero(self._expected != self._copied)[:1]:
            raise self._miscount(barrier, self._creator[barrier])
        require(
            ~self._awaited, self._creator, Kind.MISSING_WAIT, "the block exits with a copy into it in flight"
        )

    def _miscount(self, barrier: int, thread: int) -> Fault:
        detail = (
            f"an mbarrier expects {self._expected[barrier]} bytes, but copies bring {self._copied[barrier]}"
        )
        return Fault(Kind.TRANSACTION_COUNT, detail, thread)

    def _numbers(self, places: Array) -> Array:
        blocks, offsets = np.divmod(places, self._shared.pitch)
        slots = self._slots[offsets // 8]
        return np.where(slots < 0, -1, blocks * MBARRIERS + slots)

    def _advance(self, barriers: Array) -> None:
        done = np.unique(barriers[((self._pending == 0) & (self._expected == self._copied))[barriers]])
        self._phase[done] += 1
        self._pending[done], self._unseen[done] = self._quorum[done], True
        self._expected[done] = self._copied[done] = 0
        self._completed[done] = self._gathering[done]
