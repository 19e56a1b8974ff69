"""One call, made again and again from the same state: compiled, under a watcher, or as it was written."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

from stridewise.diagnostics.snapshot import Snapshot
from stridewise.dispatch.libraries import is_tensor
from stridewise.errors import StridewiseError
from stridewise.explanation.parts import name_of
from stridewise.explanation.watch import Watcher
from stridewise.frontend.capture.trees import leaves, replace_leaves


class Rehearsal:
    """Make the calls inside it. It ends with everything as it was, even if a call raises."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not callable(function):
            raise StridewiseError(
                f"expected a function and then its arguments, found {type(function).__name__}"
            )
        self.name = name_of(getattr(function, "_orig_mod", function))  # A compiled model wraps its original.
        self._function, self._args, self._kwargs = function, args, kwargs

    def __enter__(self) -> Rehearsal:
        named = {f"argument {k}": x for k, x in enumerate(self._args)} | self._kwargs
        self.snapshot = Snapshot(named | {self.name: self._function})
        return self

    def __exit__(self, *_: object) -> None:
        self.snapshot.restore()
        del self.snapshot

    def run(self, watcher: Watcher | None = None) -> Any:
        """Its result. What it changed stays so until the next run."""
        self.snapshot.restore()
        with self._call(watcher) as call:
            return call()

    def time(self, watcher: Watcher | None, finish: Callable[[], None]) -> float:
        """The seconds that a run takes, until `finish` returns. It looks only for changes seen before."""
        self.snapshot.restore(quickly=True)
        with self._call(watcher) as call:
            start = time.perf_counter()
            call()
            finish()
            return time.perf_counter() - start

    @contextlib.contextmanager
    def _call(self, watcher: Watcher | None) -> Iterator[Callable[[], Any]]:
        function, (args, kwargs) = self._function, _without_history(self._args, self._kwargs)
        with contextlib.ExitStack() as stack:
            if watcher:
                stack.enter_context(watcher)
            if watcher and "torch._dynamo" in sys.modules:
                torch = sys.modules["torch"]
                # A watcher sees only its own thread, so the backward pass must run there.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                if not watcher.probe:
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield lambda: function(*args, **kwargs)

    def require_compiled(self, programs: Collection[Any], watcher: Watcher) -> None:
        """Refuse a call that has nothing to do with Stridewise."""
        if not programs and not watcher.notes:
            raise StridewiseError(
                f"expected a call that runs compiled code, but {self.name} ran none. Pass "
                'stridewise.jit(function), torch.compile(model, backend="stridewise") or their caller.'
            )


def _without_history(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """A backward pass or a write through a tensor that autograd computed would change the caller's graph.
    So each such argument is replaced by one over the same memory, with a history of its own."""
    fresh = {}
    for x in leaves((args, kwargs)):
        if is_tensor(x) and x.grad_fn:
            with sys.modules["torch"].enable_grad():
                fresh[id(x)] = x.detach().copy_(x.detach().requires_grad_())
    new = replace_leaves([*args, *kwargs.values()], lambda x: id(x) in fresh, lambda x: fresh[id(x)])
    return new[: len(args)], dict(zip(kwargs, new[len(args) :], strict=True))
