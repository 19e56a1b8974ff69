"""A function compiled ahead of its calls, for one layout of its arguments."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise import explain
from stridewise.codegen import machine
from stridewise.dispatch.jitted import Jitted
from stridewise.dispatch.libraries import is_foreign, is_tensor
from stridewise.errors import LayoutError, StridewiseError
from stridewise.frontend.capture.session import Refusal
from stridewise.frontend.capture.trees import leaves, map_leaves
from stridewise.frontend.products import Products
from stridewise.ir.layout import TensorSpec
from stridewise.options import Options
from stridewise.pipeline import TracedCompilation
from stridewise.runtime.kernels import llvm_text
from stridewise.runtime.native import runtime
from stridewise.schedule.build import Launch

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # mmap names this flag only from Python 3.13.


class Program:
    """Call it as the function. `kernels` has a record for each generated kernel, in the order they run."""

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
        self._function = Jitted(function, options, outputs, Products.of(options, ahead_of_time=True))
        self._outputs = outputs
        self._name = getattr(function, "__name__", "the function")
        examples = _with_examples(tuple(args))
        self._expected = _describe(examples)
        self._accepted = b""
        self._compilation: TracedCompilation | None = None
        self.kernels: list[explain.Kernel] = []
        try:
            self._compilation = self._function.compile(examples, {})
        except Refusal as refusal:
            if refusal.raised:
                raise refusal.error() from None
            if outputs is not None:
                raise StridewiseError(f"{refusal}, so the layouts in outputs= can't be had") from None
            self._function.fall_back(str(refusal))
            self._refusal = str(refusal)
            return
        self.kernels = list(explain.kernels(self._compilation).values())
        if not self._compilation.placement.obstacle:
            self._function.install(self._compilation, examples, {})
        self._compilation.trace.forget_examples()

    def __call__(self, *args: Any) -> Any:
        signature = runtime().signature(*args)
        if signature != self._accepted:
            self._check(args)
            self._accepted = b"" if not signature or any(map(is_foreign, args)) else signature
        result = self._function(*args)
        return _laid_out(result, self._outputs) if self._outputs else result

    def _check(self, args: tuple[Any, ...]) -> None:
        found = _describe(args)
        if len(found) != len(self._expected):
            raise LayoutError(
                f"{self._name} was compiled for {len(self._expected)} arrays, but got {len(found)}"
            )
        for number, (expected, given) in enumerate(zip(self._expected, found, strict=True)):
            if expected != given:
                raise LayoutError(
                    f"array {number} of {self._name}: expected {expected}, found {given}. Compile for this "
                    "layout too, or use stridewise.jit, which does so by itself."
                )

    def source(self, language: str) -> str:
        """The text of the kernels, as "llvm" or "asm"."""
        if language not in ("llvm", "asm"):
            raise StridewiseError(f'expected "llvm" or "asm", found {language!r}')
        if self._compilation is None:
            return ""
        target = self._compilation.target
        launches = [s for s in self._compilation.steps if isinstance(s, Launch)]
        text = llvm_text(
            {kernel.name: step.schedule for kernel, step in zip(self.kernels, launches, strict=True)}, target
        )
        return text if language == "llvm" else machine.assembly(text, target)

    def explain(self) -> explain.Report:
        if self._compilation is None:
            return explain.Report(f"{self._name} runs uncompiled: {self._refusal}")
        return explain.explain(self._name, self._compilation)


def _describe(args: tuple[Any, ...]) -> list[str]:
    """What a program depends on, of each array: strides only of axes with two elements to step between."""
    descriptions = []
    for array in (leaf for leaf in leaves(args) if isinstance(leaf, np.ndarray) or is_foreign(leaf)):
        shape, unit, strides = (
            tuple(array.shape),
            *(("", array.stride()) if is_tensor(array) else ("byte ", array.strides)),
        )
        spelled = [
            str(stride) if n > 1 and all(shape) else "any" for n, stride in zip(shape, strides, strict=True)
        ]
        descriptions.append(f"{array.dtype} of shape {shape} with {unit}strides ({', '.join(spelled)})")
    return descriptions


def _zeros(spec: TensorSpec) -> np.ndarray[Any, Any]:
    """An array that costs no memory until it is written."""
    layout = spec.layout
    pages = mmap.mmap(-1, layout.span + 1, mmap.MAP_PRIVATE | mmap.MAP_ANON | _NO_RESERVE)
    start = -layout.address().low if layout.span else 0
    return np.ndarray(layout.shape, layout.dtype.numpy, pages, start, layout.strides)


def _with_examples(args: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments, with an array for each spec. Those that hold no spec stay the objects they were."""
    return tuple(
        map_leaves(lambda leaf: _zeros(leaf) if isinstance(leaf, TensorSpec) else leaf, arg)
        if any(isinstance(leaf, TensorSpec) for leaf in leaves(arg))
        else arg
        for arg in args
    )


def _laid_out(result: Any, outputs: Sequence[TensorSpec]) -> Any:
    """The result, with the layouts that were asked for even if this call had to run plainly."""
    arrays = [leaf for leaf in leaves(result) if isinstance(leaf, (np.ndarray, np.generic))]
    if len(arrays) != len(outputs) or all(map(_lies_as, arrays, outputs)):
        return result
    specs = iter(outputs)

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, (np.ndarray, np.generic)) or _lies_as(leaf, spec := next(specs)):
            return leaf
        home = _zeros(spec)
        home[...] = leaf
        return home

    return map_leaves(moved, result)


def _lies_as(array: Any, spec: TensorSpec) -> bool:
    return not array.ndim or bool(array.strides == tuple(stride * array.itemsize for stride in spec.strides))
