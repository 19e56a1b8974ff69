"""Global memory through AMD's buffer descriptors, as raw bytes.

An access is checked a word at a time, or whole if it is smaller. A word that is not wholly below the
descriptor's size reads as zero, valid bytes included, and is not stored.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stridewise.emulator.faults import Array, Kind, require
from stridewise.emulator.machine.core import Machine
from stridewise.emulator.machine.memory import UNITS

_WORD = 4
_ADDRESS_BITS, _SIZE_BITS = 48, 32


def describe(base: Array, size: Array, flags: Array) -> Array:
    """Descriptors, as rows of two uint64. What does not fit a field is silently lost."""
    halves = base % (1 << _ADDRESS_BITS), size % (1 << _SIZE_BITS) | flags.astype(np.uint64) << _SIZE_BITS
    return np.stack(np.broadcast_arrays(*halves), axis=1)


class Access(NamedTuple):
    width: int  # Of a piece.
    inside: Array  # By thread and piece.
    threads: Array  # The thread and the address of each piece that is inside.
    addresses: Array


def locate(threads: Array, descriptors: Array, offsets: Array, size: int, raw_flags: int) -> Access:
    base, (flags, limit) = descriptors[:, :1], np.divmod(descriptors[:, 1:], 1 << _SIZE_BITS)
    require(
        flags[:, 0] == raw_flags,
        threads,
        Kind.MALFORMED,
        lambda k: f"a raw buffer's flags are {raw_flags:#x} on this GPU, not {flags[k, 0]:#x}",
    )
    width = min(size, _WORD)
    starts = offsets.astype(np.int64)[:, None] + np.arange(0, size, width)
    shape = len(threads), size // width
    inside = np.broadcast_to(starts + width <= limit.astype(np.int64), shape)
    addresses = np.broadcast_to(base.astype(np.int64) + starts, shape)
    return Access(width, inside, threads.repeat(shape[1])[inside.reshape(-1)], addresses[inside])


def load(machine: Machine, access: Access, speculative: bool) -> tuple[Array, Array | None]:
    """A row of pieces for each thread, and which of their bytes are unwritten, if any are.

    Parts of a speculative load may be discarded, so it may read unwritten memory, and can't race.
    """
    width, inside, threads, addresses = access
    machine.statistics.global_loads[width * inside.shape[1]] += len(inside)
    data, unwritten = np.zeros(inside.shape, UNITS[width]), None
    if len(threads) and speculative:
        data[inside], flags = machine.memory.peek(threads, addresses, width)
        if flags is not None:
            unwritten = np.zeros((*inside.shape, width), bool)
            unwritten[inside] = flags
    elif len(threads):
        data[inside] = machine.memory.load(threads, addresses, width)
        machine.races.load(machine.clocks, threads, addresses, width, coherent=True)
    return data, unwritten


def store(machine: Machine, access: Access, data: Array) -> None:
    """`data` has a row for each thread."""
    width, inside, threads, addresses = access
    machine.statistics.global_stores[width * inside.shape[1]] += len(inside)
    if len(threads):
        machine.memory.store(threads, addresses, data.view(UNITS[width])[inside])
        machine.races.store(machine.clocks, threads, addresses, width)
