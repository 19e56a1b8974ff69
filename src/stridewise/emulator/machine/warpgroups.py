"""What four warps do together: asynchronous multiplies, and trading registers with the rest of the block.

A multiply computes at once. Until a wait finishes it, its operands in shared memory are on loan, and
any other use of its registers is a fault. Each warp's wait finishes only that warp's share.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from stridewise.emulator.faults import Array, Fault, Kind, require
from stridewise.emulator.machine import matrix_descriptors
from stridewise.emulator.machine.commits import CommitGroups
from stridewise.emulator.machine.fragments import LANES
from stridewise.emulator.machine.launch import Batch
from stridewise.emulator.machine.program import Register
from stridewise.emulator.machine.shared import SharedMemory
from stridewise.emulator.machine.warps import Warps

THREADS = 4 * LANES
_UNUSED = np.array([[1], [0], [0]], np.int32)
_IN_FLIGHT = "a multiply that uses these registers may be in flight; wgmma.wait_group must come first"


class Warpgroups:
    def __init__(self, batch: Batch, warps: Warps, shared: SharedMemory) -> None:
        self._batch, self._warps, self._shared = batch, warps, shared
        self._first = np.arange(batch.size) - batch.index % THREADS  # Of each thread's warpgroup.
        self.groups = CommitGroups[None](batch)
        self._fences = np.zeros(batch.size, np.int32)
        # For each register and thread: the fences that must precede a multiply's use of it, the groups
        # that must finish before any other use, and its role in the last multiply.
        self._uses = defaultdict[Register, Array](lambda: np.tile(_UNUSED, batch.size))
        self._borrowed = np.zeros(batch.size, np.int64)  # Each thread's registers, less those at launch.

    def present(self, threads: Array) -> Array:
        """For each thread, how many of its warpgroup are among `threads`."""
        first = self._first[threads]
        return np.bincount(first)[first]

    def diagnose(self, threads: Array) -> Fault:
        detail = f"only {self.present(threads)[0]} of a warpgroup's {THREADS} threads reach this instruction"
        return Fault(Kind.MEMBER_MASK, detail, threads[0])

    # Multiplies

    def operand(
        self, threads: Array, descriptors: Array, rows: int | None, k_major: bool
    ) -> tuple[Array, Array]:
        """The bits of each warp's matrix, and the places of its chunks. Without `rows`, its share of A."""
        agreed = descriptors == descriptors[::THREADS].repeat(THREADS)
        require(agreed, threads, Kind.MATRIX_DESCRIPTOR, "the threads of a warpgroup give different ones")
        leaders = threads[::LANES]
        share = self._batch.index[leaders, None] // LANES % 4 * 2 + np.arange(2)
        cores = share if rows is None else np.arange(rows // 8)[None]
        addresses = matrix_descriptors.row_addresses(leaders, descriptors[::LANES], cores, k_major)
        places = self._shared.locate(leaders.repeat(addresses[0].size), addresses.reshape(-1), 16)
        places = places.reshape(len(leaders), -1)
        elements = self._shared.bytes.view(np.uint16).reshape(-1, 8)[places >> 4]
        return matrix_descriptors.matrices(elements, k_major), places

    def claim(self, threads: Array, accumulators: Sequence[Register], held: Sequence[Register]) -> None:
        """A multiply takes registers. Others in flight may have them too, but only in the same roles."""
        registers, count = [*accumulators, *held], len(accumulators)
        roles = np.array([count << 8 | k for k in range(count)] + [0] * len(held))[:, None]
        fences, groups, old_roles = np.stack([self._uses[each][:, threads] for each in registers], axis=1)
        unfenced = "wgmma.fence must precede the first multiply, and follow other uses of its registers"
        require((fences <= self._fences[threads]).all(axis=0), threads, Kind.MISSING_FENCE, unfenced)
        free = (groups <= self.groups.finished[threads]) | (old_roles == roles)
        require(free.all(axis=0), threads, Kind.MISSING_WAIT, _IN_FLIGHT)
        group = self.groups.commits[threads] + 1
        for register, role in zip(registers, roles, strict=True):
            self._uses[register][1, threads], self._uses[register][2, threads] = group, role

    def start(self, threads: Array, operands: Sequence[Array]) -> None:
        """A multiply starts to read the places that `operand` gave."""
        places = np.concatenate(operands, axis=1)
        places = np.tile(places, 2) if places.shape[1] % LANES else places  # So every lane answers for some.
        readers, chunks = threads.repeat(places.shape[1] // LANES), places.reshape(-1)
        self._shared.check_async_access(readers, chunks, "multiply")
        self._shared.check_readable(readers, chunks, 16)
        self._shared.lend(chunks)
        self.groups.start(readers, chunks, None)

    def touch(self, threads: Array, register: Register) -> None:
        """Another instruction uses a register that may be a multiply's."""
        require(self._is_free(threads, register), threads, Kind.MISSING_WAIT, _IN_FLIGHT)
        self._uses[register][0, threads] = self._fences[threads] + 1

    def rename(self, threads: Array, source: Register, target: Register) -> None:
        """A move is no use of its value, since the assembler gives both names one register."""
        harmless = self._is_free(threads, target) | ~self._is_free(threads, source)
        require(harmless, threads, Kind.MISSING_WAIT, _IN_FLIGHT)
        self._uses[target][:, threads] = self._uses[source][:, threads]

    def fence(self, threads: Array) -> None:
        self._fences[threads] += 1

    def wait(self, threads: Array, allowed: int) -> None:
        for multiply in self.groups.finish(threads, allowed):
            self._shared.take_back(multiply.threads, multiply.places)
        self._warps.synchronize(threads, self._warps.all_lanes)  # So any lane may speak for its warp.

    def check_exit(self) -> None:
        self.groups.check_exit("a multiply may still be reading its shared memory")

    def _is_free(self, threads: Array, register: Register) -> Array:
        free: Array = self._uses[register][1, threads] <= self.groups.finished[threads]
        return free

    # The block's pool of registers. Counts are relative to those at launch.

    def can_resize(self, threads: Array, count: int) -> Array:
        """Whether the pool has enough for each thread's warpgroup, after those before it."""
        wanted = np.zeros_like(self._borrowed)
        wanted[threads] = count - self._borrowed[threads]
        blocks = self._batch.blocks
        debts = wanted.reshape(blocks, -1).cumsum(axis=1) + self._borrowed.reshape(blocks, -1).sum(1)[:, None]
        enough: Array = debts.reshape(-1)[self._first[threads] + THREADS - 1] <= 0
        return enough

    def resize(self, threads: Array, count: int, grow: bool) -> None:
        change = count - self._borrowed[threads]
        detail = f"the warpgroup already has {'more' if grow else 'fewer'} registers than that"
        require(change >= 0 if grow else change <= 0, threads, Kind.REGISTER_COUNT, detail)
        self._borrowed[threads] = count
