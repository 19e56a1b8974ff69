"""Global memory, which is the host's own, and the private memory of each thread.

An access moves one *unit* for each thread: up to 16 bytes, held in any dtype of that size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from stridewise.emulator.arithmetic import round_up
from stridewise.emulator.faults import Array, Kind, require
from stridewise.emulator.machine.launch import Batch

POISON = 0xCD
UNITS: dict[int, np.dtype[Any]] = {np.dtype(c).itemsize: np.dtype(c) for c in ("u1", "u2", "u4", "u8", "c16")}


@dataclass(frozen=True, eq=False)
class Region:
    """Host memory that a kernel may touch. Regions may overlap.

    `written` has a bool for each byte, which loads check and stores set; None means all are initialised.
    """

    address: int
    size: int
    name: str
    writeable: bool = True
    written: Array | None = None


def units(addresses: Array, width: int) -> Array:
    """Aligned byte addresses as indices of units."""
    return addresses >> (width.bit_length() - 1)


def check_alignment(threads: Array, addresses: Array, alignment: int, space: str) -> None:
    if np.bitwise_or.reduce(addresses) % alignment:
        require(
            addresses % alignment == 0,
            threads,
            Kind.MISALIGNED,
            lambda k: f"{space} address {addresses[k]:#x} is not a multiple of {alignment}",
        )


def check_window(threads: Array, addresses: Array, width: int, window: range, space: str) -> None:
    require(
        (addresses >= window.start) & (addresses <= window.stop - width),
        threads,
        Kind.OUT_OF_BOUNDS,
        lambda k: (
            f"{width} bytes at offset {addresses[k] - window.start} of {len(window)} bytes of {space} memory"
        ),
    )
    check_alignment(threads, addresses, width, space)


class GlobalMemory:
    """If all threads load from one address, `addresses` may have just that one entry."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self.regions = regions
        # One view spans all regions and the gaps between them. Only checked addresses index it.
        occupied = [region for region in regions if region.size]
        self._base = min((region.address for region in occupied), default=16) // 16 * 16
        end = max((region.address + region.size for region in occupied), default=16)
        shape = (round_up(end - self._base, 16),)
        interface = {"version": 3, "typestr": "|u1", "shape": shape, "data": (self._base, False)}
        self._bytes = np.asarray(SimpleNamespace(__array_interface__=interface))

    def load(self, threads: Array, addresses: Array, width: int) -> Array:
        data, unwritten = self.peek(threads, addresses, width)
        if unwritten is not None:
            require(~unwritten.max(axis=1), threads, Kind.UNWRITTEN, self._accesses(addresses, width))
        return data

    def peek(self, threads: Array, addresses: Array, width: int) -> tuple[Array, Array | None]:
        """The data, and which bytes of each access are unwritten, if any are."""
        unwritten = None
        for region, inside in self._locate(threads, addresses, width):
            if region.written is not None:
                flags = _flags(region.written, width)[addresses[inside] - region.address].view(bool)
                if not flags.all():
                    unwritten = np.zeros((len(addresses), width), bool) if unwritten is None else unwritten
                    unwritten[inside] |= ~flags.reshape(-1, width)
        return self._bytes.view(UNITS[width])[units(addresses - self._base, width)], unwritten

    def store(self, threads: Array, addresses: Array, data: Array) -> None:
        width = data.itemsize
        found = self._locate(threads, addresses, width)
        if not all(region.writeable for region, _ in found):
            allowed = np.zeros(len(addresses), bool)
            for region, inside in found:
                allowed[inside] |= region.writeable
            require(allowed, threads, Kind.READ_ONLY, self._accesses(addresses, width))
        self._bytes.view(data.dtype)[units(addresses - self._base, width)] = data
        for region, inside in found:
            if region.written is not None:
                ones = np.ones(width, bool).view(UNITS[width])
                _flags(region.written, width)[addresses[inside] - region.address] = ones

    def update(
        self, threads: Array, addresses: Array, operands: Array, combine: Callable[[Array, Array], Array]
    ) -> Array:
        """Apply an associative operation atomically, in thread order; returns what each thread found."""
        order = np.argsort(addresses, kind="stable")
        threads, addresses, after = threads[order], addresses[order], operands[order]
        initial = self.load(threads, addresses, after.itemsize).view(after.dtype)
        first = np.append(True, addresses[1:] != addresses[:-1])
        after[first] = combine(initial[first], after[first])
        distance = 1  # A scan by doubling, within each run of equal addresses.
        while (same := addresses[distance:] == addresses[:-distance]).any():
            after[distance:][same] = combine(after[:-distance][same], after[distance:][same])
            distance *= 2
        self.store(threads, addresses, after)
        return np.where(first, initial, np.roll(after, 1))[np.argsort(order)]

    def _locate(self, threads: Array, addresses: Array, width: int) -> list[tuple[Region, Array | slice]]:
        """Check an access, and find each region that it touches along with the threads that do."""
        low, high = int(addresses.min()), int(addresses.max())
        found: list[tuple[Region, Array | slice]] = []
        for region in self.regions:
            start, last = region.address, region.address + region.size - width
            if start <= low and high <= last:
                found.append((region, slice(None)))
            elif start <= high and low <= last and start <= last:
                found.append((region, (addresses >= start) & (addresses <= last)))
        if not any(isinstance(inside, slice) for _, inside in found):
            covered = np.zeros(len(addresses), bool)
            for _, inside in found:
                covered[inside] = True
            require(covered, threads, Kind.OUT_OF_BOUNDS, self._accesses(addresses, width))
        check_alignment(threads, addresses, width, "global")
        return found

    def _accesses(self, addresses: Array, width: int) -> Callable[[int], str]:
        return lambda k: f"{width} bytes at {self.describe(addresses[k])}"

    def describe(self, address: int) -> str:
        def distance(region: Region) -> int:
            return max(region.address - int(address), int(address) + 1 - region.address - region.size)

        nearest = min(self.regions, key=distance, default=None)
        if nearest is None or distance(nearest) > 1 << 32:
            return f"{address:#x}, far from any array"
        return f"offset {address - nearest.address} of {nearest.name} ({nearest.size} bytes)"


def _flags(written: Array, width: int) -> Array:
    """A view whose element k holds the flags of the `width` bytes from byte k."""
    return np.ndarray((len(written) - width + 1,), UNITS[width], written, strides=(1,))


class LocalMemory:
    """Compilers spill undefined lanes, so unwritten bytes may be read here; they hold junk."""

    def __init__(self, batch: Batch) -> None:
        self._window = range(batch.launch.local_bytes)
        self.frames = np.full((batch.size, round_up(len(self._window), 16)), POISON, np.uint8)

    def load(self, threads: Array, addresses: Array, width: int) -> Array:
        check_window(threads, addresses, width, self._window, "local")
        return self.frames.view(UNITS[width])[threads, units(addresses, width)]

    def store(self, threads: Array, addresses: Array, data: Array) -> None:
        check_window(threads, addresses, data.itemsize, self._window, "local")
        self.frames.view(data.dtype)[threads, units(addresses, data.itemsize)] = data
