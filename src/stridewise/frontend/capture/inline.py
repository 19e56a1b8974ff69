"""Copies of an array library's own Python functions, which trace like user code but need no guards."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

from stridewise.errors import Untraceable
from stridewise.frontend.capture.proxies import Globals
from stridewise.frontend.capture.purity import is_immutable


class Inliner:
    def __init__(self, stand_in: Callable[[Any], Any | None]) -> None:
        self._stand_in = stand_in
        self._builtins = {
            "__import__": lambda *args: self.trusted(__import__(args[0], None, None, *args[3:]))
        }

    def copy(self, function: FunctionType) -> FunctionType:
        namespace = Globals(function.__globals__, self._global, self._builtins, False)
        cells = tuple(CellType(self.trusted(cell.cell_contents)) for cell in function.__closure__ or ())
        copy = FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def _global(self, namespace: dict[str, Any], name: str) -> Any:
        return self.trusted(namespace[name] if name in namespace else vars(builtins)[name])

    def trusted(self, value: Any) -> Any:
        """What the library's code sees in place of one of its own globals."""
        if is_immutable(value):
            return value
        if (stand_in := self._stand_in(value)) is not None:
            return stand_in
        if type(value) is FunctionType:
            return self.copy(value)
        if type(value) is ModuleType:
            return _Module(self, value)
        return value


class _Module:
    def __init__(self, inliner: Inliner, module: ModuleType) -> None:
        self._inliner, self._module = inliner, module

    def __getattr__(self, name: str) -> Any:
        if self._module.__name__ == "warnings":
            raise Untraceable("NumPy warns about this call")
        return self._inliner.trusted(getattr(self._module, name))
