"""Race the workloads on an NVIDIA GPU: eager PyTorch, Inductor and Stridewise, in float32 and bfloat16."""

import argparse
import functools
import itertools
import sys
import tempfile
from collections.abc import Iterator

import torch

from benchmarks.gpu import cases, report
from benchmarks.harness import cli
from benchmarks.harness.process import Process
from benchmarks.harness.records import Record

_JOBS = "benchmarks.gpu.jobs"
_CACHES = ("STRIDEWISE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def _records(options: argparse.Namespace) -> Iterator[Record]:
    """Each workload has a process of its own, since a fault on the device would spoil all that follows."""
    settings = {"TORCHINDUCTOR_COMPILE_THREADS": "1", cases.REHEARSAL_VARIABLE: "1" * options.rehearse}
    with Process(_JOBS, settings) as process:
        yield process.ask(Record("copy", "eager"))
    workloads = [name for name in options.workload if name in cases.WORKLOADS]
    for contender in (name for name in ("inductor", cases.OURS) if name in options.contender):
        with (
            tempfile.TemporaryDirectory(prefix="stridewise-bench-") as folder,
            Process(_JOBS, settings | {name: f"{folder}/{name}" for name in _CACHES}) as process,
        ):
            yield from (process.ask(Record("first", contender, workload)) for workload in workloads)
    for workload in workloads:
        with Process(_JOBS, settings) as process:
            for size, dtype, contender in itertools.product(options.size, options.dtype, options.contender):
                if cases.is_case(workload, size, dtype, contender):
                    yield process.ask(Record(dtype, contender, workload, size))
    for workload in (name for name in options.workload if name in cases.PRODUCTS):
        with Process(_JOBS, settings) as process:
            for contender in (name for name in cases.PRODUCT_CONTENDERS if name in options.contender):
                yield process.ask(Record("product", contender, workload))


def main() -> int:
    filters = {"workload": [*cases.WORKLOADS, *cases.PRODUCTS], "size": cases.SIZES, "dtype": cases.DTYPES}
    parser = cli.parser("benchmarks.gpu", __doc__, **filters, contender=cases.CONTENDERS)
    parser.add_argument("--rehearse", action="store_true", help="try the suite itself out, on the CPU")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("expected an NVIDIA GPU and a CUDA build of PyTorch, but PyTorch finds no GPU")
    device = "the CPU, as a rehearsal" if options.rehearse else torch.cuda.get_device_name()
    return cli.conduct(_records(options), functools.partial(report.render, device), options.json)


if __name__ == "__main__":
    sys.exit(main())
