"""One thread compiles at a time. Calls of compiled code never wait for it."""

from __future__ import annotations

import functools
import gc
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from stridewise.signals import sheltered

P = ParamSpec("P")
R = TypeVar("R")

_lock = threading.RLock()
# A child would inherit, held for good, whichever locks of LLVM, PyTorch and Python a compile was holding.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def exclusive(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function as part of compiling. No other such function, fork or garbage collection overlaps it.

    Collections would take a third of a long compile, to find that its graphs are all still in use.
    """

    @functools.wraps(function)
    def alone(*args: P.args, **kwargs: P.kwargs) -> R:
        with _lock:
            was_collecting = gc.isenabled()
            try:
                gc.disable()
                return sheltered(functools.partial(function, *args, **kwargs))
            finally:
                if was_collecting:
                    gc.enable()

    return alone
