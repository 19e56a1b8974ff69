"""Race Stridewise's kernels against NumPy, eager PyTorch, Inductor and JAX."""

import sys
from pathlib import Path

from benchmarks import chart, driver, report
from benchmarks.contenders import CONTENDERS
from benchmarks.harness import cli
from benchmarks.harness.records import Run
from benchmarks.workloads import SIZES, WORKLOADS


def main() -> int:
    parser = cli.parser("benchmarks", __doc__, workload=WORKLOADS, size=SIZES, contender=CONTENDERS)
    parser.add_argument("--race-only", action="store_true", help="skip first calls, call cost and memory")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the speed-ups")
    options = parser.parse_args()
    records = driver.run(options.workload, options.size, options.contender, options.race_only)

    def render(run: Run) -> str:
        if options.chart:
            chart.draw(run, options.chart)
        return report.render(run)

    return cli.conduct(records, render, options.json)


if __name__ == "__main__":
    sys.exit(main())
