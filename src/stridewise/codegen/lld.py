"""Links an object file into a code object: the shared library that AMD's loader takes. LLVM's own linker
is the only one that can, and llvmlite does not hold it."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from stridewise.errors import DeviceError


def find() -> str:
    rocm = os.path.join(os.environ.get("ROCM_PATH") or "/opt/rocm", "llvm", "bin")
    if linker := shutil.which("ld.lld", path=rocm) or shutil.which("ld.lld"):
        return linker
    raise DeviceError(
        f"expected ld.lld, which links kernels for AMD GPUs, in {rocm} or on PATH, but found none. "
        "Set ROCM_PATH to where ROCm is, or install the system's lld package."
    )


def link(code: bytes) -> bytes:
    linker = find()
    with tempfile.TemporaryDirectory(prefix="stridewise-") as folder:
        source, linked = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
        source.write_bytes(code)
        command = [linker, "-flavor", "gnu", "-shared", "--no-undefined", str(source), "-o", str(linked)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode:
            raise DeviceError(
                f"expected {linker} to link a kernel, but it failed with status {done.returncode}. Set "
                f"ROCM_PATH to a recent ROCm, or install lld 15 or newer.\n{done.stderr}".strip()
            )
        return linked.read_bytes()
