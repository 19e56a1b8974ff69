"""How a call finds out that `explain`, `profile` or `check` is watching it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from stridewise.explanation.parts import Explanation
from stridewise.runtime.probe import Probe

T = TypeVar("T")

WATCHERS: dict[int, Watcher] = {}
"""By thread. A call that nobody watches pays only to see that this is empty."""


class Watcher:
    """Inside it, this thread's programs run under probes; or with no `probe`, functions run as written."""

    def __init__(self, probe: Callable[[Explanation], Probe] | None) -> None:
        self.probe = probe
        self.notes: dict[str, None] = {}  # On the history of what ran, such as why it was compiled again.
        self._doubles: dict[object, Any] = {}

    def __enter__(self) -> None:
        self._outer = current()
        WATCHERS[threading.get_ident()] = self

    def __exit__(self, *_: object) -> None:
        del WATCHERS[threading.get_ident()]
        if self._outer:
            WATCHERS[threading.get_ident()] = self._outer

    def double(self, original: object, make: Callable[[], T]) -> T:
        """What runs in place of a function or a program. It is made once."""
        if original not in self._doubles:
            self._doubles[original] = make()
        double: T = self._doubles[original]
        return double


def current() -> Watcher | None:
    return WATCHERS.get(threading.get_ident())
