"""Copies of the user's functions, whose globals, cells and defaults come through `Outside`."""

from __future__ import annotations

import builtins
import functools
import sys
from collections import defaultdict
from types import CellType, FunctionType
from typing import Any

from stridewise.errors import Untraceable
from stridewise.frontend.capture import bytecode
from stridewise.frontend.capture.outside import Outside
from stridewise.frontend.capture.proxies import Globals, Source
from stridewise.frontend.capture.purity import is_immutable
from stridewise.frontend.capture.script import pinned
from stridewise.frontend.capture.trees import map_leaves
from stridewise.ir.graph import Origin

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "scipy"}  # A message names the line that called into these.


class Functions:
    def __init__(self, outside: Outside) -> None:
        self.outside, self.script = outside, outside.script
        self.refused_at: Origin | None = None
        self.handles_errors = False
        self._copies: dict[int, FunctionType] = {}
        self._cache_keys: dict[int, set[str]] = defaultdict(set)

    def copy(self, source: Source) -> FunctionType:
        if id(source.value) not in self._copies:
            self._copies[id(source.value)] = self._copy(source)
        return self._copies[id(source.value)]

    def _copy(self, source: Source) -> FunctionType:
        function, variable, label = source
        outside, script, original = self.outside, self.script, function.__code__
        # A function is known by its code, so that a lambda made afresh for each call is no new function.
        script.require_same(f"{variable}.__code__", original, label)
        if variable not in script.constants:
            script.require_same(f"{variable}.__globals__", function.__globals__, label)
        code, findings = bytecode.prepare(original, original.co_filename)
        of_user = function.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES
        if findings.refusal:
            reason, line = findings.refusal
            self.refused_at = line if of_user else None
            raise Untraceable(reason)
        outside.compares_identity |= findings.compares_identity
        self.handles_errors |= findings.handles_errors
        cells = []
        for k, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            holder = script.constant(cell) if variable in script.constants else f"{variable}.__closure__[{k}]"
            cells.append(CellType(outside.part(cell.cell_contents, f"{holder}.cell_contents", name)))
        importer = functools.partial(self._import, function.__globals__)
        namespace = Globals(function.__globals__, self._global_or_builtin, {"__import__": importer}, of_user)
        copy = FunctionType(code, namespace, None, None, tuple(cells))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):  # Defaults that are added later can't matter to a call that works.
                setattr(copy, name, outside.field(source, name))
        return copy

    def cached_call(self, source: Source, /, *args: Any, **kwargs: Any) -> Any:
        """The script asks an `lru_cache` again on each call, so the trace sees whatever it holds by then.

        It asks before the kernels run, and again after a guard fails. The function behind the cache can't
        tell, so long as no array has changed yet and every repeat is a hit.
        """
        (cache, variable, label), script = source, self.script
        args, kwargs = map_leaves(pinned, (args, kwargs))
        key = args, *kwargs.items()
        if not is_immutable(key):
            raise Untraceable(f"it passes a mutable value to the cache {label}")
        if self.outside.library.has_written():
            raise Untraceable(f"it calls the cache {label} after changing an array; call that first")
        script.require_same(variable, cache, label)
        keys, room = self._cache_keys[id(cache)], cache.cache_parameters()["maxsize"]
        keys.add(repr(key))
        if room is not None and len(keys) > room:
            raise Untraceable(f"it asks the cache {label} for more values than that keeps")
        expression = f"{variable}(*{script.constant(args)}, **{script.constant(kwargs)})"
        return self.outside.part(cache(*args, **kwargs), expression, f"{label}{args}")

    def global_name(self, namespace: dict[str, Any], name: str, label: str) -> Any:
        script = self.script
        return self.outside.part(
            namespace[name], f"{script.constant(namespace)}[{script.spell(name)}]", label
        )

    def _global_or_builtin(self, namespace: dict[str, Any], name: str) -> Any:
        if name in namespace:
            return self.global_name(namespace, name, name)
        self.script.require(f"{self.script.spell(name)} not in {self.script.constant(namespace)}", name)
        return self.global_name(vars(builtins), name, name)

    def _import(self, namespace: dict[str, Any], name: str, _: Any, __: Any, names: Any, level: int) -> Any:
        if level or name not in sys.modules:
            raise Untraceable(f"it imports {name}")
        return self.outside.fixed(__import__(name, namespace, None, names), name)
