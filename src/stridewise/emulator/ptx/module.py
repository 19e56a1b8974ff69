"""A loaded PTX module, which checks and starts launches as the driver would."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from stridewise.emulator.faults import Array, EmulatorError, Kind
from stridewise.emulator.machine.core import run_grid
from stridewise.emulator.machine.launch import Launch, Statistics
from stridewise.emulator.machine.memory import Region
from stridewise.emulator.ptx import asynchrony, control, integers, matrices, movement, reals  # noqa: F401
from stridewise.emulator.ptx.decoder import Kernel
from stridewise.emulator.ptx.syntax import Function, Variable, parse

_SHARED_KIB = {80: 163, 90: 227, 100: 227}  # For a block, by architecture. Consumer GPUs have 99.

_parsed = functools.lru_cache(64)(parse)
_decoded = functools.lru_cache(64)(Kernel)


class _Segment:
    """Host memory that holds variables."""

    def __init__(self, variables: Sequence[Variable], contents: Sequence[bytes]) -> None:
        self._bytes: Array = np.zeros(sum(v.size + 2 * v.alignment for v in variables), np.uint8)
        self.regions = []
        start = end = self._bytes.ctypes.data
        for variable, content in zip(variables, contents, strict=True):
            address = end + variable.alignment - end % variable.alignment  # A gap, to catch overruns.
            self._bytes[address - start :][: len(content)] = np.frombuffer(content, np.uint8)
            self.regions.append(Region(address, variable.size, variable.name, variable.space == "global"))
            end = address + variable.size


class Module:
    """Kernels are decoded when they are first launched, and shared between modules with the same text."""

    def __init__(self, ptx: str) -> None:
        self._unit = _parsed(ptx)
        self._variables = _Segment(self._unit.variables, [v.initial for v in self._unit.variables])

    def parameter_sizes(self, name: str) -> list[int]:
        return [parameter.size for parameter in self._entry(name).parameters]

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
        kernel = _decoded(self._unit, self._entry(name))
        sizes, expected = [len(parameter) for parameter in parameters], self.parameter_sizes(name)
        if sizes != expected:
            raise EmulatorError(Kind.LAUNCH, f"{name} takes parameters of {expected} bytes, not {sizes}")
        arguments = _Segment(kernel.entry.parameters, parameters)
        own = [*self._variables.regions, *arguments.regions]
        symbols = {region.name: region.address for region in own}
        launch = Launch(grid, block, cluster, kernel.shared(shared_bytes), kernel.local_bytes, symbols)
        self._check(kernel.entry, launch)
        return run_grid(kernel.program, launch, [*regions, *own])

    def _entry(self, name: str) -> Function:
        function = self._unit.functions.get(name)
        if function is None or not function.is_entry:
            raise EmulatorError(Kind.LAUNCH, f"the module has no kernel named {name}")
        return function

    def _check(self, entry: Function, launch: Launch) -> None:
        architecture, declared = self._unit.architecture, entry.directives.get
        threads, blocks = declared("reqntid"), declared("reqnctapercluster")
        most_blocks = declared("maxclusterrank", 8 if architecture >= 90 else 1)
        limits = (
            ("blocks", launch.grid, 1, 2**31 - 1),
            (
                "threads in a block",
                launch.block,
                threads or 1,
                threads or min(declared("maxntid", 1024), 1024),
            ),
            ("blocks in a cluster", launch.cluster, blocks or 1, blocks or most_blocks),
            ("bytes of shared memory", len(launch.shared), 0, 1024 * _SHARED_KIB.get(architecture, 99)),
        )
        for what, found, low, high in limits:
            if not low <= found <= high:
                raise EmulatorError(Kind.LAUNCH, f"{entry.name} takes {low} to {high} {what}, not {found}")
        if launch.grid % launch.cluster:
            raise EmulatorError(Kind.LAUNCH, f"{launch.grid} blocks don't make clusters of {launch.cluster}")
