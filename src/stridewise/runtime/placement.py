"""Where a program runs: on this CPU, on the GPU that holds its arrays, or in the emulator."""

from __future__ import annotations

from dataclasses import dataclass

from stridewise import targets
from stridewise.errors import DeviceError
from stridewise.ir.graph import Graph
from stridewise.options import Options
from stridewise.runtime.arrays import Arrays, GpuArrays
from stridewise.runtime.linker import Linker


def _choices(api: str) -> str:
    return " or ".join(f'target="{name}"' for name, gpu in targets.GPUS.items() if gpu.api == api)


@dataclass(frozen=True)
class Placement:
    target: targets.Target
    arrays: Arrays
    emulate: bool

    @staticmethod
    def choose(options: Options, arrays: Arrays) -> Placement:
        """It touches a driver only to ask what GPU holds the arrays."""
        name = options.target or "cpu"
        if isinstance(arrays, GpuArrays) and not options.target:
            if arrays.hip_library:
                raise DeviceError(
                    "expected a target for arrays on an AMD GPU, found none. That back end has never run on "
                    f"hardware, so it is used only when asked for: pass {_choices('HIP')}."
                )
            from stridewise.runtime.gpu import cuda

            name = cuda.driver(arrays.ordinal).target
        return Placement(targets.lookup(name), arrays, options.emulate)

    @property
    def is_asynchronous(self) -> bool:
        """Whether a call returns before its kernels have run, so that a later call raises their errors."""
        return isinstance(self.arrays, GpuArrays)

    @property
    def obstacle(self) -> str | None:
        """Why the program can't run, if it can't."""
        name, on_gpu = self.target.name, self.target.gpu is not None
        if isinstance(self.arrays, GpuArrays):
            api = "HIP" if self.arrays.hip_library else "CUDA"
            if self.target.gpu and not self.emulate:
                if self.target.gpu.api == api:
                    return None
                return (
                    f'target "{name}" expects arrays on a {self.target.gpu.api} device, found them on a '
                    f"{api} device. Pass {_choices(api)}."
                )
            option = "emulate=True" if self.emulate else f'target "{name}"'
            return (
                f"{option} expects arrays in host memory, found them on cuda:{self.arrays.ordinal}. "
                "Move them to the host, or leave target and emulate out."
            )
        if on_gpu and not self.emulate:
            return (
                f'target "{name}" expects arrays on a GPU, found them in host memory. Pass tensors or CuPy '
                "arrays that are on one, or use emulate=True."
            )
        if on_gpu or targets.runs_here(name):
            return None
        return f'this machine can\'t run code for target "{name}"; use "cpu"'

    def linker(self, graph: Graph) -> Linker:
        if self.obstacle:
            raise DeviceError(self.obstacle)
        if self.emulate:
            from stridewise.runtime.gpu.emulated_linker import EmulatedLinker

            return EmulatedLinker(self.target, self.arrays, graph)
        if isinstance(self.arrays, GpuArrays):
            from stridewise.runtime.gpu import cuda, hip, linker

            library, ordinal = self.arrays.hip_library, self.arrays.ordinal
            driver = hip.driver(library, ordinal) if library else cuda.driver(ordinal)
            return linker.GpuLinker(self.target, self.arrays, graph, driver)
        return Linker(self.target, self.arrays, graph.symbols)
