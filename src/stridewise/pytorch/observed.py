"""A program on tensors, which runs step by step while it is watched or PyTorch's profiler is on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

from stridewise.explanation import watch
from stridewise.explanation.parts import Explanation
from stridewise.runtime.probe import Probe

Run = Callable[..., Any]


class Observable:
    """Callers test `watch.WATCHERS or profiler._is_profiler_enabled` themselves, which spares a call."""

    def __init__(self, explanation: Explanation, link: Callable[[Probe | None], Run]) -> None:
        self.explanation, self._link = explanation, link
        self.run = link(None)

    def observed(self) -> Run:
        """What to call in place of `run`."""
        watcher = watch.current()
        if watcher and (probe := watcher.probe):
            return watcher.double(self, lambda: self._link(probe(self.explanation)))
        return self._named if profiler._is_profiler_enabled else self.run

    @functools.cached_property
    def _named(self) -> Run:
        return self._link(_Ranges(self.explanation))


class _Ranges(Probe):
    """Gives each kernel a range in PyTorch's profiler. Library calls make their own."""

    def __init__(self, explanation: Explanation) -> None:
        self._names = [part.kind == "kernel" and f"stridewise::{part.name}" for part in explanation.parts]

    def step(self, number: int) -> AbstractContextManager[Any]:
        return _RecordFunctionFast(name) if (name := self._names[number]) else super().step(number)
