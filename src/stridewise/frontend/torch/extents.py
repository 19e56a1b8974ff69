"""PyTorch's symbolic sizes as our own: each SymPy expression is converted once, for one call's inputs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from stridewise.frontend.torch.listing import DTYPES, Extent, Listing, Meta
from stridewise.frontend.torch.rules import Unsupported
from stridewise.frontend.torch.values import Storage
from stridewise.ir import sizes
from stridewise.ir.layout import Layout

_Found = TypeVar("_Found")

Measure = Callable[[Sequence[Any]], int]
"""Reads a number off the inputs."""

_SIZE_FUNCTIONS: dict[str, Callable[..., int]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": lambda base, exponent: math.prod([base] * exponent),
    "PowByNatural": lambda base, exponent: math.prod([base] * exponent),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": lambda *items: functools.reduce(sizes.maximum, items),
    "Min": lambda *items: functools.reduce(sizes.minimum, items),
}


class Extents:
    def __init__(self, listing: Listing, inputs: Sequence[Any]) -> None:
        self.symbols, self._inputs = sizes.Symbols(), inputs
        self.measures: list[Measure] = []
        self.assumptions: list[Callable[[Sequence[Any]], bool]] = []
        self._layouts: dict[Meta, Layout] = {}
        self._sizes = {symbol: self._symbol(*source) for symbol, source in listing.symbols.items()}

    def _symbol(self, slot: int, method: str | None = None, axis: int = 0) -> int:
        def measure(inputs: Sequence[Any]) -> int:
            return getattr(inputs[slot], method)(axis) if method else inputs[slot]  # type: ignore[no-any-return]

        hint, measures = measure(self._inputs), self.measures
        if hint < 2:
            return self.assume(measure)
        if method:
            measures.append(measure)
        return self.symbols.new(len(self._inputs) + len(measures) - 1 if method else slot, hint)

    def assume(self, measure: Callable[[Sequence[Any]], _Found]) -> _Found:
        """Specialise on something about the inputs that nobody else guards."""
        found = measure(self._inputs)
        self.assumptions.append(lambda inputs: measure(inputs) == found)
        return found

    def size(self, extent: Extent) -> int:
        if type(extent) is int or extent.is_Integer:
            return int(extent)
        if extent not in self._sizes:
            self._sizes[extent] = self._convert(extent)
        return self._sizes[extent]

    def _convert(self, expression: Extent) -> int:
        function = _SIZE_FUNCTIONS.get(type(expression).__name__)
        if function and all(arg.is_integer for arg in expression.args):
            return function(*map(self.size, expression.args))
        symbols = sorted(expression.free_symbols, key=str)
        if not all(symbol in self._sizes for symbol in symbols):
            raise Unsupported

        @functools.lru_cache(maxsize=256)
        def evaluate(*numbers: int) -> int:
            return int(expression.subs(dict(zip(symbols, numbers, strict=True))))

        return sizes.call(evaluate, *map(self.size, symbols))  # type: ignore[no-any-return]

    def layout(self, meta: Meta, storage: Storage | None = None) -> Layout:
        """The layout of a new tensor, or of a view of `storage`."""
        if not (layout := self._layouts.get(meta)):
            dtype = DTYPES[meta.dtype]
            strides = tuple([self.size(stride) * dtype.size for stride in meta.strides])
            layout = self._layouts[meta] = Layout(dtype, tuple(map(self.size, meta.shape)), strides)
        if storage is None or meta.offset == storage.offset:
            return layout
        return replace(layout, offset=self.size(meta.offset - storage.offset) * layout.dtype.size)
