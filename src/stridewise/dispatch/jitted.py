"""The object that `jit` returns."""

from __future__ import annotations

import functools
import sys
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

from stridewise.dispatch.entry import (
    MAX_LAYOUTS,
    MISS,
    PLAIN,
    Entry,
    Form,
    compiled_entry,
    plain_entry,
    traps_errors,
)
from stridewise.dispatch.libraries import is_cupy, is_foreign, is_tensor, trace_arrays
from stridewise.dispatch.pickling import PicklesAsFunction
from stridewise.errors import FallbackWarning, StridewiseError, Untraceable
from stridewise.exclusive import exclusive
from stridewise.explanation import text, watch
from stridewise.explanation.causes import Assumptions
from stridewise.explanation.parts import Explanation, name_of
from stridewise.explanation.watch import WATCHERS
from stridewise.frontend.capture.library import Library, Session
from stridewise.frontend.capture.outside import History, Wrapper
from stridewise.frontend.capture.session import Refusal, Trace, definition_of, trace
from stridewise.frontend.capture.trees import leaves
from stridewise.frontend.products import Products
from stridewise.ir.layout import TensorSpec
from stridewise.options import Options
from stridewise.pipeline import TracedCompilation, compile_trace
from stridewise.runtime.native import runtime
from stridewise.runtime.probe import Probe

P = ParamSpec("P")
R = TypeVar("R")

MAX_VARIANTS = 32
"""Traces of one layout, for different values of what the function specialises on."""
_MAX_NOTES = 5


class Jitted(Wrapper, PicklesAsFunction, Generic[P, R]):
    """A function that compiles on its first call with each kind of arguments."""

    def __init__(
        self,
        function: Callable[P, R],
        options: Options,
        outputs: Sequence[TensorSpec] | None = None,
        products: Products | None = None,
    ) -> None:
        if not callable(function):
            raise StridewiseError(f"expected a function, found {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.function = function.function if isinstance(function, Jitted) else function
        self.options, self._outputs, self._products = options, outputs, products or Products.of(options)
        self.made_from(self.function, options, outputs, products)
        self._variants: dict[Any, tuple[Entry, ...]] = {}
        self._history = History()
        self._warned = False
        self._assumptions: dict[Any, Assumptions] = {}  # Of each key's latest trace.
        self._latest: Assumptions | None = None
        self._traces = 0
        self._notes: deque[str] = deque(maxlen=_MAX_NOTES)  # Why it was traced again, or ran plainly.
        self._probe: Callable[[Explanation], Probe] | None = None  # Only a watcher's double has one.
        self._recent: Entry = _miss  # For calls with keywords or containers, whose key is slow to make.
        self._signature: Callable[..., Any] = lambda *values: runtime().signature(*values)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: Any
        if WATCHERS and (result := self._call_watched(args, kwargs)) is not MISS:
            pass
        elif not kwargs and (key := self._signature(*args)) is not None:
            for entry in self._variants.get(key, ()):
                result = entry(args, kwargs)
                if result is not MISS:
                    break
            else:
                result = self._specialise(key, args, kwargs)
        elif (result := self._recent(args, kwargs)) is MISS:
            result = self._call_nested(args, kwargs)
        return self.function(*args, **kwargs) if result is PLAIN else result  # type: ignore[no-any-return]

    def _call_nested(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = self._nested_key(args, kwargs)
        for entry in self._variants.get(key, ()):
            if (result := entry(args, kwargs)) is not MISS:
                if result is not PLAIN:  # Only a compiled entry guards all that the key holds.
                    self._recent = entry
                return result
        return self._specialise(key, args, kwargs)

    def _call_watched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Programs on tensors look for a watcher themselves. Those on arrays have no time to, and keep no
        graph to link again, so a double traces afresh."""
        watcher = watch.current()
        if not watcher or self._probe:
            return MISS
        if not (probe := watcher.probe):
            return MISS if self.__module__ == "stridewise.nn" else PLAIN  # Those exist only compiled.
        watcher.notes |= dict.fromkeys(self._notes)
        if traps_errors():
            watcher.notes[f"{name_of(self.function)} ran uncompiled, as np.errstate traps errors"] = None
        if any(map(is_tensor, _leaves_of(args, kwargs))):
            return MISS

        def double() -> Jitted[..., Any]:
            copy = Jitted(self.function, self.options, self._outputs, self._products)
            copy._history, copy._probe, copy._warned = self._history, probe, True
            return copy

        return watcher.double(self, double)(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"stridewise.jit({self.function!r})"

    def _nested_key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """It only spreads the variants, which guard their own layouts."""
        values = _leaves_of(args, kwargs)
        shapes = [x.shape for x in values if is_cupy(x) or (is_tensor(x) and not x.is_nested)]
        return len(args), *kwargs, runtime().signature(*values), *shapes

    def _form(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Form:
        return Form(len(args), bool(kwargs), not kwargs and self._signature(*args) is not None)

    @exclusive
    def compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TracedCompilation:
        """Trace and plan for a call, without running it. Raises Refusal."""

        def run(library: Callable[[Session], Library]) -> Trace:
            return trace(self.function, args, kwargs, library, self._history, self._outputs)

        values, products = _leaves_of(args, kwargs), self._products
        if any(map(is_foreign, values)):
            self._signature = _no_signature()
        if any(map(is_tensor, values)):
            from stridewise.pytorch.jit import compile_call  # Only those who pass tensors pay for PyTorch.

            return compile_call(self.function, lambda library: run(library.join), self.options, products)
        traced, arrays = trace_arrays(run, values, products)
        try:
            return compile_trace(traced, self.options, arrays)
        except Untraceable as error:
            raise Refusal(str(error), definition_of(self.function), traced.script) from error

    def _specialise(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._signature is not _no_signature():
            self._signature = runtime().signature
        if traps_errors():
            return PLAIN
        if len(known := self._variants.get(key, ())) >= MAX_VARIANTS:
            self.fall_back(
                f"{definition_of(self.function)}: it has been traced for {MAX_VARIANTS} different values"
            )
            return PLAIN
        try:
            entry = self._new_entry(key, known, args, kwargs)
        except Refusal as refusal:
            reason, script, raised = str(refusal), refusal.script, refusal.raised
        else:
            result = entry(args, kwargs)
            return PLAIN if result is MISS else result
        result = self.function(*args, **kwargs) if raised else PLAIN  # A mistake of the caller's raises here.
        self.fall_back(reason)
        form = self._form(args, kwargs)
        self._remember(key if form.flat else self._nested_key(args, kwargs), plain_entry(script, form))
        return result

    @exclusive
    def _new_entry(self, key: Any, known: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        if self._variants.get(key, ()) is not known:  # Another thread has compiled while this one waited.
            return lambda args, kwargs: self(*args, **kwargs)
        return self.install(self.compile(args, kwargs), args, kwargs)

    def install(self, compilation: TracedCompilation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        """Link a compilation, and use it for the calls that are like this one."""
        traced, form = compilation.trace, self._form(args, kwargs)
        key = self._signature(*args) if form.flat else self._nested_key(args, kwargs)
        script = traced.script

        def deviated() -> None:
            self.fall_back(
                f"{definition_of(self.function)}: the shape of a library call's result depends on the data"
            )
            self._remember(key, plain_entry(script, form))

        explanation = self.explanation(compilation)
        if self._probe:
            link = functools.partial(compilation.link, len(script.inputs), probe=self._probe(explanation))
            compilation = replace(compilation, runner=link)
        else:
            self._note_cause(key, Assumptions.of(script), args, kwargs)
            text.log(explanation)
        entry = compiled_entry(compilation, form, deviated)
        traced.forget_examples()
        self._remember(key, entry)
        return entry

    def explanation(self, compilation: TracedCompilation) -> Explanation:
        return Explanation(name_of(self.function), compilation, compilation.trace.script.labels)

    def _note_cause(self, key: Any, new: Assumptions, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._traces += 1
        if old := self._assumptions.get(key, self._latest):
            cause = old.broken_by(new, args, kwargs)
            self._note(f"{name_of(self.function)} was compiled again ({self._traces} times in all): {cause}")
        self._assumptions[key] = self._latest = new

    def _note(self, note: str) -> None:
        if not self._probe and note not in self._notes:
            self._notes.append(note)
            text.LOG.info("%s", note)

    def _remember(self, key: Any, entry: Entry) -> None:
        self._recent = _miss
        self._variants[key] = (entry, *self._variants.get(key, ()))
        if len(self._variants) > MAX_LAYOUTS:
            oldest, *_ = self._variants
            self._variants.pop(oldest, None)
            self._assumptions.pop(oldest, None)

    def fall_back(self, reason: str) -> None:
        """Say, once, that the function runs plainly; or refuse to, if strict."""
        name = getattr(self, "__name__", "the function")
        if self.options.strict:
            raise StridewiseError(
                f"{reason}, so {name} can't be compiled, which strict=True expects. Move that part out of "
                "the function, or leave strict out to run it uncompiled."
            ) from None
        self._note(f"{name} ran uncompiled: {reason}")
        if not self._warned:
            self._warned = True
            frame, level = sys._getframe(), 1
            while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "stridewise":
                frame, level = frame.f_back, level + 1
            warnings.warn(f"{reason}, so {name} runs uncompiled", FallbackWarning, stacklevel=level)


def _leaves_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    try:
        return leaves((args, kwargs))
    except RecursionError:  # A container holds itself.
        return []


@functools.cache
def _no_signature() -> Callable[..., Any]:
    """The native signature knows only NumPy's layouts, so other calls take the way of nested arguments.
    Given a tuple first, it answers None sooner than Python could."""
    return functools.partial(runtime().signature, ())


def _miss(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return MISS
