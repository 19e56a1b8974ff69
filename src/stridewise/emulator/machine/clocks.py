"""Vector clocks: which accesses synchronisation has ordered before a thread's next step.

An access is recorded as a *stamp*, which packs its time and its agent. A thread's clock holds, for
each member of its cluster, the time up to which that member is known to have got. Threads that have
synchronised share one row of the table of clocks, so a barrier costs about as much as a load.
"""

from __future__ import annotations

import numpy as np

from stridewise.emulator.faults import Array
from stridewise.emulator.machine.launch import MEMBER_BITS, Batch, member_of

_AGENT_BITS = 40


def agent_of(stamps: Array) -> Array:
    return stamps & (1 << _AGENT_BITS) - 1


def time_of(stamps: Array) -> Array:
    return stamps >> _AGENT_BITS


def run_starts(values: Array) -> Array:
    """The positions at which runs of equal values start."""
    return np.concatenate([[True], values[1:] != values[:-1]]).nonzero()[0]


class Clocks:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._members = batch.agents
        self._rows = self.table(1)
        self._row = np.zeros(batch.size, np.intp)
        self.now = 1  # So a stamp of 0, for no access, precedes everything.

    def table(self, objects: int) -> Array:
        """Clocks for synchronisation objects, which carry knowledge from releasing to acquiring threads."""
        return np.zeros((objects, self._members), np.int32)

    def tick(self) -> int:
        """A time later than all past accesses and earlier than all future ones."""
        self.now += 2
        return self.now - 1

    def stamp(self, agents: Array) -> Array:
        return agents + (self.now << _AGENT_BITS)

    def known(self, threads: Array, agents: Array) -> Array:
        """The time up to which each agent's accesses precede each thread's next step."""
        difference = agents ^ self.batch.agent[threads]
        times = self._rows.reshape(-1)[self._row[threads] * self._members + member_of(agents)]
        return np.where(difference == 0, self.now, times * (difference >> MEMBER_BITS == 0))

    def follows(self, threads: Array, stamps: Array) -> Array:
        return time_of(stamps) <= self.known(threads, agent_of(stamps))

    def release(self, threads: Array, table: Array, objects: Array) -> None:
        targets, rows, _ = self._pairs(threads, objects)
        starts = run_starts(targets)
        joined = self._rows[rows]
        if len(starts) < len(rows):
            joined, targets = np.maximum.reduceat(joined, starts), targets[starts]
        table[targets] = np.maximum(table[targets], joined)
        table[objects, self.batch.member[threads]] = self.tick()

    def acquire(self, threads: Array, table: Array, objects: Array) -> None:
        sources, rows, pair = self._pairs(threads, objects)
        self._row[threads] = len(self._rows) + pair
        used = np.bincount(self._row) > 0
        kept = self._rows[used[: len(self._rows)]]
        self._rows = np.concatenate([kept, np.maximum(self._rows[rows], table[sources])])
        self._row = (np.cumsum(used) - 1)[self._row]

    def _pairs(self, threads: Array, objects: Array) -> tuple[Array, Array, Array]:
        """The distinct pairs of an object and a row, sorted by object, and each thread's pair."""
        keys = objects << 32 | self._row[threads]
        runs = run_starts(keys)  # Neighbours mostly agree, which leaves little to sort.
        pairs, inverse = np.unique(keys[runs], return_inverse=True)
        return pairs >> 32, pairs & 0xFFFFFFFF, inverse.repeat(np.append(runs[1:], len(keys)) - runs)
