"""A function compiled ahead of its calls, for one layout of its arguments, in which axes may be dynamic."""

from __future__ import annotations

import abc
import mmap
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stridewise.codegen import machine
from stridewise.dispatch.arguments import Arguments
from stridewise.dispatch.blanks import MAX_TRACES, Attempt, Blueprint, with_blanks
from stridewise.dispatch.cases import Case
from stridewise.dispatch.entry import MISS, PLAIN, traps_errors
from stridewise.dispatch.jitted import Jitted
from stridewise.dispatch.libraries import NUMPY, is_foreign
from stridewise.errors import StridewiseError
from stridewise.explanation.parts import Explanation, Kernel, name_of
from stridewise.explanation.text import Report, report
from stridewise.explanation.watch import WATCHERS
from stridewise.frontend.capture.outside import History
from stridewise.frontend.capture.session import Refusal, Trace, definition_of
from stridewise.frontend.capture.trees import leaves, map_leaves, replace_leaves
from stridewise.frontend.numpy.geometry import Blank, Placeholder
from stridewise.frontend.products import Products
from stridewise.ir.layout import Layout, TensorSpec
from stridewise.options import Options
from stridewise.runtime.kernels import llvm_text
from stridewise.runtime.native import runtime
from stridewise.schedule.build import Launch

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # mmap names this flag only from Python 3.13.
_NO_KEYWORDS: dict[str, Any] = {}


class Program(abc.ABC):
    """Call it as the function. `kernels` has a record for each generated kernel, in the order they run."""

    _name: str
    _explanation: Explanation | None = None  # Of the plan for typical sizes.
    _refusal = ""  # Why there is none.

    @abc.abstractmethod
    def __call__(self, *args: Any) -> Any: ...

    @abc.abstractmethod
    def _exported(self, products: Products) -> Trace:
        """The trace for typical sizes, made on blanks. No plan has added a guard to it."""

    @property
    def kernels(self) -> list[Kernel]:
        return self._explanation.kernels if self._explanation else []

    def source(self, language: str) -> str:
        """The text of the kernels, as "llvm" or "asm"."""
        if language not in ("llvm", "asm"):
            raise StridewiseError(f'expected "llvm" or "asm", found {language!r}')
        if self._explanation is None:
            return ""
        parts, target = self._explanation.parts, self._explanation.compilation.target
        text = llvm_text({x.name: x.work.schedule for x in parts if isinstance(x.work, Launch)}, target)
        return text if language == "llvm" else machine.assembly(text, target)

    def explain(self) -> Report:
        if self._explanation is None:
            return Report(f"{self._name} runs uncompiled: {self._refusal}")
        return report(self._explanation)


class _FromFunction(Program):
    """A program that has its function, so it can trace that again, or run it plainly."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        options: Options,
        outputs: Sequence[TensorSpec] | None,
    ) -> None:
        for number, spec in enumerate(outputs or ()):
            if not isinstance(spec, TensorSpec):
                raise StridewiseError(f"expected a TensorSpec for output {number}, found {spec!r}")
            spec.require_writable(f"output {number}")
        products, arguments = Products.of(options, ahead_of_time=True), Arguments.of(args)
        self._function = Jitted(function, options, outputs, products)
        self._outputs, self._name = outputs, name_of(function)
        blanks = with_blanks(args, list(map(Blank, arguments.layouts)))
        self._blueprint = Blueprint(self._function.function, blanks, arguments, outputs, products)
        self._compile(args)
        self._blueprint.release()

    @abc.abstractmethod
    def _compile(self, args: Sequence[Any]) -> None: ...

    def _refuse(self, refusal: Refusal) -> None:
        if error := self._blueprint.error(refusal):
            raise error from None
        if self._outputs is not None:
            raise StridewiseError(f"{refusal}, so the layouts in outputs= can't be had") from None
        self._function.fall_back(str(refusal))
        self._refusal = str(refusal)

    def _exported(self, products: Products) -> Trace:
        outcome = replace(self._blueprint, products=products, history=History()).principal().outcome
        if isinstance(outcome, Refusal):
            raise StridewiseError(f"{outcome}, so {self._name} has no graph")
        return outcome


class _Static(_FromFunction):
    """A jitted function that takes only one layout."""

    def _compile(self, args: Sequence[Any]) -> None:
        self._accepted = b""
        examples = replace_leaves(
            args, lambda x: isinstance(x, TensorSpec), lambda x: _zeros(x.layout, Placeholder)
        )
        try:
            compilation = self._function.compile(examples, {})
        except Refusal as refusal:
            self._refuse(refusal)
            return
        self._explanation = self._function.explanation(compilation)
        if not compilation.placement.obstacle:
            self._function.install(compilation, examples, {})
        compilation.trace.forget_examples()

    def __call__(self, *args: Any) -> Any:
        signature = runtime().signature(*args)
        if signature != self._accepted:
            self._blueprint.arguments.sizes_in(args, self._name)
            self._accepted = b"" if not signature or any(map(is_foreign, args)) else signature
        result = self._function(*args)
        return _laid_out(result, self._outputs) if self._outputs else result


class _OfCases(Program):
    """Each case is a trace on blanks. A call runs the first that serves it."""

    _cases: tuple[Case, ...] = ()

    def __call__(self, *args: Any) -> Any:
        for case in self._cases:
            result = (case.watched_entry() if WATCHERS else case.entry)(args, _NO_KEYWORDS)
            if result is not MISS:
                break
        else:
            result = self._missed(args)
        return self._plainly(args) if result is PLAIN else result

    @abc.abstractmethod
    def _missed(self, args: tuple[Any, ...]) -> Any: ...

    def _plainly(self, args: tuple[Any, ...]) -> Any:
        raise NotImplementedError


class _Dynamic(_OfCases, _FromFunction):
    def _compile(self, args: Sequence[Any]) -> None:
        principal = self._blueprint.principal()
        self._refused: list[Attempt] = []
        if isinstance(principal.outcome, Refusal):
            self._refuse(principal.outcome)
        else:
            case = self._case(principal.outcome, len(args))
            self._cases, self._explanation = (case,), case.explanation(principal.sizes, NUMPY)

    def _case(self, trace: Trace, arity: int) -> Case:
        trace.forget_examples()
        return Case(self._name, trace, arity, self._function.options, has_function=True)

    def _missed(self, args: tuple[Any, ...]) -> Any:
        sizes = self._blueprint.arguments.sizes_in(args, self._name)
        if self._refusal or traps_errors() or any(each.serves(sizes, lambda: args) for each in self._refused):
            return PLAIN
        if len(self._cases) + len(self._refused) >= MAX_TRACES:
            self._function.fall_back(f"{definition_of(self._blueprint.function)}: it has {MAX_TRACES} traces")
            return PLAIN
        for overlap in (False, True):
            attempt = replace(self._blueprint, args=args).attempt(sizes, overlap)
            if isinstance(refusal := attempt.outcome, Refusal):
                result = (
                    self._plainly(args) if refusal.raised else PLAIN
                )  # The function's own error is raised.
                self._function.fall_back(str(refusal))
                self._refused += (
                    [] if overlap else [replace(attempt, outcome=Refusal(str(refusal), None, refusal.script))]
                )
                return result
            case = self._case(refusal, len(args))
            if (result := case.watched_entry()(args, _NO_KEYWORDS)) is not MISS:
                self._cases += (case,)
                return result
        return PLAIN

    def _plainly(self, args: tuple[Any, ...]) -> Any:
        result = self._blueprint.function(*args)
        return _laid_out(result, self._outputs) if self._outputs else result


def compile_program(
    function: Callable[..., Any], args: Sequence[Any], options: Options, outputs: Sequence[TensorSpec] | None
) -> Program:
    is_dynamic = any(isinstance(leaf, TensorSpec) and leaf.is_dynamic for leaf in leaves(args))
    return (_Dynamic if is_dynamic else _Static)(function, args, options, outputs)


def _zeros(layout: Layout, memory: type[mmap.mmap] = mmap.mmap) -> np.ndarray[Any, Any]:
    """An array that costs no memory until it is written."""
    pages = memory(-1, layout.span + 1, mmap.MAP_PRIVATE | mmap.MAP_ANON | _NO_RESERVE)
    start = -layout.address().low if layout.span else 0
    return np.ndarray(layout.shape, layout.dtype.numpy, pages, start, layout.strides)


def _laid_out(result: Any, outputs: Sequence[TensorSpec]) -> Any:
    """The result, with the layouts that were asked for even if this call had to run plainly."""
    arrays = [leaf for leaf in leaves(result) if isinstance(leaf, (np.ndarray, np.generic))]
    if len(arrays) != len(outputs) or all(map(_lies_as, arrays, outputs)):
        return result
    specs = iter(outputs)

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, (np.ndarray, np.generic)) or _lies_as(leaf, spec := next(specs)):
            return leaf
        home = _zeros(spec.layout_at(leaf.shape))
        home[...] = leaf
        return home

    return map_leaves(moved, result)


def _lies_as(array: Any, spec: TensorSpec) -> bool:
    return (
        not array.ndim
        or array.ndim != len(spec.shape)
        or array.strides == spec.layout_at(array.shape).strides
    )
