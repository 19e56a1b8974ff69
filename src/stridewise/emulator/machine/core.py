"""Runs programs: the threads at one block step together, as a group, and part and merge at branches.

Stepping together is only one of the orders that hardware may choose. The detectors therefore judge
by what the kernel's synchronisation guarantees, never by the order in which things happened here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from stridewise.emulator.faults import Array, EmulatorError, Fault, Kind
from stridewise.emulator.machine.barriers import Barriers
from stridewise.emulator.machine.clocks import Clocks
from stridewise.emulator.machine.global_races import GlobalRaces
from stridewise.emulator.machine.launch import Batch, Launch, Statistics
from stridewise.emulator.machine.mbarriers import MBarriers
from stridewise.emulator.machine.memory import POISON, GlobalMemory, LocalMemory, Region
from stridewise.emulator.machine.program import Block, Program, Register
from stridewise.emulator.machine.shared import SharedMemory
from stridewise.emulator.machine.tensor_copies import TensorCopies
from stridewise.emulator.machine.thread_copies import ThreadCopies
from stridewise.emulator.machine.warpgroups import Warpgroups
from stridewise.emulator.machine.warps import Warps

# A batch is large enough to amortise NumPy's cost per call, and small enough to stay in cache.
_BATCH_THREADS = 1 << 15
_BATCH_REGISTERS = 1 << 25
_BATCH_SHARED_BYTES = 1 << 22


def run_grid(program: Program, launch: Launch, regions: Sequence[Region]) -> Statistics:
    statistics, memory = Statistics(), GlobalMemory(regions)
    races = GlobalRaces(memory)
    threads = min(_BATCH_THREADS, _BATCH_REGISTERS // (1 + program.lasting_registers))
    blocks = min(threads // launch.padded_block, _BATCH_SHARED_BYTES // (1 + len(launch.shared)))
    blocks = max(blocks // launch.cluster, 1) * launch.cluster
    with np.errstate(all="ignore"):
        for first in range(0, launch.grid, blocks):
            batch = Batch(launch, range(first, min(first + blocks, launch.grid)))
            Machine(batch, memory, races, statistics).run_kernel(program)
    return statistics


class Group(dict[Register, Array]):
    """Threads that step together, and their own copy of the registers that they have touched."""

    __slots__ = ("changed", "machine", "threads")

    def __init__(self, machine: Machine, threads: Array) -> None:
        self.machine, self.threads = machine, threads
        self.changed: set[Register] = set()

    def __missing__(self, register: Register) -> Array:
        value = self.machine.register(register)
        self[register] = value = value if len(value) in (1, len(self.threads)) else value[self.threads]
        return value

    def each(self, value: Array) -> Array:
        """A value with an entry for every thread."""
        return value if len(value) == len(self.threads) else value.repeat(len(self.threads), axis=0)

    def write_back(self) -> None:
        for register in self.changed:
            self.machine.assign(register, self.threads, self[register])


class Machine:
    """The state of one batch of blocks. Units are built when a kernel first uses them."""

    def __init__(
        self, batch: Batch, memory: GlobalMemory, races: GlobalRaces, statistics: Statistics
    ) -> None:
        self.batch, self.launch, self.statistics = batch, batch.launch, statistics
        self.memory, self.races = memory, races
        self.registers: dict[Register, Array] = {}
        self.clocks = Clocks(batch)
        self.warps = Warps(batch, self.clocks)

    @cached_property
    def local(self) -> LocalMemory:
        return LocalMemory(self.batch)

    @cached_property
    def shared(self) -> SharedMemory:
        return SharedMemory(self.batch, self.clocks, self.statistics)

    @cached_property
    def block_barriers(self) -> Barriers:
        return Barriers(self.batch, self.clocks, self.launch.padded_block, names=16)

    @cached_property
    def cluster_barriers(self) -> Barriers:
        return Barriers(self.batch, self.clocks, self.batch.members, names=1)

    @cached_property
    def mbarriers(self) -> MBarriers:
        return MBarriers(self.batch, self.clocks, self.shared)

    @cached_property
    def copies(self) -> TensorCopies:
        return TensorCopies(self.batch, self.memory, self.shared, self.mbarriers, self.statistics)

    @cached_property
    def thread_copies(self) -> ThreadCopies:
        return ThreadCopies(self)

    @cached_property
    def warpgroups(self) -> Warpgroups:
        return Warpgroups(self.batch, self.warps, self.shared)

    def load_global(self, threads: Array, addresses: Array, width: int, coherent: bool = True) -> Array:
        data = self.memory.load(threads, addresses, width)
        self.statistics.global_loads[width] += len(threads)
        self.races.load(self.clocks, threads, addresses, width, coherent)
        return data

    def store_global(self, threads: Array, addresses: Array, data: Array) -> None:
        self.statistics.global_stores[data.itemsize] += len(threads)
        self.memory.store(threads, addresses, data)
        self.races.store(self.clocks, threads, addresses, data.itemsize)

    def register(self, register: Register) -> Array:
        if register not in self.registers:
            # Compilers copy undefined registers about, so reading one is no fault; it just holds junk.
            junk = int.from_bytes(bytes([POISON]) * register.dtype.itemsize)
            value = register.initial(self) if register.initial else junk
            self.registers[register] = np.atleast_1d(value).astype(register.dtype, copy=False)
        return self.registers[register]

    def assign(self, register: Register, threads: Array, value: Array) -> None:
        if len(threads) < self.batch.size and value is not (old := self.register(register)):
            merged = np.empty((self.batch.size, *max(value.shape[1:], old.shape[1:])), value.dtype)
            merged[:] = old.view(value.dtype)
            merged[threads] = value
            value = merged
        self.registers[register] = value

    def run_kernel(self, program: Program) -> None:
        for ended in self.run(program, np.flatnonzero(self.batch.alive)):
            self.batch.alive[ended] = False
        try:
            for unit in ("mbarriers", "copies", "thread_copies", "warpgroups", "shared"):
                if unit in vars(self):
                    getattr(self, unit).check_exit()
        except Fault as fault:
            raise self._error(fault, "the end of the kernel") from None

    def run(self, program: Program, threads: Array) -> Iterator[Array]:
        """Run threads through a function, and yield them as they reach its end."""
        ready, parked = {0: threads}, dict[int, Array]()
        group, progressed = Group(self, threads), False
        while ready or parked:
            if not ready:
                if not progressed:
                    group.write_back()
                    raise self._deadlock(program, parked)
                ready, parked, progressed = parked, {}, False
            block = program.blocks[min(ready)]
            threads = _union(parked.pop(block.priority, None), ready.pop(block.priority))
            group = self._regroup(group, threads)
            if block.gate:
                try:
                    waiting, threads = _split(threads, block.gate.is_open(group))
                except Fault as fault:
                    raise self._error(fault, block.gate.source) from None
                if len(waiting):
                    parked[block.priority] = waiting
                if not len(threads):
                    continue
                group = self._regroup(group, threads)
            progressed = True
            self._execute(block, group)
            if not block.targets:
                group.changed.clear()
                yield threads
                continue
            parts = _split(threads, group[block.condition]) if block.condition else (threads,)
            for target, part in zip(block.targets, parts, strict=True):
                if len(part):
                    ready[target.priority] = _union(ready.get(target.priority), part)

    def _regroup(self, group: Group, threads: Array) -> Group:
        if threads is group.threads:
            return group
        group.write_back()
        return Group(self, threads)

    def _execute(self, block: Block, group: Group) -> None:
        try:
            for step, expired in zip(block.steps, block.expired, strict=True):
                self.batch.source = step.source
                step.run(group)
                for register in expired:
                    del group[register]
        except Fault as fault:
            raise self._error(fault, step.source) from None
        group.changed |= block.exports

    def _deadlock(self, program: Program, parked: dict[int, Array]) -> EmulatorError:
        errors = [
            self._error(gate.diagnose(Group(self, threads)), gate.source)
            for priority, threads in sorted(parked.items())
            if (gate := program.blocks[priority].gate)
        ]
        # A gate that knows of a mistake is the cause; the others merely wait for its threads.
        return min(errors, key=lambda error: error.kind is Kind.DEADLOCK)

    def _error(self, fault: Fault, source: str) -> EmulatorError:
        return EmulatorError(
            fault.kind, f"{fault.detail}\n  in {self.batch.name(self.batch.agent[fault.thread])}, at {source}"
        )


def _union(first: Array | None, second: Array) -> Array:
    return second if first is None else np.sort(np.concatenate([first, second]), kind="stable")


def _split(threads: Array, condition: Array) -> tuple[Array, Array]:
    """The threads for which a condition is false, and true. An undivided group keeps its identity."""
    count = np.count_nonzero(condition)
    if count == 0:
        return threads, threads[:0]
    if count == len(condition):
        return threads[:0], threads
    return threads[~condition], threads[condition]
