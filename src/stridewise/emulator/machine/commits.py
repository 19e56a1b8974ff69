"""Asynchronous operations on shared memory, which each thread commits in groups and later waits for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from stridewise.emulator.faults import Array, Fault, Kind
from stridewise.emulator.machine.launch import Batch

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Pending(Generic[_T]):
    """One instruction's unfinished accesses, each with its thread and the number of its group."""

    threads: Array
    places: Array
    groups: Array
    detail: _T

    def where(self, chosen: Array) -> Pending[_T]:
        return replace(
            self, threads=self.threads[chosen], places=self.places[chosen], groups=self.groups[chosen]
        )


class CommitGroups(Generic[_T]):
    def __init__(self, batch: Batch) -> None:
        self.commits, self.finished = np.zeros((2, batch.size), np.int64)  # Counts of groups, by thread.
        self._pending: list[Pending[_T]] = []

    def start(self, threads: Array, places: Array, detail: _T) -> None:
        self._pending.append(Pending(threads, places, self.commits[threads], detail))

    def commit(self, threads: Array) -> None:
        self.commits[threads] += 1

    def finish(self, threads: Array, allowed: int) -> list[Pending[_T]]:
        """Take each thread's committed groups, apart from the latest `allowed`. -1 takes the open one too."""
        limits = np.zeros_like(self.commits)
        limits[threads] = self.commits[threads] - allowed
        np.maximum(self.finished, limits, out=self.finished)
        verdicts = [(each, each.groups < limits[each.threads]) for each in self._pending]
        self._pending = [each.where(~done) for each, done in verdicts if not done.all()]
        return [each.where(done) for each, done in verdicts if done.any()]

    def check_exit(self, activity: str) -> None:
        if self._pending:
            raise Fault(Kind.MISSING_WAIT, f"the block exits while {activity}", self._pending[0].threads[0])
