"""The race detector: who last touched each part of a memory, and whether the next access is ordered.

A *place* is a byte's position in the memory. History is kept for *cells*, which are as wide as the
narrowest access so far. A cell remembers its last write and two of the reads since: those by the lowest
and the highest thread. Threads synchronise in contiguous groups, so a writer that follows both of those
follows every reader between them.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from stridewise.emulator.arithmetic import round_up
from stridewise.emulator.faults import Array, Fault, Kind
from stridewise.emulator.machine.clocks import Clocks, agent_of
from stridewise.emulator.machine.memory import units


class History:
    def __init__(self, size: int, race: Kind, describe: Callable[[int], str]) -> None:
        self._race, self._describe = race, describe
        self._cell = 16
        self._writes, self._low_reads, self._high_reads = np.zeros((3, round_up(size, 16) // 16), np.int64)

    def cells(self, threads: Array, places: Array, width: int) -> tuple[Array, Array]:
        """The thread and the cell of each part of each access. Earlier results are no longer valid."""
        if width < self._cell:
            stamps = (self._writes, self._low_reads, self._high_reads)
            self._writes, self._low_reads, self._high_reads = (s.repeat(self._cell // width) for s in stamps)
            self._cell = width
        first, count = units(places, self._cell), width // self._cell
        if count == 1:
            return threads, first
        return threads.repeat(count), np.stack([first + k for k in range(count)], axis=1).reshape(-1)

    def describe(self, cell: int) -> str:
        return self._describe(cell * self._cell)

    def check_writes(self, clocks: Clocks, threads: Array, cells: Array, access: str) -> Array:
        """Require that threads follow the last write to each cell; returns its stamp, or 0 for none."""
        return self._check(clocks, threads, cells, self._writes, access, "write")

    def record_reads(self, clocks: Clocks, threads: Array, cells: Array) -> None:
        agents = clocks.batch.agent[threads]
        stamps = clocks.stamp(agents)
        # Of several assignments to one cell the last counts, so the low reads are assigned backwards.
        for reads, beyond, step in ((self._low_reads, np.less, -1), (self._high_reads, np.greater, 1)):
            old = reads[cells]
            replaces: Array | slice = slice(None)
            if old.any():
                replaces = beyond(agents, agent_of(old)) | clocks.follows(threads, old)
            reads[cells[replaces][::step].copy()] = stamps[replaces][::step].copy()

    def overwrite(self, clocks: Clocks, threads: Array, cells: Array, agents: Array) -> None:
        """Require that threads follow every read, and record writes by an agent for each access."""
        for reads in (self._low_reads, self._high_reads):
            if self._check(clocks, threads, cells, reads, "write", "read").any():
                reads[cells] = 0
        self.attribute(clocks, cells, agents)

    def attribute(self, clocks: Clocks, cells: Array, agents: Array) -> None:
        self._writes[cells] = clocks.stamp(agents).repeat(len(cells) // len(agents))

    def _check(
        self, clocks: Clocks, threads: Array, cells: Array, past: Array, access: str, earlier: str
    ) -> Array:
        stamps: Array = past[cells]
        if not stamps.any() or (ordered := clocks.follows(threads, stamps)).all():
            return stamps
        first = ordered.argmin()
        thread, agent = threads[first], agent_of(stamps)[first]
        subject = f"{access} of {self.describe(cells[first])}"
        if not clocks.batch.is_thread(agent):
            raise Fault(Kind.MISSING_WAIT, f"{subject} without waiting for the copy that writes it", thread)
        other = clocks.batch.name(agent)
        raise Fault(self._race, f"{subject} with no barrier after the {earlier} by {other}", thread)
