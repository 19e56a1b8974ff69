"""The shape of a launch, the numbering of the threads in a batch of its blocks, and what it counts."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from stridewise.emulator.arithmetic import round_up
from stridewise.emulator.faults import Array

MEMBER_BITS = 16
MBARRIERS = 32  # In one block.


@dataclass(frozen=True, slots=True)
class Launch:
    grid: int
    block: int
    cluster: int
    shared: range  # The addresses of a block's shared memory.
    local_bytes: int = 0
    symbols: Mapping[str, int] = field(default_factory=dict)  # The addresses of parameters and variables.
    warp: int = 32

    @property
    def padded_block(self) -> int:
        return round_up(self.block, self.warp)


@dataclass(slots=True)
class Statistics:
    """What a launch did. Global accesses are counted for each thread, by their width in bytes.

    A bank conflict is an extra pass that a warp needs over shared memory's banks. `conflicts` has an
    entry, zero included, for each instruction that has moved data between threads and shared memory,
    named as in errors: "line 7 of kernel: st.shared.b32 [%r1], %r2;".
    """

    global_loads: Counter[int] = field(default_factory=Counter)
    global_stores: Counter[int] = field(default_factory=Counter)
    tensor_loads: int = 0
    tensor_stores: int = 0
    conflicts: Counter[str] = field(default_factory=Counter)

    @property
    def bank_conflicts(self) -> int:
        return self.conflicts.total()

    def conflicts_in(self, pattern: str) -> list[int]:
        """The conflicts of each instruction that a regular expression, such as "ldmatrix", is found in."""
        return [count for source, count in self.conflicts.items() if re.search(pattern, source)]


class Batch:
    """Whole clusters that run together. Blocks are padded to whole warps with threads that never live.

    An *agent* is whatever accesses memory. Its number is unique in the launch: its cluster's, and then in
    the low bits its own as a *member* of that cluster. Members are the threads, then the bulk copies that
    signal each mbarrier, then the threads' copies that do, and last those that nothing tracks yet.
    """

    def __init__(self, launch: Launch, blocks: range) -> None:
        self.launch, self.first_block, self.blocks = launch, blocks.start, len(blocks)
        self.size = self.blocks * launch.padded_block
        self.members = launch.cluster * launch.padded_block
        threads = np.arange(self.size)
        self.block = threads // launch.padded_block
        self.index = threads - self.block * launch.padded_block
        self.lane = threads & (launch.warp - 1)
        self.rank = self.block % launch.cluster  # Of the block, in its cluster.
        self.member = self.rank * launch.padded_block + self.index
        self.agent = (self.first_block + self.block) // launch.cluster << MEMBER_BITS | self.member
        self.alive = self.index < launch.block
        self.signals = launch.cluster * MBARRIERS
        self.agents = self.members + 2 * self.signals + 1  # In a cluster.
        self.source = ""  # The instruction that is running.

    def unfinished(self, threads: Array) -> Array:
        agents: Array = self.agent[threads] - self.member[threads] + self.agents - 1
        return agents

    def is_bulk(self, agents: Array) -> Array:
        return ~self.is_thread(agents) & (member_of(agents) < self.members + self.signals)

    def is_thread(self, agents: Array) -> Array:
        return member_of(agents) < self.members

    def name(self, agent: int) -> str:
        cluster, member = divmod(agent, 1 << MEMBER_BITS)
        rank, index = divmod(member, self.launch.padded_block)
        return f"thread {index} of block {cluster * self.launch.cluster + rank}"


def member_of(agents: Array) -> Array:
    return agents & (1 << MEMBER_BITS) - 1
