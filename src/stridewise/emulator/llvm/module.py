"""A loaded module of LLVM IR for an AMD GPU."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Sequence
from dataclasses import replace

from stridewise.emulator.faults import EmulatorError, Kind
from stridewise.emulator.llvm import accesses, amdgcn, control, operations  # noqa: F401 (the instructions)
from stridewise.emulator.llvm.decoder import Kernel
from stridewise.emulator.llvm.syntax import Function, parse
from stridewise.emulator.machine.launch import Launch
from stridewise.emulator.machine.modules import LoadedModule, Prepared, Segment, Symbol, check_limits

_GPUS = {"gfx942": (64, 0x0002_7000), "gfx1100": (32, 0x3102_7000)}  # A wave's lanes, a raw buffer's flags.
_SHARED_BYTES = 64 << 10
_HIDDEN = struct.Struct("<3I3H")  # How they begin: the blocks along each axis, and then a block's threads.

_parsed = functools.lru_cache(64)(parse)
_decoded = functools.lru_cache(64)(Kernel)


class AmdModule(LoadedModule):
    """A kernel's parameters are `byref`. Kernels are decoded and shared as PTX's are."""

    def __init__(self, text: str, gpu: str) -> None:
        self._unit, (self._wave, self._buffer_flags) = _parsed(text), _GPUS[gpu]
        self._tables = Segment(self._unit.tables)

    def parameter_sizes(self, name: str) -> list[int]:
        return [parameter.size for parameter in self._entry(name).parameters]

    def _prepare(self, name: str, request: Launch, parameters: Sequence[bytes]) -> Prepared:
        entry, grid, block, size = self._entry(name), request.grid, request.block, len(request.shared)
        declared = re.search(r'"amdgpu-flat-work-group-size"="(\d+),(\d+)"', entry.attributes)
        fewest, most = map(int, declared.groups()) if declared else (1, 1024)
        check_limits(
            name,
            ("threads in a block", block, fewest, most),
            ("threads in all", grid * block, 1, 2**32 - 1),
            ("blocks in a cluster", request.cluster, 1, 1),
            ("bytes of shared memory", size, 0, _SHARED_BYTES),
        )
        kernel = _decoded(self._unit, entry, self._buffer_flags)
        pairs = zip(entry.parameters, parameters, strict=True)
        arguments = [Symbol(parameter.name, contents, parameter.alignment) for parameter, contents in pairs]
        hidden = Symbol(amdgcn.HIDDEN_ARGUMENTS, _HIDDEN.pack(grid, 1, 1, block, 1, 1), 8)
        shared = range(kernel.shared_origin, kernel.shared_origin + size)
        launch = replace(request, shared=shared, warp=self._wave)
        return kernel.program, launch, [self._tables, Segment([*arguments, hidden])]

    def _entry(self, name: str) -> Function:
        function = self._unit.functions.get(name)
        if function is None or not function.is_kernel:
            raise EmulatorError(Kind.LAUNCH, f"the module has no kernel named {name}")
        return function
