"""Race `sw.jit` against `F.linear`, on weights that are not in the cache."""

import argparse
import itertools
import statistics
import sys
from collections.abc import Iterator

from benchmarks.harness import cli, race
from benchmarks.harness.markdown import MISSING, heading, met, table, times
from benchmarks.harness.process import PEER_SETTINGS, Process
from benchmarks.harness.records import Record, Run
from benchmarks.products.cases import CONTENDERS, DTYPES, FEW_ROWS, LAYERS, LIBRARY, OURS, ROWS

_JOBS = "benchmarks.products.jobs"


def _records(options: argparse.Namespace) -> Iterator[Record]:
    with Process(_JOBS, PEER_SETTINGS) as library, Process(_JOBS, {}) as ours:
        processes = {LIBRARY: library, OURS: ours}
        for dtype, layer, rows in itertools.product(options.dtype, options.layer, options.rows):
            yield from race.run(
                processes, [processes[c].ask(Record(dtype, c, layer, rows)) for c in CONTENDERS]
            )


def _render(run: Run) -> str:
    blocks = [*heading("Stridewise product benchmarks", run), race.METHOD]
    for dtype in dict.fromkeys(record.job for record in run.records):
        library, ours = (
            {(r.workload, r.size): r.figures for r in run.select(dtype, name) if not r.error}
            for name in CONTENDERS
        )
        gains = {case: library[case]["seconds"] / ours[case]["seconds"] for case in ours if case in library}
        layers, rows = (list(dict.fromkeys(case[k] for case in gains)) for k in (0, 1))
        cells = [
            [layer, *(_cell(ours.get((layer, n)), gains.get((layer, n)), n) for n in rows)]
            for layer in layers
        ]
        blocks += [f"## {dtype}", table(["Layer, by rows", *rows], cells)]
        if few := [gain for (_, count), gain in gains.items() if count in FEW_ROWS]:
            mean, worst = statistics.geometric_mean(few), min(gains.values())
            targets = [
                ["1 to 32 rows, geometric mean", times(mean), "at least 2.5x", met(mean, 2.5)],
                ["Worst shape", times(worst), "at least 0.95x", met(worst, 0.95)],
            ]
            blocks.append(table(["Measure", "Found", "Target", "Met"], targets))
    return "\n\n".join(blocks)


def _cell(figures: dict[str, float] | None, gain: float | None, rows: str) -> str:
    """The speed-up, and our rate in what bounds it."""
    if not figures or not gain:
        return MISSING
    amount, unit = ("bytes", "GB/s") if int(rows) < 16 else ("flops", "GF/s")
    return f"{times(gain)} ({figures[amount] / figures['seconds'] / 1e9:.0f} {unit})"


def main() -> int:
    options = cli.parser("benchmarks.products", __doc__, layer=LAYERS, rows=ROWS, dtype=DTYPES).parse_args()
    return cli.conduct(_records(options), _render, options.json)


if __name__ == "__main__":
    sys.exit(main())
