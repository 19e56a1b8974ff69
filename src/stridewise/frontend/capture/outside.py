"""The one door through which outside values enter a trace.

`Outside.admit` takes a value and the script variable that will hold it on later calls. It guards what
the trace may come to rely on, and returns what traced code sees: the value itself if it can't
change, a tracer for an array, a Symbol for a number that varies, and otherwise a copy or a proxy.
Nothing that traced code can reach has an effect, so a trace can be abandoned at any point.
"""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from stridewise.errors import Untraceable
from stridewise.frontend.capture.library import Library
from stridewise.frontend.capture.proxies import Proxy, Resolver, Source
from stridewise.frontend.capture.purity import is_immutable, is_plain_namedtuple
from stridewise.frontend.capture.script import Script, Symbol, indistinguishable, is_number
from stridewise.frontend.capture.trees import leaves


class Wrapper:
    """A callable that a trace sees through, to its `function`."""

    function: Callable[..., Any]


class Compiled:
    """A program that is compiled already, for layouts and a target of its own."""


class History:
    """Which outside numbers, and tuples of them, have changed between the traces of one function."""

    def __init__(self, of_every_argument: bool = False) -> None:
        self.of_every_argument = of_every_argument  # Expect their ints to vary, as their floats do.
        self._first: dict[str, Any] = {}
        self._varying: set[str] = set()

    def varies(self, label: str, value: Any) -> bool:
        if type(value) is tuple:
            for k, item in enumerate(value):  # So that its items are known too, when it first changes.
                self.varies(f"{label}[{k}]", item)
        if not indistinguishable(self._first.setdefault(label, value), value):
            self._varying.add(label)
        return label in self._varying


class Outside:
    library: Library
    resolver: Resolver
    stand_in: Callable[[Any], Any | None]

    def __init__(self, script: Script, history: History) -> None:
        self.script, self.history = script, history
        self.admitted: dict[int, tuple[Source, Any]] = {}  # Mutable objects, by id.
        self.arrays: list[Source] = []
        self.compares_identity = False
        self._containers: list[tuple[Source, Any, Any]] = []  # Each with its copy, and that copy as it began.
        self._variables: dict[str, Any] = {}

    def admit(self, source: Source, argument: bool = False) -> Any:
        """The floats in an `argument` are expected to vary. Other numbers are constants until they do."""
        if source.variable not in self._variables:
            self._variables[source.variable] = self._admit(source, argument)
        return self._variables[source.variable]

    def part(self, value: Any, expression: str, label: str, argument: bool = False) -> Any:
        """Admit a value that the script finds by an expression."""
        return self.admit(Source(value, self.script.let(expression), label), argument)

    def field(self, owner: Source, name: str) -> Any:
        expression = self.script.attribute(owner.variable, name)
        return self.part(getattr(owner.value, name), expression, f"{owner.label}.{name}")

    def fixed(self, value: Any, label: str) -> Any:
        """Admit an object that is the same one on every call."""
        return self.admit(Source(value, self.script.constant(value), label))

    def _admit(self, source: Source, argument: bool) -> Any:
        value, variable, label = source
        kind, script = type(value), self.script
        if is_immutable(value):
            if not (is_number(value) or kind is tuple) or not self._varies(source, argument):
                script.require_equal(variable, value, label)
                return value
            script.require_type(variable, value, label)
            return (
                self._rebuild(source, argument) if kind is tuple else Symbol(script, variable, value, label)
            )
        if id(value) in self.admitted:
            first, stand_in = self.admitted[id(value)]
            script.require(f"{variable} is {first.variable}", label)
            return stand_in
        if self.library.is_array(value):  # The guard of its layout covers its type too.
            self.arrays.append(source)
            stand_in = self.library.admit(value, script.slot(variable, value, label))
        elif (stand_in := self.stand_in(value)) is not None:
            if kind is BuiltinFunctionType and not isinstance(value.__self__, ModuleType):
                script.require(f"{variable} == {script.constant(value)}", label)  # It is bound afresh.
            else:
                script.require_same(variable, value, label)
            return stand_in
        else:
            (script.require_same if kind is ModuleType else script.require_type)(variable, value, label)
            proxy = Proxy(self.resolver, source)
            self.admitted[id(value)] = source, proxy  # What a cycle back to the value finds.
            stand_in = proxy if (copy := self._rebuild(source, argument)) is None else copy
        self.admitted[id(value)] = source, stand_in
        return stand_in

    def _varies(self, source: Source, argument: bool) -> bool:
        has_floats = argument and any(isinstance(leaf, (float, np.floating)) for leaf in leaves(source.value))
        if has_floats or (argument and self.history.of_every_argument):
            return True
        return self.history.varies(source.label, source.value)

    def _rebuild(self, source: Source, argument: bool) -> Any:
        """A copy made of admitted parts. None if a proxy must do."""
        value, variable, label = source
        kind, script = type(value), self.script

        def item(key: Any) -> Any:
            return self.part(value[key], f"{variable}[{script.spell(key)}]", f"{label}[{key!r}]", argument)

        if kind is MethodType:
            return MethodType(self.field(source, "__func__"), self.field(source, "__self__"))
        if kind is functools.partial:
            function, args, keywords = (self.field(source, name) for name in ("func", "args", "keywords"))
            return functools.partial(function, *args, **keywords)
        if issubclass(kind, Wrapper):
            return self.field(source, "function")
        if kind is tuple or kind is list:
            script.require(f"len({variable}) == {len(value)}", label)
            copy = kind(map(item, range(len(value))))
        elif is_plain_namedtuple(kind):
            copy = kind(*map(item, range(len(value))))
        elif kind in (dict, OrderedDict, set) and is_immutable(keys := tuple(value)):
            script.require(f"(*{variable},) == {script.constant(keys)}", label)
            copy = value.copy() if kind is set else kind((key, item(key)) for key in keys)
        else:
            return None
        self._containers.append((source, copy, _contents(copy)))
        return copy

    def finish(self) -> None:
        """Refuse a trace that changed a container, and guard the identities that it could have tested."""
        for source, copy, before in self._containers:
            now = _contents(copy)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                raise Untraceable(f"it changes the {type(copy).__name__} {source.label}")
        if self.compares_identity:
            identities = [f"id({source.variable})" for source, _ in self.admitted.values()]
            distinct = f"len({{{', '.join(identities)}}}) == {len(identities)}"
            self.script.require(distinct, "which arguments are the same object")


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
