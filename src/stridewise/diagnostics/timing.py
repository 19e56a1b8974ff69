"""Times a call, compiled and plain, and each of its kernels and library calls."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from stridewise.diagnostics import ceilings, work
from stridewise.diagnostics.rehearsal import Rehearsal
from stridewise.diagnostics.table import Profile, Row, Section
from stridewise.errors import StridewiseError
from stridewise.explanation.parts import Explanation
from stridewise.explanation.watch import Watcher
from stridewise.runtime.probe import Probe
from stridewise.runtime.segments import Key

_BUDGET = 0.5  # Seconds, for the compiled call and again for the plain one.
_FEWEST_RUNS, _MOST_RUNS = 3, 200


class _Stopwatch(Probe):
    """Of one program, which a call may run several times. It counts the work of the first call."""

    def __init__(self, explanation: Explanation, started: dict[_Stopwatch, None]) -> None:
        if explanation.compilation.placement.emulate:
            raise StridewiseError(
                "expected kernels that run on hardware, found emulate=True, whose times would mean nothing. "
                "Profile without it, or use stridewise.explain."
            )
        self.explanation, self._started = explanation, started
        self.wait = ceilings.waiter(explanation.compilation.placement.arrays)
        self.work: list[list[work.Work]] = [[] for _ in explanation.parts]  # Each time that a step ran.
        self.laps: list[list[float]] = []  # For each later call, the seconds in each step.

    def begin(self, *inputs: Any) -> None:
        if not self.laps:
            self._started[self] = None
            self._sizes = work.binding(self.explanation.compilation.graph.symbols, inputs)

    def saw(self, number: int, values: dict[Key, Any]) -> None:
        if not self.laps:
            part = self.explanation.parts[number]
            done = work.of_kernel(part, self._sizes) if part.kind == "kernel" else work.of_call(part, values)
            self.work[number].append(done)

    def step(self, number: int) -> _Stopwatch:
        self._number = number
        return self

    def __enter__(self) -> None:
        self.wait()
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.wait()
        seconds = time.perf_counter() - self._start
        if self.laps:
            self.laps[-1][self._number] += seconds

    def section(self) -> Section:
        """Steps that do the same work share a row."""
        seconds = [statistics.median(laps) for laps in zip(*self.laps, strict=True)]
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for number, part in enumerate(self.explanation.parts):
            groups[part.likeness, tuple(self.work[number])].append(number)
        rows = []
        for numbers in groups.values():
            done = [each for number in numbers for each in self.work[number]]
            totals = sum(each.bytes for each in done), sum(each.operations for each in done)
            parts = [self.explanation.parts[number] for number in numbers]
            rows.append(Row(parts, len(done), sum(seconds[number] for number in numbers), *totals))
        return Section(self.explanation, sorted(rows, key=lambda row: -row.seconds))


def measure(rehearsal: Rehearsal) -> Profile:
    started: dict[_Stopwatch, None] = {}
    watcher, plainly = Watcher(lambda explanation: _Stopwatch(explanation, started)), Watcher(None)

    def finish() -> None:
        for stopwatch in started:
            stopwatch.wait()

    def in_turns() -> float:
        """Step by step and then whole, so that a change in the machine's speed touches both."""
        for stopwatch in started:
            stopwatch.laps.append([0.0] * len(stopwatch.work))
        rehearsal.time(watcher, finish)
        return rehearsal.time(None, finish)

    with rehearsal:
        rehearsal.run()
        rehearsal.run(watcher)
        rehearsal.require_compiled(started, watcher)
        rehearsal.run()
        seconds = _median(in_turns)
        # Before a library's threads are left spinning, since this measures the bandwidth.
        sections = [stopwatch.section() for stopwatch in started if stopwatch.laps]
        rehearsal.run(plainly)
        rehearsal.snapshot.restore()
        has_plain_form = not plainly.notes  # A loaded program notes that it has none.
        plain_seconds = _median(lambda: rehearsal.time(plainly, finish)) if has_plain_form else None
    return Profile(rehearsal.name, seconds, plain_seconds, sections, [*watcher.notes, *plainly.notes])


def _median(run: Callable[[], float]) -> float:
    times, end = list[float](), time.perf_counter() + _BUDGET
    while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and time.perf_counter() < end):
        times.append(run())
    return statistics.median(times)
