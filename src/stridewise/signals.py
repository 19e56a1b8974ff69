"""Lets the exception of a signal's handler, such as Ctrl-C's or a timeout's, through whole.

Python runs a handler between any two instructions. There, its exception could leave a module half
imported or an LLVM object with two owners, or be mistaken for an error of the code that it interrupted.
"""

from __future__ import annotations

import _thread
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)
_FRAGILE_MODULES = ("llvmlite", "importlib", "stridewise.codegen.machine")
_FRAGILE_FUNCTIONS = ("__enter__", "__exit__", "__del__")
_RETRY_SECONDS = 0.005


class _Interruption(BaseException):
    """Ends the sheltered work, past every `except Exception`."""


class _Relay:
    """Stands in for a handler. If that raises, it ends the work as soon as no fragile code is running."""

    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler = handler
        self.error: BaseException | None = None
        self._reminder: threading.Thread | None = None
        self._done = threading.Event()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.error is None:
            try:
                self.handler(number, frame)
                return
            except BaseException as error:
                self.error = error
        stack = [each for each, _ in traceback.walk_stack(frame)]
        starts = [depth for depth, each in enumerate(stack) if each.f_code is _work.__code__]
        if not starts or any(each.f_code is _Relay.__call__.__code__ for each in stack):
            return  # The work is not under way, or the signal has come again while it was being handled.
        if not any(map(_is_fragile, stack[: starts[-1]])):
            self.stop_reminding()
            raise _Interruption
        if not self._reminder:
            self._reminder = threading.Thread(target=self._remind, args=[number])
            self._reminder.start()

    def _remind(self, number: signal.Signals) -> None:
        while not self._done.wait(_RETRY_SECONDS):
            _thread.interrupt_main(number)

    def stop_reminding(self) -> None:
        if self._reminder:
            self._done.set()
            self._reminder.join()


def _is_fragile(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(_FRAGILE_MODULES) or frame.f_code.co_name in _FRAGILE_FUNCTIONS


def _work(work: Callable[[], T]) -> T:
    """Its frame marks the part of the stack that a relay may unwind."""
    return work()


def sheltered(work: Callable[[], T]) -> T:
    """Run `work`. If a signal's handler raises meanwhile, so does this, as soon as that is safe."""
    numbers = _SIGNALS if threading.get_ident() == threading.main_thread().ident else ()
    handlers = zip(numbers, map(signal.getsignal, numbers), strict=True)
    relays = {n: _Relay(each) for n, each in handlers if callable(each) and type(each) is not _Relay}
    if not relays:
        return work()
    try:
        for number, relay in relays.items():
            signal.signal(number, relay)
        return _work(work)
    finally:
        for number, relay in relays.items():
            relay.stop_reminding()
            if type(signal.getsignal(number)) is _Relay:  # A handler may have put another in its place.
                signal.signal(number, relay.handler)
        for relay in relays.values():
            if relay.error is not None:
                raise relay.error from None


def came_from_handler(error: BaseException) -> bool:
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    handlers = (getattr(each, "func", each) for each in map(signal.getsignal, _SIGNALS if codes else ()))
    return any(getattr(each, "__code__", None) in codes for each in handlers)
