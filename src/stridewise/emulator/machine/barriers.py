"""The hardware barriers of blocks and of clusters."""

from __future__ import annotations

import numpy as np

from stridewise.emulator.faults import Array, Fault, Kind, require
from stridewise.emulator.machine.clocks import Clocks
from stridewise.emulator.machine.launch import Batch


class Barriers:
    """Each *scope*, a run of `span` threads, has `names` barriers. A thread arrives, and then may wait."""

    def __init__(self, batch: Batch, clocks: Clocks, span: int, names: int) -> None:
        self._batch, self._clocks, self._span, self._names = batch, clocks, span, names
        count = batch.size // span * names
        self._arrived, self._quorum, self._generation = np.zeros((3, count), np.int64)
        self._gathering, self._completed = clocks.table(count), clocks.table(count)
        self._barrier = np.zeros(batch.size, np.intp)  # Where each thread last arrived,
        self._ticket = np.full(batch.size, np.iinfo(np.int64).max)  # and in which generation.

    def arrive(
        self, threads: Array, names: Array | int = 0, quorum: Array | int = 0, release: bool = True
    ) -> None:
        """A quorum of 0 stands for all the threads of the scope that have not exited."""
        require(np.less(names, self._names), threads, Kind.BARRIER, f"there are only {self._names} barriers")
        barriers = threads // self._span * self._names + names
        self._barrier[threads], self._ticket[threads] = barriers, self._generation[barriers]
        self._quorum[barriers] = quorum
        self._arrived += np.bincount(barriers, minlength=len(self._arrived))
        if np.any(quorum):
            whole = np.equal(quorum % self._batch.launch.warp, 0)
            require(whole, threads, Kind.BARRIER, "a barrier's count must be a whole number of warps")
            fits = (self._arrived <= self._quorum)[barriers]
            require(fits, threads, Kind.BARRIER, "more threads arrive than the barrier's count")
        if release:
            self._clocks.release(threads, self._gathering, barriers)
        self._settle()

    def is_open(self, threads: Array) -> Array:
        self._settle()  # The stragglers may have exited since.
        return self._generation[self._barrier[threads]] > self._ticket[threads]

    def leave(self, threads: Array) -> None:
        self._clocks.acquire(threads, self._completed, self._barrier[threads])
        self._ticket[threads] = np.iinfo(np.int64).max

    def diagnose(self, threads: Array) -> Fault:
        barrier = self._barrier[threads[0]]
        detail = f"{self._arrived[barrier]} of {self._needed()[barrier]} threads arrive at this barrier"
        return Fault(Kind.DEADLOCK, detail, threads[0])

    def _needed(self) -> Array:
        living = self._batch.alive.reshape(-1, self._span).sum(axis=1)
        return np.where(self._quorum, self._quorum, living.repeat(self._names))

    def _settle(self) -> None:
        if not self._arrived.any():
            return
        full = np.flatnonzero((self._arrived > 0) & (self._arrived >= self._needed()))
        self._arrived[full] = 0
        self._generation[full] += 1
        self._completed[full] = self._gathering[full]
        if not self._batch.alive.all():  # Exiting counts as arriving, and so publishes a thread's writes.
            whole = full[self._quorum[full] == 0]
            rows, offsets = np.nonzero(~self._batch.alive.reshape(-1, self._span)[whole // self._names])
            exited = whole[rows] // self._names * self._span + offsets
            self._completed[whole[rows], self._batch.member[exited]] = self._clocks.tick()
