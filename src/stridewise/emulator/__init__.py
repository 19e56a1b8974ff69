"""A checking GPU emulator: it runs emitted code on host memory, and raises on whatever is undefined.

`machine` is the hardware, vectorised in NumPy over the threads of many blocks. `ptx` decodes NVIDIA's
assembly into programs for it, and `llvm` the IR of AMD's kernels. None shares code with the compiler, so
that a misreading of the hardware's rules in one shows up as a disagreement with the other.
"""

from stridewise.emulator.faults import EmulatorError, Kind
from stridewise.emulator.llvm.module import AmdModule
from stridewise.emulator.machine.launch import Statistics
from stridewise.emulator.machine.memory import Region
from stridewise.emulator.machine.modules import LoadedModule
from stridewise.emulator.machine.tensor_maps import encode_tensor_map
from stridewise.emulator.ptx.module import Module

__all__ = [
    "AmdModule",
    "EmulatorError",
    "Kind",
    "LoadedModule",
    "Module",
    "Region",
    "Statistics",
    "encode_tensor_map",
]
