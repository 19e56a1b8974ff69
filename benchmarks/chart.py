"""Draw the kernel suite's speed-ups."""

from pathlib import Path

from matplotlib import pyplot, ticker

from benchmarks import report
from benchmarks.harness.records import Run
from benchmarks.workloads import SIZES

_STYLES = ("o", "#56b4e9"), ("s", "#0072b2"), ("D", "#d55e00")


def draw(run: Run, path: Path) -> None:
    gains = {(case.workload, case.size): case.speed_up() or float("nan") for case in report.cases_of(run)}
    names = sorted({name for name, _ in gains}, key=lambda name: sum(gains.get((name, s), 0) for s in SIZES))
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 5.5), layout="constrained")
    for (size, (rows, columns)), (marker, colour) in zip(SIZES.items(), _STYLES, strict=True):
        found = [gains.get((name, size), float("nan")) for name in names]
        axes.plot(found, names, marker, color=colour, label=f"{rows * columns:,} elements")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    axes.set_xlabel("Speed-up over the fastest of NumPy, PyTorch, Inductor and JAX")
    axes.grid(color="0.9")
    axes.legend(loc="lower right")
    figure.savefig(path)
