"""Race every interface on freshly drawn cases, and list the worst."""

import argparse
import functools
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.contenders import OUR_BACKEND, OUR_TENSORS, OURS, PEERS
from benchmarks.harness import cli, race
from benchmarks.harness.markdown import duration, heading, met, table, times
from benchmarks.harness.process import PEER_SETTINGS, Process
from benchmarks.harness.records import Record, Run
from benchmarks.sweep.cases import Case, draw
from benchmarks.sweep.jobs import LOADED, ON_ARRAYS

_UNCOMPILED = {OURS: "numpy", LOADED: "numpy", OUR_TENSORS: "eager", OUR_BACKEND: "eager"}
_LEAST_ELEMENTS, _WORST = 10_000, 12
_LEAST_SHARE = 0.8  # of the fastest peer's speed
_FIXED_COSTS = "0:-1", "0:-2"  # the cases that do next to nothing, forward and backward


def _records(options: argparse.Namespace) -> Iterator[Record]:
    with ExitStack() as stack:
        ours = {
            "STRIDEWISE_CACHE_DIR": stack.enter_context(
                tempfile.TemporaryDirectory(prefix="stridewise-bench-")
            )
        }
        processes = {
            name: stack.enter_context(
                Process("benchmarks.sweep.jobs", PEER_SETTINGS if name in PEERS else ours)
            )
            for name in options.contender
        }
        for name in [*_FIXED_COSTS, *(f"{options.seed}:{number}" for number in range(options.cases))]:
            able = [c for c in processes if not (_case(name).backward and c in ON_ARRAYS)]
            records = race.run(processes, [processes[c].ask(Record("race", c, name)) for c in able])
            yield from (r for r in records if not (r.error and r.contender in PEERS))  # It is no peer there.


def _case(name: str) -> Case:
    return draw(*map(int, name.split(":")))


class _Outcome(NamedTuple):
    case: Case
    interface: str
    seconds: float
    over_plain: float
    over_peers: float
    peer: str

    @property
    def is_large(self) -> bool:
        return self.case.elements >= _LEAST_ELEMENTS


def _outcomes(run: Run) -> Iterator[_Outcome]:
    cases: dict[str, dict[str, float]] = {}
    for record in (record for record in run.records if not record.error):
        cases.setdefault(record.workload, {})[record.contender] = record.figures["seconds"]
    idle = [cases.pop(name) for name in _FIXED_COSTS]
    for name, seconds in cases.items():
        fixed = idle[_case(name).backward]
        peer = min((c for c in seconds if c in PEERS), key=seconds.__getitem__, default=None)
        for interface, plain in _UNCOMPILED.items():
            if peer and interface in seconds and plain in seconds:
                # torch.compile's own cost is charged to every peer that does not already pay it.
                is_wrapped = interface == OUR_BACKEND or _case(name).backward
                toll = min(fixed[interface], fixed.get("inductor", 1)) - fixed["eager"] if is_wrapped else 0
                best = min(t + toll * (c != "inductor") for c, t in seconds.items() if c in PEERS)
                ours = seconds[interface]
                yield _Outcome(
                    _case(name), interface, ours, (seconds[plain] + toll) / ours, best / ours, peer
                )


def _interface_table(outcomes: list[_Outcome]) -> str:
    rows = []
    for interface in dict.fromkeys(o.interface for o in outcomes if o.is_large):
        own = [o for o in outcomes if o.interface == interface]
        mean = statistics.geometric_mean(o.over_peers for o in own)
        slower = sum(o.is_large and o.over_plain < 1 for o in own)
        behind = sum(o.is_large and o.over_peers < _LEAST_SHARE for o in own)
        counts = str(slower), str(behind), met(slower + behind, most=0)
        rows.append([interface, str(len(own)), times(mean), met(mean, 2), *counts])
    header = ["Interface", "Cases", "Over the fastest peer", "At least 2x"]
    return table([*header, "Slower than plain", f"Under {_LEAST_SHARE}x", "None"], rows)


def _family_table(outcomes: list[_Outcome]) -> str:
    rows = []
    for family in sorted({o.case.family for o in outcomes}):
        mean = statistics.geometric_mean(o.over_peers for o in outcomes if o.case.family == family)
        rows.append([family, times(mean)])
    return table(["Family", "Over the fastest peer"], rows)


def _worst_table(outcomes: list[_Outcome]) -> str:
    """Each case once, through the interface that is furthest below a target."""
    worst: dict[Case, _Outcome] = {}
    for outcome in sorted(outcomes, key=lambda o: min(o.over_peers / _LEAST_SHARE, o.over_plain)):
        if outcome.is_large:
            worst.setdefault(outcome.case, outcome)
    rows = []
    for o in list(worst.values())[:_WORST]:
        ratios = times(o.over_plain), f"{times(o.over_peers)} ({o.peer})"
        rows.append([str(o.case), o.interface, duration(o.seconds), *ratios])
    return table(["Worst cases", "Interface", "Time", "Over plain", "Over the fastest peer"], rows)


def _render(seed: int, run: Run) -> str:
    outcomes = list(_outcomes(run))
    blocks = [
        *heading(f"Stridewise sweep, seed {seed}", run),
        f"{race.METHOD} The counts are of cases with at least {_LEAST_ELEMENTS:,} elements. For the backend, "
        "and with gradients, the fixed cost of PyTorch's wrappers is added to the peers that do not pay it.",
        _interface_table(outcomes),
        _family_table(outcomes),
        _worst_table(outcomes),
    ]
    return "\n\n".join(blocks)


def main() -> int:
    parser = cli.parser("benchmarks.sweep", __doc__, contender=(*PEERS, *_UNCOMPILED))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=120, help="how many to draw, the whole functions first")
    options = parser.parse_args()
    return cli.conduct(_records(options), functools.partial(_render, options.seed), options.json)


if __name__ == "__main__":
    sys.exit(main())
