"""The `stridewise` command: what this machine can do, and what the disk cache holds."""

from __future__ import annotations

import argparse
import platform
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata

from llvmlite import binding as llvm

from stridewise import targets
from stridewise.codegen import lld, machine
from stridewise.errors import StridewiseError
from stridewise.runtime import disk, threads
from stridewise.runtime.gpu import cuda

_PACKAGES = ("stridewise", "numpy", "llvmlite", "ml_dtypes", "torch", "cuda-bindings")
_Rows = Iterator[tuple[str, str]]


def _answer(ask: Callable[[], object]) -> str:
    """What is missing or wrong is the very thing to report."""
    try:
        return str(ask())
    except StridewiseError as error:
        return f"none: {error}"


def _info() -> _Rows:
    for package in _PACKAGES:
        versions = (found.version for found in metadata.distributions(name=package))
        yield package, next(versions, "not installed")
    yield "LLVM", ".".join(map(str, machine.VERSION))
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield "CPU", _answer(lambda: f"{(cpu := targets.lookup('cpu')).cpu}, {8 * cpu.vector_bytes}-bit vectors")
    yield "CPU features", " ".join(sorted(name for name, has in llvm.get_host_cpu_features().items() if has))
    yield "threads", _answer(threads.thread_count)
    yield "targets", " ".join(targets.NAMES)
    yield "this CPU runs", " ".join(filter(targets.runs_here, targets.NAMES))
    yield "NVIDIA driver", _answer(lambda: "; ".join(cuda.describe()))
    yield "AMD linker", _answer(lld.find)
    yield from _cache()


def _cache() -> _Rows:
    yield "cache", str(disk.directory())
    contents = disk.contents()
    for kind, sizes in contents.items():
        yield kind, f"{len(sizes):,}, in {_spelled(sum(sizes))}"
    yield "size", f"{_spelled(sum(map(sum, contents.values())))} of at most {_spelled(disk.MAX_BYTES)}"


def _clear() -> _Rows:
    sizes = [size for sizes in disk.contents().values() for size in sizes]
    disk.clear()
    yield "cache", str(disk.directory())
    yield "removed", f"{len(sizes):,} entries, {_spelled(sum(sizes))}"


def _spelled(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="stridewise", description="A fusion compiler for array programs.")
    commands = parser.add_subparsers(required=True, dest="command")
    info = commands.add_parser("info", help="show versions, the CPU, the targets and the GPU driver")
    info.set_defaults(action="info")
    cache = commands.add_parser("cache", help="show the size of the disk cache, or clear it")
    cache.add_argument(
        "action",
        nargs="?",
        choices=("size", "clear"),
        default="size",
        help="clear removes only what Stridewise wrote",
    )
    report = {"info": _info, "size": _cache, "clear": _clear}[parser.parse_args(arguments).action]
    try:
        for name, value in report():
            lines = textwrap.wrap(value, 84, break_long_words=False, break_on_hyphens=False)
            print(f"{name:<16}" + f"\n{'':<16}".join(lines))
    except OSError as error:
        parser.exit(1, f"stridewise: {error}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
