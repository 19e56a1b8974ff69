"""Why a jitted function was traced again: which layout changed, or else which guard failed."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stridewise.explanation.text import few
from stridewise.frontend.capture.script import Script, is_number

_GUARD = re.compile(r"if not \((?P<test>(?:(?P<found>\w+) is (?P<expected>c\d+))?.*)\): return MISS")
_TRAITS: dict[str, Callable[[Any], Any]] = {
    "type": type,
    "dtype": lambda x: x.dtype,
    "shape": lambda x: tuple(x.shape),
    "strides": lambda x: x.strides if hasattr(x, "strides") else x.stride(),
    "device": lambda x: getattr(x, "device", None),
    "requires_grad": lambda x: getattr(x, "requires_grad", None),
    "writeability": lambda x: isinstance(x, np.ndarray) and not x.__array_interface__["data"][1],
}


class Assumptions(NamedTuple):
    """What one trace took for granted. It holds no array."""

    script: Script
    arrays: dict[str, tuple[Any, ...]]  # The traits of each, by its label.

    @staticmethod
    def of(script: Script) -> Assumptions:
        """Call it while the script has its examples."""
        traits = _TRAITS.values()
        arrays = [given for given in script.inputs if _is_strided(given.example)]
        return Assumptions(script, {x.label: tuple([trait(x.example) for trait in traits]) for x in arrays})

    def broken_by(self, new: Assumptions, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """What differs in a call, which `new` has just been traced for."""
        changes = [
            _change(label, self.arrays[label], now)
            for label, now in new.arrays.items()
            if self.arrays.get(label, now) != now
        ]
        if changes:
            return few(changes, 3, "; ")
        return self._failed_guard(args, kwargs) or "the number or the types of its arguments changed"

    def _failed_guard(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        script = self.script
        names = script.constants | {f"a{k}": arg for k, arg in enumerate(args)} | {"kwargs": kwargs}
        for line in script.lines:
            guard = _GUARD.fullmatch(line)
            try:
                if not guard:
                    exec(line, names)
                elif not eval(guard["test"], names):
                    return self._describe(guard, names)
            except Exception:
                return None
        return None

    def _describe(self, guard: re.Match[str], names: dict[str, Any]) -> str:
        label, variable = self.script.reasons[guard.string], guard["found"]
        if guard["test"].startswith("type("):
            return f"the type of {label} changed"
        if not variable or not all(_is_brief(names[name]) for name in guard.group("found", "expected")):
            return f"{label} changed"
        before, now = (reprlib.repr(names[name]) for name in guard.group("expected", "found"))
        derived = any(re.match(rf"{variable} = c\d+\(", line) for line in self.script.lines)
        return f"{'a value computed from ' * derived}{label} changed from {before} to {now}"


def _is_strided(value: Any) -> bool:
    has_strides = hasattr(value, "strides") or str(getattr(value, "layout", "")) == "torch.strided"
    return has_strides and not is_number(value) and not getattr(value, "is_nested", False)


def _is_brief(value: Any) -> bool:
    return value is None or is_number(value) or type(value) in (bool, str, tuple)


def _change(label: str, before: tuple[Any, ...], now: tuple[Any, ...]) -> str:
    """Only the first trait that differs, since strides follow from a dtype and a shape."""
    trait, *values = next(item for item in zip(_TRAITS, before, now, strict=True) if item[1] != item[2])
    old, new = (getattr(value, "__name__", value) for value in values)
    return f"the {trait} of {label} changed from {old} to {new}"
