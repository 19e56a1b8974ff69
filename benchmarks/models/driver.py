"""Carry out the model suite: for each model, a cold process per contender and then a race of warm ones."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import race
from benchmarks.harness.process import PEER_SETTINGS, Process
from benchmarks.harness.records import Record
from benchmarks.models.workloads import CONTENDERS, FROZEN, OURS, RACERS, REFERENCE_VARIABLE, WORKLOADS

_JOBS = "benchmarks.models.jobs"


def run(workloads: Sequence[str], contenders: Sequence[str], inductor_cache: Path | None) -> Iterator[Record]:
    """Each record, as soon as it is measured. Eager always runs, and first: it makes the reference."""
    chosen = [name for name in CONTENDERS if name == "eager" or name in contenders]
    for workload in workloads:
        with tempfile.TemporaryDirectory(prefix="stridewise-bench-") as folder:
            able = [name for name in chosen if name != FROZEN or not WORKLOADS[workload].training]
            yield from _measure(workload, able, Path(folder), inductor_cache)


def _measure(
    workload: str, contenders: Sequence[str], folder: Path, inductor_cache: Path | None
) -> Iterator[Record]:
    settings = {}
    for contender in contenders:
        kept = inductor_cache if contender in ("inductor", FROZEN) else None
        settings[contender] = {
            REFERENCE_VARIABLE: str(folder / "reference.pt"),
            "STRIDEWISE_CACHE_DIR": str(folder / contender / "stridewise"),
            "TORCHINDUCTOR_CACHE_DIR": str(kept.resolve() if kept else folder / contender / "inductor"),
            "TORCHINDUCTOR_FREEZING": str(int(contender == FROZEN)),
        }
        with Process(_JOBS, settings[contender]) as process:
            record = process.ask(Record("cold", contender, workload))
        if kept:
            record.figures.pop("first", None)  # it may not have been cold
        yield record
        if record.error and contender == "eager":
            return
    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(
                Process(_JOBS, settings[name] | ({} if name == OURS else PEER_SETTINGS))
            )
            for name in contenders
            if name in RACERS
        }
        entries = [process.ask(Record("race", name, workload)) for name, process in processes.items()]
        yield from race.run(processes, entries)
