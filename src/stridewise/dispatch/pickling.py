"""Pickles a decorated function as a plain one would be: by name, unless the pickler sends it by value.

cloudpickle does that for `__main__`, which a remote worker can't import. An object can't ask which pickler
is at work, so it hands over plain functions that stand for it, and lets the pickler choose for those.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


class PicklesAsFunction:
    """A callable that has its function's `__module__` and `__qualname__`."""

    def made_from(self, *args: Any) -> None:
        """Note the arguments of `__init__`."""
        # The tag holds nothing, so that a copy exists before its function, which may refer back to it.
        self._tag: Callable[[], None] = lambda: None
        self._arguments: Callable[[], tuple[Any, ...]] = lambda: args
        for name in ("_tag", "_arguments"):
            stand_in = getattr(self, name)
            stand_in.__module__ = self.__module__
            stand_in.__qualname__ = f"{getattr(self, '__qualname__', '')}.{name}"

    def __reduce__(self) -> tuple[Any, ...]:
        if _owner(self._tag):
            return _found_or_blank, (self._tag, type(self)), self._arguments
        return type(self), self._arguments()

    def __setstate__(self, arguments: Callable[[], tuple[Any, ...]]) -> None:
        if not vars(self):
            type(self).__init__(self, *arguments())


def _owner(tag: Callable[[], None]) -> Any:
    """The object that has this very tag, if the tag's name finds it."""
    found: Any = sys.modules.get(tag.__module__)
    for name in tag.__qualname__.split(".")[:-1]:
        found = getattr(found, name, None)
    return found if getattr(found, "_tag", None) is tag else None


def _found_or_blank(tag: Callable[[], None], kind: type) -> Any:
    return _owner(tag) or object.__new__(kind)
