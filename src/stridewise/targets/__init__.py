"""Hardware as frozen data. Stages above ask a target what it can do, never who made it.

`tensor_map` has the rules for TMA descriptors, and `fragments` those for the operands of tensor cores.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Literal

from llvmlite import binding as llvm

from stridewise.errors import StridewiseError
from stridewise.ir.dtypes import BF16, F16, DType

BUFFER_WORD = 4
"""A buffer's bounds are checked for each word of this many bytes, and a vector need only begin at a word."""
MAX_BUFFER_BYTES = 2**32 - 16
"""The most that one descriptor covers. Its size has 32 bits, and so has the end of a vector just past it."""


@dataclass(frozen=True, slots=True)
class Gpu:
    shared_bytes: int  # The most that one block can opt in to.
    has_tma: bool
    max_cluster: int
    has_warpgroups: bool = False  # Four warps multiply together, from shared memory.
    matrix_dtypes: tuple[DType, ...] = ()  # Of the factors that a generated product takes.
    warp: int = 32  # The threads that can exchange registers.
    buffer_flags: int = 0  # The last word of a buffer descriptor, if global memory is reached through those.
    api: Literal["CUDA", "HIP"] = "CUDA"  # Which launches its kernels.

    @property
    def has_buffers(self) -> bool:
        return self.buffer_flags != 0


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    cheap_masks: bool = False  # A masked load or store of any element size costs what a plain one does.
    has_scalb: bool = False  # x * 2**n is one instruction.
    has_logb: bool = False  # So are taking a float's exponent and taking its significand.
    rounds_bfloat16: bool = False  # So is a cast from float32 to bfloat16.
    permute_bytes: int = 0  # A table of up to this size is looked up in registers.
    gpu: Gpu | None = None

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")

    @property
    def has_pair_dots(self) -> bool:
        """Whether one instruction adds two bfloat16 products to each lane, flushing subnormals."""
        return self.vector_bytes == 64 and "+avx512bf16" in self.features

    @property
    def permuted_sizes(self) -> tuple[int, ...]:
        """The sizes of element that one instruction picks from two registers, by a third."""
        if self.vector_bytes < 64:
            return ()
        return (1, 2, 4, 8) if "+avx512vbmi" in self.features.split(",") else (2, 4, 8)

    @property
    def has_matrix_unit(self) -> bool:
        """Whether a CPU has one, which its libraries use for 16-bit floats and our kernels do not."""
        return "+amx-bf16" in self.features or self.architecture == "aarch64"


def _avx2(name: str, triple: str, cpu: str, features: str) -> Target:
    return Target(name, triple, cpu, features, 32, 16, permute_bytes=32)


def _avx512(name: str, triple: str, cpu: str, features: str) -> Target:
    target = Target(name, triple, cpu, features, 64, 32, permute_bytes=128)
    return replace(target, cheap_masks=True, has_scalb=True, has_logb=True)


def _neon(name: str, triple: str, cpu: str, features: str) -> Target:
    return Target(name, triple, cpu, features, 16, 32)


_FAMILIES = {  # Widest first: how to describe it, its architecture, a baseline CPU, the features it needs.
    "avx512": (_avx512, "x86_64", "x86-64-v4", ("avx512f", "avx512bw", "avx512dq", "avx512vl")),
    "avx2": (_avx2, "x86_64", "x86-64-v3", ("avx2", "fma", "f16c", "bmi2")),
    "neon": (_neon, "aarch64", "generic", ()),
}
_nvidia = functools.partial(Gpu, matrix_dtypes=(F16, BF16))
GPUS = {
    "sm_80": _nvidia(99 << 10, False, 1),  # It also runs on 8.6 and 8.9, which have no more shared memory.
    "sm_90a": _nvidia(227 << 10, True, 8, has_warpgroups=True),
    "sm_100": _nvidia(227 << 10, True, 8),
    "sm_120": _nvidia(99 << 10, True, 8),
    "gfx942": Gpu(64 << 10, False, 1, warp=64, buffer_flags=0x0002_7000, api="HIP"),
    "gfx1100": Gpu(64 << 10, False, 1, warp=32, buffer_flags=0x3102_7000, api="HIP"),
}
NAMES = ("cpu", *_FAMILIES, *GPUS)


def for_compute_capability(major: int, minor: int) -> str:
    """The target for an NVIDIA GPU. The driver compiles PTX for later GPUs too, unless its name ends in a."""
    if major < 8:
        raise StridewiseError(f"expected a GPU of compute capability 8.0 or more, found {major}.{minor}")
    if (major, minor) == (9, 0):
        return "sm_90a"
    return "sm_80" if major < 10 else "sm_100" if major < 12 else "sm_120"


@functools.cache
def runs_here(name: str) -> bool:
    """Whether this machine's CPU can execute the code of a target."""
    if name in GPUS:
        return False
    if name == "cpu":
        return any(map(runs_here, _FAMILIES))
    _, architecture, _, needed = _FAMILIES[name]
    here = llvm.get_process_triple().replace("arm64", "aarch64").startswith(architecture)
    return here and all(llvm.get_host_cpu_features().get(feature) for feature in needed)


@functools.cache
def lookup(name: str) -> Target:
    """The target of one of NAMES. "cpu" is this machine, with every feature that it has."""
    if gpu := GPUS.get(name):
        if gpu.api == "HIP":
            return Target(name, "amdgcn-amd-amdhsa", name, f"+wavefrontsize{gpu.warp}", 16, 32, gpu=gpu)
        return Target(name, "nvptx64-nvidia-cuda", name, "+ptx87", 16, 32, rounds_bfloat16=True, gpu=gpu)
    if name != "cpu":
        describe, architecture, cpu, _ = _FAMILIES[name]
        triple = llvm.get_process_triple() if runs_here(name) else f"{architecture}-unknown-linux-gnu"
        return describe(name, triple, cpu, "")
    family = next(filter(runs_here, _FAMILIES), None)
    if family is None:
        raise StridewiseError(f"expected a CPU with AVX2 or NEON, found {llvm.get_host_cpu_name()}")
    features = llvm.get_host_cpu_features().flatten() if family != "neon" else ""
    return _FAMILIES[family][0](name, llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
