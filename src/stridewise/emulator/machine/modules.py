"""Loaded code in any instruction set, whose launches are checked and started as a driver would."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stridewise.emulator.faults import Array, EmulatorError, Kind
from stridewise.emulator.machine.core import run_grid
from stridewise.emulator.machine.launch import Launch, Statistics
from stridewise.emulator.machine.memory import Region
from stridewise.emulator.machine.program import Program


class Symbol(NamedTuple):
    name: str
    contents: bytes
    alignment: int
    writeable: bool = False


class Segment:
    """Host memory that holds variables or arguments."""

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self._bytes: Array = np.zeros(sum(len(s.contents) + 2 * s.alignment for s in symbols), np.uint8)
        self.regions = []
        start = end = self._bytes.ctypes.data
        for name, contents, alignment, writeable in symbols:
            address = end + alignment - end % alignment  # A gap, to catch overruns.
            self._bytes[address - start :][: len(contents)] = np.frombuffer(contents, np.uint8)
            self.regions.append(Region(address, len(contents), name, writeable))
            end = address + len(contents)


Prepared = tuple[Program, Launch, Sequence[Segment]]


class LoadedModule(abc.ABC):
    @abc.abstractmethod
    def parameter_sizes(self, name: str) -> list[int]: ...

    @abc.abstractmethod
    def _prepare(self, name: str, request: Launch, parameters: Sequence[bytes]) -> Prepared:
        """Check a request. Returns the kernel, the launch with its memory laid out, and the symbols."""

    def launch(
        self,
        name: str,
        grid: int,
        block: int,
        shared_bytes: int,
        cluster: int,
        parameters: Sequence[bytes],
        regions: Sequence[Region],
    ) -> Statistics:
        """Run `grid` blocks of `block` threads, in clusters of `cluster` blocks, to completion.

        The kernel may touch only `regions`. Raises EmulatorError at its first fault.
        """
        sizes, expected = [len(parameter) for parameter in parameters], self.parameter_sizes(name)
        if sizes != expected:
            raise EmulatorError(Kind.LAUNCH, f"{name} takes parameters of {expected} bytes, not {sizes}")
        request = Launch(grid, block, cluster, range(shared_bytes))
        program, launch, segments = self._prepare(name, request, parameters)
        own = [region for segment in segments for region in segment.regions]
        symbols = {region.name: region.address for region in own}
        return run_grid(program, replace(launch, symbols=symbols), [*regions, *own])


def check_limits(kernel: str, *limits: tuple[str, int, int, int]) -> None:
    """Each limit is what it counts, the count, and the least and the most allowed."""
    for what, found, low, high in limits:
        if not low <= found <= high:
            raise EmulatorError(Kind.LAUNCH, f"{kernel} takes {low} to {high} {what}, not {found}")
