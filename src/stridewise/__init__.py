"""Stridewise: a fusion compiler for array programs."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from stridewise.dispatch.jitted import Jitted
from stridewise.errors import DeviceError, FallbackWarning, LayoutError, StridewiseError
from stridewise.ir.layout import TensorSpec
from stridewise.options import Options
from stridewise.program import Program, compile_program
from stridewise.targets.tensor_map import TensorMap

if TYPE_CHECKING:
    from stridewise.diagnostics import check, explain, profile

__all__ = [
    "DeviceError",
    "FallbackWarning",
    "LayoutError",
    "Program",
    "StridewiseError",
    "TensorMap",
    "TensorSpec",
    "check",
    "compile",
    "explain",
    "jit",
    "load",
    "profile",
]

_P = ParamSpec("_P")
_R = TypeVar("_R")


@overload
def jit(function: Callable[_P, _R], /, **options: Any) -> Jitted[_P, _R]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[_P, _R]], Jitted[_P, _R]]: ...
def jit(function: Any = None, /, **options: Any) -> Any:
    """Compile a function of arrays as it is called. The options are `target`, `emulate`, `strict`, `tma`."""
    if function is None:
        return functools.partial(Jitted, options=Options.parse(options))
    return Jitted(function, _options_for(function, options))


def compile(
    function: Callable[..., Any], /, *args: Any, outputs: Sequence[TensorSpec] | None = None, **options: Any
) -> Program:
    """Compile a plain or jitted function for these arguments, without running it.

    They go by position. A TensorSpec may stand for any array, and None in its shape for an axis of any size.
    `outputs` fixes the layouts of the array results, in order.
    """
    return compile_program(function, args, _options_for(function, options), outputs)


def load(path: str | os.PathLike[str]) -> Program:
    """The program that `Program.save` wrote. The file is executable code: load only those that you trust."""
    from stridewise.program.loaded import Loaded

    return Loaded(path)


def __getattr__(name: str) -> Any:
    if name == "nn":  # Loaded on demand, to keep `import stridewise` quick.
        return importlib.import_module("stridewise.nn")
    if name in ("check", "explain", "profile"):
        return getattr(importlib.import_module("stridewise.diagnostics"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "nn"]


def _options_for(function: Any, options: dict[str, Any]) -> Options:
    return Options.parse((asdict(function.options) if isinstance(function, Jitted) else {}) | options)
