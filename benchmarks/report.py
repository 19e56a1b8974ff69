"""Turn the kernel suite's records into Markdown."""

import statistics
from dataclasses import dataclass

from benchmarks.contenders import CONTENDERS, OUR_BACKEND, OUR_TENSORS, OURS, PEERS
from benchmarks.harness import race
from benchmarks.harness.markdown import MISSING, duration, heading, megabytes, met, ratio, table, times
from benchmarks.harness.records import Record, Run
from benchmarks.workloads import SIZES

_SCRATCH_BYTES = 8e6  # what counts as cache-sized; a float32 array at the large size is 100 MB


@dataclass(frozen=True)
class Case:
    """A workload at one size, and each contender's record of it."""

    workload: str
    size: str
    records: dict[str, Record]

    @property
    def fastest_peer(self) -> str | None:
        timed = [peer for peer in PEERS if self.seconds(peer)]
        return min(timed, key=lambda peer: self.records[peer].figures["seconds"], default=None)

    def speed_up(self, contender: str = OURS, peer: str | None = None) -> float | None:
        """Over one peer or else over the fastest, which is unknown if any of them failed."""
        if peer is None and not any(map(self.failed, PEERS)):
            peer = self.fastest_peer
        return ratio(self.seconds(peer), self.seconds(contender)) if peer else None

    def failed(self, contender: str) -> bool:
        return contender in self.records and bool(self.records[contender].error)

    def seconds(self, contender: str) -> float | None:
        return self.records[contender].figures.get("seconds") if contender in self.records else None


def cases_of(run: Run) -> list[Case]:
    by_key: dict[tuple[str, str], Case] = {}
    for record in run.select("race"):
        key = record.workload, record.size
        by_key.setdefault(key, Case(*key, {})).records[record.contender] = record
    return list(by_key.values())


def render(run: Run) -> str:
    cases = cases_of(run)
    by_size = {size: [case for case in cases if case.size == size] for size in SIZES}
    targets = _array_targets(by_size) + _other_targets(run) + _torch_targets(cases)
    blocks = [
        *heading("Stridewise benchmarks", run),
        *_absent_peers(cases),
        "## Targets",
        table(["Measure", "Found", "Target", "Met"], targets),
        "## Time per call",
        f"{race.METHOD} `{OURS}` is `sw.jit` on arrays, `{OUR_TENSORS}` is `sw.jit` on tensors, and "
        f"`{OUR_BACKEND}` is our `torch.compile` backend.",
        "The speed-up is that of `sw.jit` on arrays over the fastest peer, in bold. The "
        "share is its compulsory bytes, in and out, per second, against a copy of the same "
        "footprint on every core, timed in the same rounds. A kernel that mostly reads, or works in place, "
        "can pass 100%.",
    ]
    for size, group in by_size.items():
        if group:
            rows, columns = SIZES[size]
            blocks += [f"### {size.capitalize()}: about {rows * columns:,} elements", _case_table(group)]
    return "\n\n".join(blocks + _first_calls(run) + _memory(run))


def _absent_peers(cases: list[Case]) -> list[str]:
    absent = [peer for peer in PEERS if any(peer not in case.records for case in cases)]
    return [f"**These peers did not run: {', '.join(absent)}.**"] if absent else []


def _mean_row(title: str, speed_ups: list[float | None], least: float | None = None) -> list[str]:
    known = [speed_up for speed_up in speed_ups if speed_up]
    mean = statistics.geometric_mean(known) if known else None
    target = [f"at least {least}x", met(mean, least)] if least else ["", ""]
    return [f"{title}, geometric mean", f"{times(mean)} ({len(known)} of {len(speed_ups)} cases)", *target]


def _array_targets(by_size: dict[str, list[Case]]) -> list[list[str]]:
    cases = [case for group in by_size.values() for case in group]
    rows = [_mean_row("Speed-up over the fastest peer", [case.speed_up() for case in cases], 2)]
    for size, group in by_size.items():
        if group:
            rows.append(_mean_row(f"Speed-up, {size} cases", [case.speed_up() for case in group]))
    if scored := [(speed_up, case) for case in cases if (speed_up := case.speed_up())]:
        worst, case = min(scored, key=lambda pair: pair[0])
        below = sum(speed_up < 0.9 for speed_up, _ in scored)
        found = f"{times(worst)} ({case.workload}, {case.size}); {below} below 0.9x"
        rows.append(["Worst speed-up", found, "at least 0.9x", met(worst, 0.9)])
    return rows


def _torch_targets(cases: list[Case]) -> list[list[str]]:
    over_inductor = [case.speed_up(OUR_BACKEND, "inductor") for case in cases]
    over_fastest = [case.speed_up(OUR_BACKEND) for case in cases if case.size != "small"]
    rows = [
        _mean_row("Backend over Inductor", over_inductor, 2),
        _mean_row("Backend over the fastest peer, medium and large", over_fastest, 1.5),
    ]
    extra = {
        case.workload: (tensors - arrays) * 1e6
        for case in cases
        if case.size == "small" and (tensors := case.seconds(OUR_TENSORS)) and (arrays := case.seconds(OURS))
    }
    found, worst = MISSING, None
    if extra:
        workload, worst = max(extra.items(), key=lambda pair: pair[1])
        median = statistics.median(extra.values())
        found = f"{worst:+.1f} us ({workload}); median of {len(extra)} cases {median:+.1f} us"
    return [
        *rows,
        ["`sw.jit` on tensors less on arrays, small (worst)", found, "at most 3 us", met(worst, most=3)],
    ]


def _other_targets(run: Run) -> list[list[str]]:
    def versus(title: str, ours: float | None, peer: str, theirs: float | None, limit: float) -> list[str]:
        share = ratio(ours, theirs)
        found = f"{times(share)} ({duration(ours)}; {peer} {duration(theirs)})"
        return [title, found, f"at most {limit}x", met(share, most=limit)]

    jax_first = _median(run, "first_call", "jax", "first")
    first, new_size = (_median(run, "first_call", OURS, figure) for figure in ("first", "new_size"))
    tiny, numpy_tiny = (_median(run, "tiny_call", contender, "seconds") for contender in (OURS, "numpy"))
    extra = max((r.figures["extra"] for r in run.select("memory") if not r.error), default=None)
    return [
        versus("First call, empty cache (median)", first, "JAX's", jax_first, 0.5),
        versus("First call at a new size (median)", new_size, "JAX's first call", jax_first, 0.1),
        versus("`x * x + x` on 16 elements", tiny, "NumPy", numpy_tiny, 1.5),
        [
            "Memory beyond inputs and outputs (worst)",
            megabytes(extra),
            f"cache-sized: at most {megabytes(_SCRATCH_BYTES)}",
            met(extra, most=_SCRATCH_BYTES),
        ],
    ]


def _case_table(cases: list[Case]) -> str:
    rows = []
    for case in cases:
        row = [case.workload]
        for contender in CONTENDERS:
            cell = "FAILED" if case.failed(contender) else duration(case.seconds(contender))
            row.append(f"**{cell}**" if contender == case.fastest_peer else cell)
        share = [MISSING, MISSING]
        if seconds := case.seconds(OURS):
            traffic, copy = (case.records[OURS].figures[figure] for figure in ("traffic", "bandwidth"))
            share = [f"{copy / 1e9:.0f} GB/s", f"{traffic / seconds / copy:.0%}"]
        rows.append([*row, times(case.speed_up()), *share])
    return table(["Workload", *CONTENDERS, "Speed-up", "Copy", "Share"], rows)


def _first_calls(run: Run) -> list[str]:
    rows = []
    for contender in (OURS, "jax"):
        records = run.select("first_call", contender)
        if records and not records[0].error:
            opening = records[0].figures
            medians = (_median(run, "first_call", contender, figure) for figure in ("first", "new_size"))
            figures = (opening["import"], opening["bind"] + opening["first"], *medians)
            rows.append([contender, *map(duration, figures)])
    if not rows:
        return []
    return [
        "## First calls",
        "At the small size, in a fresh process with an empty cache. The very first call includes the "
        "library's one-time set-up. The new size has another number of rows. Medians are over workloads.",
        table(["Contender", "Import", "Very first call", "First call (median)", "New size (median)"], rows),
    ]


def _memory(run: Run) -> list[str]:
    rows = [[record.workload, megabytes(record.figures.get("extra"))] for record in run.select("memory")]
    if not rows:
        return []
    return [
        "## Peak memory",
        "Stridewise's peak resident memory during its first call at the large size, in a fresh process.",
        table(["Workload", "Beyond inputs and outputs"], rows),
    ]


def _median(run: Run, job: str, contender: str, figure: str) -> float | None:
    values = [record.figures[figure] for record in run.select(job, contender) if not record.error]
    return statistics.median(values) if values else None
