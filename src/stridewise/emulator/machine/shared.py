"""Shared memory: its bounds, its banks, and the rules that it shares with the async proxy and clusters.

A *place* is a byte's position in the shared memory of the whole batch.
"""

from __future__ import annotations

import numpy as np

from stridewise.emulator.arithmetic import round_up
from stridewise.emulator.faults import Array, Fault, Kind, require
from stridewise.emulator.machine.clocks import Clocks, agent_of, run_starts, time_of
from stridewise.emulator.machine.history import History
from stridewise.emulator.machine.launch import Batch, Statistics
from stridewise.emulator.machine.memory import POISON, UNITS, check_window, units

RANK_SHIFT = 24  # A cluster address holds one more than its block's rank above these bits; 0 means our own.
_BANK_BYTES = 4
_BANKS = 32


def swizzled(addresses: Array, span: Array | int) -> Array:
    """Each line of 128 bytes permutes the 16-byte chunks of a span by its own number."""
    permuted: Array = addresses ^ (addresses >> 7 & span // 16 - 1) << 4
    return permuted


class SharedMemory:
    def __init__(self, batch: Batch, clocks: Clocks, statistics: Statistics) -> None:
        self._batch, self._clocks, self._statistics = batch, clocks, statistics
        self._window = batch.launch.shared
        self.pitch = round_up(len(self._window) or 1, 16)
        self.bytes = np.full(batch.blocks * self.pitch, POISON, np.uint8)
        self._history = History(len(self.bytes), Kind.RACE, self._describe)
        self._loans = np.zeros(len(self.bytes) // 16, np.int16)  # Unfinished reads of each 16 bytes.
        self._fences: list[tuple[int, Array]] = []  # When, and which threads.
        self._visits = clocks.table(batch.blocks)  # The last access to each block from the others.

    def locate(self, threads: Array, addresses: Array, width: int, cluster_wide: bool = False) -> Array:
        """The places that addresses name, after checking them."""
        blocks = self._batch.block[threads]
        if cluster_wide:
            own, named = self._batch.rank[threads], (addresses >> RANK_SHIFT) - 1
            require(
                (named >= -1) & (named < self._batch.launch.cluster),
                threads,
                Kind.OUT_OF_BOUNDS,
                lambda k: f"block rank {named[k]} in a cluster of {self._batch.launch.cluster}",
            )
            ranks, addresses = np.where(named < 0, own, named), addresses & (1 << RANK_SHIFT) - 1
            blocks, remote = blocks - own + ranks, ranks != own
            self._visit(threads[remote], blocks[remote], ranks[remote])
        check_window(threads, addresses, width, self._window, "shared")
        places: Array = blocks * self.pitch + (addresses - self._window.start)
        return places

    # Ordinary accesses

    def load(self, threads: Array, places: Array, width: int) -> Array:
        self._count_conflicts(threads, places, width)
        self._history.record_reads(self._clocks, *self.check_readable(threads, places, width))
        return self.bytes.view(UNITS[width])[units(places, width)]

    def store(self, threads: Array, places: Array, data: Array, agents: Array | None = None) -> None:
        width = data.itemsize
        self._count_conflicts(threads, places, width)
        self.claim(threads, places, width, self._batch.agent[threads] if agents is None else agents)
        memory, index = self.bytes.view(data.dtype), units(places, width)
        memory[index] = data
        kept = memory[index].view(np.uint8) == data.view(np.uint8)
        if not kept.all():
            require(
                kept.reshape(-1, width).all(axis=1),
                threads,
                Kind.RACE,
                lambda k: f"threads write different values to {self._describe(places[k])} at once",
            )

    def claim(self, threads: Array, places: Array, width: int, agents: Array) -> None:
        """Check and record writes that threads make, or start on behalf of other agents."""
        require(
            self._loans[places >> 4] == 0,
            threads,
            Kind.MISSING_WAIT,
            lambda k: (
                f"write to {self._describe(places[k])} that a bulk store or a multiply may still be reading"
            ),
        )
        writers, cells = self._history.cells(threads, places, width)
        self._history.check_writes(self._clocks, writers, cells, "write")
        self._history.overwrite(self._clocks, writers, cells, agents)

    def attribute(self, places: Array, width: int, agents: Array) -> None:
        """Record that agents have just finished writes that were claimed earlier."""
        self._history.attribute(self._clocks, self._history.cells(agents, places, width)[1], agents)

    def check_readable(self, threads: Array, places: Array, width: int) -> tuple[Array, Array]:
        """Returns the cells of the accesses, with their threads."""
        readers, cells = self._history.cells(threads, places, width)
        stamps = self._history.check_writes(self._clocks, readers, cells, "read")
        require(stamps != 0, readers, Kind.UNWRITTEN, lambda k: self._history.describe(cells[k]))
        return readers, cells

    def last_write(self, threads: Array, places: Array) -> Array:
        """The stamp of the latest write to the 8 bytes at each place, which its thread must follow."""
        stamps = self._history.check_writes(self._clocks, *self._history.cells(threads, places, 8), "use")
        latest: Array = stamps.reshape(len(places), -1).max(axis=1)
        return latest

    # The async proxy, which moves 16 bytes at a time

    def fence_proxy(self, threads: Array) -> None:
        fenced = np.zeros(self._batch.size, bool)
        fenced[threads] = True
        self._fences.append((self._clocks.tick(), fenced))

    def check_async_access(self, threads: Array, places: Array, access: str = "copy") -> None:
        """Each ordinary write must be followed by its own thread's fence, and that by this access.

        A thread can't fence a copy that an mbarrier finishes for it, so there the accessing thread must.
        """
        batch, (threads, cells) = self._batch, self._history.cells(threads, places, 16)
        stamps = self._history.check_writes(self._clocks, threads, cells, access)
        ordinary = (stamps != 0) & ~batch.is_bulk(agent_of(stamps))
        threads, cells, stamps = threads[ordinary], cells[ordinary], stamps[ordinary]
        direct = batch.is_thread(agent_of(stamps))
        agents = np.where(direct, agent_of(stamps), batch.agent[threads])
        fencers = threads - batch.agent[threads] + agents
        written, known = time_of(stamps), self._clocks.known(threads, agents)
        visible = np.zeros(len(cells), bool)
        for time, fenced in reversed(self._fences):
            if visible.all():
                break
            visible |= fenced[fencers] & (written < time) & (time <= known)

        def explain(k: int) -> str:
            place = self._history.describe(cells[k])
            if not direct[k]:
                return f"cp.async wrote {place}, so fence.proxy.async must follow the wait for it"
            remedy = f"run fence.proxy.async, and then synchronise with the thread that starts the {access}"
            return f"{batch.name(agents[k])} wrote {place}; it must {remedy}"

        require(visible, threads, Kind.MISSING_FENCE, explain)

    def lend(self, places: Array) -> None:
        """The async proxy starts to read these places."""
        np.add.at(self._loans, places >> 4, np.int16(1))

    def take_back(self, threads: Array, places: Array) -> None:
        """The threads have seen it finish reading. Others learn that only by synchronising."""
        np.subtract.at(self._loans, places >> 4, np.int16(1))
        self._history.record_reads(self._clocks, *self._history.cells(threads, places, 16))

    # Other blocks of the cluster

    def _visit(self, threads: Array, blocks: Array, ranks: Array) -> None:
        hosts = self._batch.agent[blocks * self._batch.launch.padded_block]
        require(
            self._clocks.known(threads, hosts) > 0,
            threads,
            Kind.RACE,
            lambda k: f"the block of rank {ranks[k]} may not have started; a cluster barrier must come first",
        )
        self._visits[blocks, self._batch.member[threads]] = self._clocks.now

    def check_exit(self) -> None:
        """A block's memory goes with it, so it must outlast the accesses from other blocks."""
        if not self._visits.any():
            return
        batch, final = self._batch, self._clocks.table(self._batch.blocks)
        self._clocks.release(np.arange(batch.size), final, batch.block)
        for block, member in np.argwhere(self._visits > final)[:1]:
            detail = f"block {batch.first_block + block} may exit while its shared memory is being accessed"
            raise Fault(Kind.RACE, detail, block // batch.launch.cluster * batch.members + member)

    # Banks

    def _count_conflicts(self, threads: Array, places: Array, width: int) -> None:
        """A pass serves as many lanes as could fill the banks, and one word of each bank."""
        width = max(width, _BANK_BYTES)
        lanes = _BANKS * _BANK_BYTES // width
        words = np.sort(units(threads, lanes) << 32 | units(places, width))
        words = words[run_starts(words)]
        passes = self._batch.size // lanes
        depths = np.bincount((words & lanes - 1) * passes + (words >> 32), minlength=lanes * passes)
        deepest = depths.reshape(lanes, passes).max(axis=0)
        self._statistics.conflicts[self._batch.source] += int(deepest.sum() - np.count_nonzero(deepest))

    def _describe(self, place: int) -> str:
        return f"shared offset {place % self.pitch}"
