"""What traced code holds in place of outside objects. A proxy guards reads and refuses writes."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from stridewise.errors import Untraceable


class Source(NamedTuple):
    """An outside value, the script variable that holds it on each call, and its name for people."""

    value: Any
    variable: str
    label: str


class Resolver(Protocol):
    def attribute(self, proxy: Proxy, name: str) -> Any: ...
    def assign(self, proxy: Proxy, name: str, value: Any) -> None: ...
    def special_method(self, proxy: Proxy, name: str, /, *args: Any, **kwargs: Any) -> Any: ...


class Proxy:
    """An outside object, function, class or module."""

    __slots__ = ("__proxy__",)

    def __init__(self, resolver: Resolver, source: Source) -> None:
        object.__setattr__(self, "__proxy__", (resolver, source))

    def __getattribute__(self, name: str) -> Any:
        return class_of(self) if name == "__class__" else _resolver(self).attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _resolver(self).assign(self, name, value)

    def __delattr__(self, name: str) -> NoReturn:
        raise Untraceable(f"it deletes {source_of(self).label}.{name}")


class Instance(Proxy):
    """An object that traced code made, and so may change. Its source is its class."""


def _resolver(proxy: Proxy) -> Resolver:
    resolver: Resolver = object.__getattribute__(proxy, "__proxy__")[0]
    return resolver


def source_of(proxy: Proxy) -> Source:
    source: Source = object.__getattribute__(proxy, "__proxy__")[1]
    return source


def class_of(proxy: Proxy) -> Any:
    value = source_of(proxy).value
    return value if type(proxy) is Instance else type(value)


def fields_of(instance: Instance) -> dict[str, Any]:
    """They are the stand-in's own attributes, which is where `object.__setattr__` puts them too."""
    fields: dict[str, Any] = object.__getattribute__(instance, "__dict__")
    return fields


def _special_method(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: _resolver(self).special_method(self, name, *args, **kwargs)


_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
IN_PLACE = frozenset(f"__i{name}__" for name in _OPERATORS.split())
_PROTOCOLS = (
    "call bool len iter next reversed contains getitem setitem delitem enter exit hash repr str format "
    "eq ne lt le gt ge neg pos abs invert int float complex index round"
)
for _name in [*_PROTOCOLS.split(), *(side + name for name in _OPERATORS.split() for side in ("", "r", "i"))]:
    setattr(Proxy, f"__{_name}__", _special_method(f"__{_name}__"))


class TypeStandIn:
    """A builtin type whose call must see traced values. Otherwise it acts as the type."""

    def __init__(self, original: type, call: Callable[..., Any]) -> None:
        self.original, self.call, self.dtype = original, call, np.dtype(original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(other == self.original)

    def __hash__(self) -> int:
        return hash(self.original)

    def __or__(self, other: Any) -> Any:
        return self.original | (other.original if type(other) is TypeStandIn else other)

    __ror__ = __or__


class Globals(dict[str, Any]):
    """The globals of a traced copy. Each name is fetched when the code first asks for it."""

    def __init__(
        self, original: dict[str, Any], fetch: Callable[..., Any], builtins: dict[str, Any], of_user: bool
    ) -> None:
        super().__init__(__builtins__=builtins)
        self.original, self.fetch, self.of_user = original, fetch, of_user

    def __missing__(self, name: str) -> Any:
        self[name] = value = self.fetch(self.original, name)
        return value


def is_traced_code(frame: FrameType) -> bool:
    """Whether a frame runs a copy of the user's or the library's code, rather than our own."""
    return type(frame.f_globals) is Globals
