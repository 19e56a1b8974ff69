"""Asynchronous copies of up to 16 bytes for each thread, from global to shared memory.

The bytes move at once, stamped as the work of an agent that nobody follows. A wait makes them the
waiting thread's own write, and an asynchronous arrival makes them its mbarrier's.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from stridewise.emulator.faults import Array, Kind, require
from stridewise.emulator.machine.commits import CommitGroups
from stridewise.emulator.machine.memory import UNITS, check_alignment

if TYPE_CHECKING:
    from stridewise.emulator.machine.core import Machine


class ThreadCopies:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._shared = machine, machine.shared
        self.groups = CommitGroups[int](machine.batch)  # With each copy's width.

    def start(self, threads: Array, targets: Array, sources: Array, width: int, sizes: Array) -> None:
        """Each thread reads only `sizes` bytes of its source, and the rest are zero."""
        require(sizes <= width, threads, Kind.OUT_OF_BOUNDS, f"the source size exceeds the copy's {width}")
        data = np.zeros((len(threads), width), np.uint8)
        units, whole = data.view(UNITS[width])[:, 0], sizes == width
        if whole.any():
            units[whole] = self._machine.load_global(threads[whole], sources[whole], width)
        rows, offsets = np.nonzero(np.arange(width) < np.where(whole, 0, sizes)[:, None])
        if len(rows):
            check_alignment(threads[rows], sources[rows], width, "global")
            data[rows, offsets] = self._machine.load_global(threads[rows], sources[rows] + offsets, 1)
        places = self._shared.locate(threads, targets, width)
        self._shared.store(threads, places, units, self._machine.batch.unfinished(threads))
        self.groups.start(threads, places, width)

    def wait(self, threads: Array, allowed: int) -> None:
        for copy in self.groups.finish(threads, allowed):
            self._shared.attribute(copy.places, copy.detail, self._machine.batch.agent[copy.threads])

    def arrive(self, threads: Array, barriers: Array, count: int) -> None:
        """Have an mbarrier track each thread's copies so far, which from now on only it can finish."""
        mbarriers, agents = self._machine.mbarriers, np.zeros(self._machine.batch.size, np.int64)
        agents[threads] = mbarriers.agents(barriers, bulk=False)
        for copy in self.groups.finish(threads, -1):
            self._shared.attribute(copy.places, copy.detail, agents[copy.threads])
        mbarriers.publish(barriers, bulk=False)
        mbarriers.arrive(threads, barriers, np.array([count]), release=False)

    def check_exit(self) -> None:
        self.groups.check_exit("a cp.async may still be writing its shared memory")
