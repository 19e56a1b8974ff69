"""Turn the model suite's records into Markdown, with each target beside its figure."""

from dataclasses import dataclass

from benchmarks.harness import race
from benchmarks.harness.markdown import MISSING, duration, heading, megabytes, met, ratio, table, times
from benchmarks.harness.records import Run
from benchmarks.models.workloads import OURS, RACERS, WORKLOADS


@dataclass(frozen=True)
class Row:
    """One model's part of a run."""

    run: Run
    workload: str

    def figure(self, job: str, contender: str, name: str) -> float | None:
        records = [r for r in self.run.select(job, contender) if r.workload == self.workload]
        return next((record.figures.get(name) for record in records if not record.error), None)


def render(run: Run) -> str:
    rows = [Row(run, workload) for workload in dict.fromkeys(record.workload for record in run.records)]
    verdict = ["Target", "Met"]
    blocks = [
        *heading("Stridewise model benchmarks", run),
        "## Time per step",
        f"{race.METHOD} Results are checked against eager's first, with dropout off. The speed-up is over "
        "Inductor or, in training, over the faster of eager and Inductor. Decoding is for each token. "
        "Frozen is Inductor with the weights as constants, so that it no longer sees an update.",
        table(["Model", *RACERS, "Over frozen", "Speed-up", *verdict], map(_speed, rows)),
        "## Peak memory",
        "The resident set's high-water mark in the steady state, with the default malloc. A step's is "
        "counted from the idle process, and includes our pools. The whole process's also holds the model, "
        "and the compilers' code and leftovers.",
        table(["Model", *RACERS, "A step against eager", "Whole process", *verdict], map(_memory, rows)),
        "## First call with an empty cache",
        table(["Model", "inductor", "aot_eager", OURS, "Beyond aot_eager", *verdict], map(_cold, rows)),
        "## First call with a warm cache",
        table(["Model", "inductor", OURS, "Against Inductor", *verdict], map(_warm, rows)),
    ]
    return "\n\n".join(blocks)


def _speed(row: Row) -> list[str]:
    workload = WORKLOADS[row.workload]
    steps = [row.figure("race", name, "seconds") for name in RACERS]
    eager, inductor, frozen, ours = seconds = [step and step / (workload.decoded or 1) for step in steps]
    found = ratio(eager and inductor and min(eager, inductor) if workload.training else inductor, ours)
    verdict = f"at least {workload.target:g}x", met(found, workload.target)
    return [row.workload, *map(duration, seconds), times(ratio(frozen, ours)), times(found), *verdict]


def _memory(row: Row) -> list[str]:
    def whole(name: str) -> float | None:
        loaded, growth = (row.figure("cold", name, figure) for figure in ("loaded", "growth"))
        return loaded and growth and loaded + growth

    eager, *_, ours = steps = [row.figure("cold", name, "step") for name in RACERS]
    found, process = ratio(ours, eager), ratio(whole(OURS), whole("eager"))
    cells = [*map(megabytes, steps), times(found), times(process)]
    return [row.workload, *cells, "at most 1.1x", met(found and process and max(found, process), most=1.1)]


def _cold(row: Row) -> list[str]:
    _, peer, ours = seconds = [row.figure("cold", name, "first") for name in ("inductor", "aot_eager", OURS)]
    found = ours - peer if ours and peer else None
    cell = MISSING if found is None else f"{found:+.2f} s"
    return [row.workload, *map(duration, seconds), cell, "at most 2 s", met(found, most=2)]


def _warm(row: Row) -> list[str]:
    peer, ours = seconds = [row.figure("race", name, "first") for name in ("inductor", OURS)]
    found = ratio(ours, peer)
    return [row.workload, *map(duration, seconds), times(found), "at most 1x", met(found, most=1)]
