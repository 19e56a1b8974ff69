"""What traced code gets when it names a function or type of Python's, or of the array library's."""

from __future__ import annotations

import abc
import copy
import functools
import operator
import sys
import typing
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from stridewise.errors import Untraceable
from stridewise.frontend.capture.objects import Objects, Super
from stridewise.frontend.capture.proxies import Instance, Proxy, TypeStandIn
from stridewise.frontend.capture.purity import is_immutable, is_pure
from stridewise.frontend.capture.script import Symbol, is_size
from stridewise.frontend.capture.trees import leaves, map_leaves

_MAX_CHOICES = 64  # The `max` of a longer array is better left to Python than unrolled.
_ORDINARY_CHECKS: tuple[Any, ...] = (type.__instancecheck__, abc.ABCMeta.__instancecheck__)


class StandIns:
    def __init__(self, objects: Objects) -> None:
        self.objects, self.outside = objects, objects.outside
        self._made: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any | None:
        """The same object each time. None for a value that is no known function or type."""
        if id(value) not in self._made:
            self._made[id(value)] = value, self._make(value)
        return self._made[id(value)][1]

    def _make(self, value: Any) -> Any | None:
        if is_pure(value) and id(value) not in _METHODS:
            return value
        if method := _METHODS.get(id(value)):
            call = functools.partial(method, self, value)
            return TypeStandIn(value, call) if isinstance(value, type) and value is not super else call
        if type(value) is BuiltinFunctionType and value.__module__ in ("math", "cmath"):
            return functools.partial(self._on_numbers, value)
        return None if type(value) is ModuleType else self.outside.library.stand_in(value)

    def _on_numbers(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not kwargs and any(map(self.outside.library.is_traced, args)):
            return self.outside.library.python_function(function, *args)
        if kwargs or not all(type(leaf) is Symbol or is_immutable(leaf) for leaf in args):
            return function(*args, **kwargs)
        return self.outside.script.derive(function, *args)

    def _extreme(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        library = self.outside.library
        if kwargs or not args or (len(args) == 1 and operator.length_hint(args[0]) > _MAX_CHOICES):
            return function(*args, **kwargs)
        items = tuple(args[0]) if len(args) == 1 else args
        if len(items) < 2:
            return function(items)
        if not any(map(library.is_traced, items)):
            return self._on_numbers(function, *items)
        beats = operator.gt if function is max else operator.lt
        return functools.reduce(lambda best, item: library.choose(beats(item, best), item, best), items)

    def _len(self, _: Any, value: Any) -> Any:
        """The builtin would insist on a real int, which a dynamic axis does not have."""
        is_array = self.outside.library.is_traced(value) and hasattr(type(value), "__len__")
        return value.__len__() if is_array else len(value)

    def _index(self, _: Any, value: Any) -> Any:
        return self.outside.script.derive(int, value) if is_size(value) else operator.index(value)

    def _class_of(self, value: Any) -> type:
        if self.outside.library.is_traced(value):
            return self.outside.library.type_of(value)
        return type(value.original) if type(value) is TypeStandIn else value.__class__

    def _type(self, _: Any, value: Any) -> Any:
        kind = self._class_of(value)
        if type(value) is not Proxy and kind.__module__.startswith("stridewise"):
            raise Untraceable("it asks for the type of a function or class")
        return self.objects.admit_class(kind)

    def _real_class(self, kind: Any) -> Any:
        if type(kind) is not Proxy:
            return kind.original if type(kind) is TypeStandIn else kind
        real = self.objects.pinned(kind)
        if type(real).__module__ == "typing" and not typing.get_args(real):
            real = typing.get_origin(real) or real
        if type(real).__instancecheck__ not in _ORDINARY_CHECKS:
            raise Untraceable(f"it tests for {real}, which has its own idea of an instance")
        return real

    def _issubclass(self, _: Any, kind: Any, kinds: Any) -> bool:
        return issubclass(self._real_class(kind), map_leaves(self._real_class, kinds))

    def _isinstance(self, _: Any, value: Any, kinds: Any) -> bool:
        """The builtin would find a proxy iterable, callable and all else that its own class allows."""
        return self._issubclass(_, self._class_of(value), kinds)

    def _callable(self, _: Any, value: Any) -> bool:
        return issubclass(self._class_of(value), Callable)  # type: ignore[arg-type]

    def _super(self, _: Any, *args: Any) -> Super:
        if not args:
            frame = sys._getframe(1)
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        if len(args) != 2 or type(args[1]) not in (Proxy, Instance):
            raise Untraceable("it calls super() on something other than an object of a class of its own")
        return Super(self.objects, self._real_class(args[0]), args[1])

    def _copy(self, function: Callable[[Any], Any], value: Any) -> Any:
        for leaf in leaves(value):
            if not (self.outside.library.is_traced(leaf) or is_immutable(leaf)):
                raise Untraceable(f"it copies a {leaf.__class__.__name__}")
        return function(value)


_METHODS: dict[int, Callable[..., Any]] = {
    **dict.fromkeys(map(id, (bool, int, float)), StandIns._on_numbers),
    **dict.fromkeys(map(id, (min, max)), StandIns._extreme),
    **dict.fromkeys(map(id, (copy.copy, copy.deepcopy)), StandIns._copy),
    id(len): StandIns._len,
    id(operator.index): StandIns._index,
    id(type): StandIns._type,
    id(isinstance): StandIns._isinstance,
    id(issubclass): StandIns._issubclass,
    id(callable): StandIns._callable,
    id(super): StandIns._super,
}
