"""A loaded PTX module, which checks and starts launches as the driver would."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from stridewise.emulator.faults import EmulatorError, Kind
from stridewise.emulator.machine.launch import Launch
from stridewise.emulator.machine.modules import LoadedModule, Prepared, Segment, Symbol, check_limits
from stridewise.emulator.ptx import asynchrony, control, integers, matrices, movement, reals  # noqa: F401
from stridewise.emulator.ptx.decoder import Kernel
from stridewise.emulator.ptx.syntax import Function, parse

_SHARED_KIB = {80: 163, 90: 227, 100: 227}  # For a block, by architecture. Consumer GPUs have 99.

_parsed = functools.lru_cache(64)(parse)
_decoded = functools.lru_cache(64)(Kernel)


class Module(LoadedModule):
    """Kernels are decoded when they are first launched, and shared between modules with the same text."""

    def __init__(self, ptx: str) -> None:
        self._unit = _parsed(ptx)
        self._variables = Segment(
            [
                Symbol(v.name, v.initial.ljust(v.size, b"\0"), v.alignment, v.space == "global")
                for v in self._unit.variables
            ]
        )

    def parameter_sizes(self, name: str) -> list[int]:
        return [parameter.size for parameter in self._entry(name).parameters]

    def _prepare(self, name: str, request: Launch, parameters: Sequence[bytes]) -> Prepared:
        kernel = _decoded(self._unit, self._entry(name))
        pairs = zip(kernel.entry.parameters, parameters, strict=True)
        arguments = Segment([Symbol(v.name, content, v.alignment) for v, content in pairs])
        launch = replace(request, shared=kernel.shared(len(request.shared)), local_bytes=kernel.local_bytes)
        self._check(kernel.entry, launch)
        return kernel.program, launch, [self._variables, arguments]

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
        check_limits(entry.name, *limits)
        if launch.grid % launch.cluster:
            raise EmulatorError(Kind.LAUNCH, f"{launch.grid} blocks don't make clusters of {launch.cluster}")
