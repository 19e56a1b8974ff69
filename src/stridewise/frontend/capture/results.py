"""Turns what traced code returned into an expression that makes it again from the program's outputs."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from stridewise.errors import LayoutError, Untraceable
from stridewise.frontend.capture.library import Alternatives
from stridewise.frontend.capture.objects import assemble
from stridewise.frontend.capture.outside import Outside
from stridewise.frontend.capture.proxies import Instance, fields_of
from stridewise.frontend.capture.purity import is_immutable, is_namedtuple
from stridewise.frontend.capture.script import Symbol
from stridewise.ir.layout import TensorSpec


class Results:
    """`expression` names the `traced` values r0, r1... `layouts` has one for each that has a dtype."""

    def __init__(self, outside: Outside, returned: Any, layouts: Sequence[TensorSpec] | None) -> None:
        self._script, self._library, self._layouts = outside.script, outside.library, layouts
        self._names = {id(stand_in): source.variable for source, stand_in in outside.admitted.values()}
        self._outputs: dict[int, str] = {}
        self._tensors = 0
        self.traced: list[Any] = []
        self.expression = self._spell(returned)
        if layouts is not None and len(layouts) != self._tensors:
            extra = "has no spec" if len(layouts) < self._tensors else "does not exist"
            raise LayoutError(
                f"output {min(len(layouts), self._tensors)} {extra}: expected a TensorSpec in outputs= for "
                f"each of {self._tensors} array results, found {len(layouts)}"
            )

    def _spell(self, value: Any) -> str:
        kind = type(value)
        if issubclass(kind, Alternatives):
            condition, yes, no = map(self._spell, (value.condition, value.yes, value.no))
            return f"({yes} if {condition} else {no})"
        if self._library.is_traced(value):
            return self._output(self._laid_out(value))
        if id(value) in self._names:
            return self._names[id(value)]
        if kind is Symbol or is_immutable(value):
            return self._script.spell(value)
        # Named as it is built, so that an object which is returned twice is one object.
        spelled, name = self._build(value), f"t{len(self._names)}"
        self._names[id(value)] = name
        return f"({name} := {spelled})"

    def _build(self, value: Any) -> str:
        kind, constant = type(value), self._script.constant
        if kind is tuple or kind is list or is_namedtuple(kind):
            items = "".join(f"{self._spell(item)}, " for item in value)
            return f"[{items}]" if kind is list else f"{'' if kind is tuple else constant(kind)}({items})"
        if kind is dict or kind is OrderedDict:
            items = ", ".join(f"{self._spell(key)}: {self._spell(item)}" for key, item in value.items())
            return f"{'' if kind is dict else constant(kind)}({{{items}}})"
        if kind is SimpleNamespace:
            return f"{constant(kind)}(**{self._build(vars(value))})"
        if kind is Instance:
            return f"{constant(assemble)}({constant(value.__class__)}, {self._build(fields_of(value))})"
        raise Untraceable(f"it returns a {value.__class__.__name__}")

    def _output(self, value: Any) -> str:
        if id(value) not in self._outputs:
            self._outputs[id(value)] = f"r{len(self.traced)}"
            self.traced.append(value)
        return self._outputs[id(value)]

    def _laid_out(self, value: Any) -> Any:
        if self._layouts is None or not hasattr(value, "dtype"):
            return value
        number, self._tensors = self._tensors, self._tensors + 1
        if number >= len(self._layouts):
            return value
        spec = self._layouts[number]
        dtype = getattr(value.dtype, "name", None) or str(value.dtype).removeprefix("torch.")
        shape = tuple(
            n if wanted is not None else None for n, wanted in zip(value.shape, spec.shape, strict=False)
        )
        if (spec.shape, spec.dtype, len(spec.shape)) != (shape, dtype, len(value.shape)):
            raise LayoutError(
                f"output {number}: expected {spec.dtype} of shape {spec.shape}, as outputs= says, found "
                f"{dtype} of shape {value.shape}. A spec can choose only the strides, and has None for "
                "a dynamic axis."
            )
        return self._library.rehome(value, spec)
