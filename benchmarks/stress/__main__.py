"""Measure compiles of long loops, calls on crowded cores, Ctrl-C, and memory over a long life."""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.harness import cli
from benchmarks.harness.markdown import duration, heading, megabytes, met, table, times
from benchmarks.harness.process import Process
from benchmarks.harness.records import Record, Run
from benchmarks.stress.loops import LOOPS

_JOBS = ("compile", "refusal", "crowding", "idleness", "interruption", "growth")
_LIBRARIES, _OPS = ("numpy", "torch"), ("500", "5000", "50000")
_SIZES = ("200000", "2000000", "20000000")
_LIVES = ("calls", "shapes", "dynamic shapes", "torch.compile calls", "torch.compile shapes")
_LONE_FIGURES = {
    "refusal": "To refuse an endless loop",
    "idleness": "CPU time in an idle second",
    "interruption": "Longest wait for Ctrl-C",
}


def _records(options: argparse.Namespace) -> Iterator[Record]:
    cases = {
        "compile": list(itertools.product(options.loop, options.ops)),
        "crowding": [("", size) for size in _SIZES],
        "growth": [(life, "") for life in options.growth],
    }
    for job, library in itertools.product(options.job, options.arrays):
        for workload, size in cases.get(job, [("", "")]):
            if workload.startswith("torch") and library != "torch":
                continue
            with (
                tempfile.TemporaryDirectory() as cache,
                Process("benchmarks.stress.jobs", {"STRIDEWISE_CACHE_DIR": cache}) as process,
            ):
                yield process.ask(Record(job, library, workload, size))


def _render(run: Run) -> str:
    def measured(job: str) -> list[Record]:
        return [record for record in run.select(job) if not record.error]

    lone = [
        [f"{name}, {r.contender}", duration(r.figures["seconds"])]
        for job, name in _LONE_FIGURES.items()
        for r in measured(job)
    ]
    lone += [
        [f"Growth over the last half of the {r.workload}, {r.contender}", megabytes(r.figures["bytes"])]
        for r in measured("growth")
    ]
    tables = [
        (["First call", "Time", "Per op", "Memory"], list(map(_compile_row, measured("compile")))),
        (
            ["Elements", "Alone", "After BLAS", "Cores busy", "At most 3x"],
            list(map(_crowding_row, measured("crowding"))),
        ),
        (["Measure", "Found"], lone),
    ]
    blocks = [table(header, rows) for header, rows in tables if rows]
    return "\n\n".join([*heading("Stridewise stress benchmarks", run), *blocks])


def _compile_row(record: Record) -> list[str]:
    seconds, ops = record.figures["seconds"], int(record.size)
    name = f"{record.workload}, {record.contender}, {ops:,} ops"
    return [name, duration(seconds), duration(seconds / ops), megabytes(record.figures["bytes"])]


def _crowding_row(record: Record) -> list[str]:
    seconds, after_blas, busy = record.figures.values()
    name = f"{int(record.size):,}, {record.contender}"
    return [name, duration(seconds), times(after_blas), times(busy), met(busy, most=3)]


def main() -> int:
    filters = {"job": _JOBS, "arrays": _LIBRARIES, "loop": tuple(LOOPS), "ops": _OPS, "growth": _LIVES}
    options = cli.parser("benchmarks.stress", __doc__, **filters).parse_args()
    return cli.conduct(_records(options), _render, options.json)


if __name__ == "__main__":
    sys.exit(main())
