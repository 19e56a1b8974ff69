"""The arrays that a program takes: their layouts, in which a symbol stands for each dynamic size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stridewise.dispatch.libraries import is_array, layout_of
from stridewise.errors import LayoutError
from stridewise.frontend.capture.trees import leaves
from stridewise.frontend.numpy.geometry import significant_strides
from stridewise.ir.graph import Alias
from stridewise.ir.layout import TensorSpec
from stridewise.ir.sizes import Binding, Symbols, is_static

Sizes = tuple[int, ...]
"""One number for each symbol: x0, x1..."""


@dataclass(frozen=True)
class Arguments:
    """Arrays are numbered as `leaves` finds them. A dynamic extent is always a lone symbol."""

    layouts: tuple[Alias, ...]
    symbols: Symbols

    @staticmethod
    def of(args: Sequence[Any]) -> Arguments:
        """Each None in a spec gets a symbol of its own."""
        symbols, layouts = Symbols(are_axes=True), []
        for leaf in leaves(args):
            if isinstance(leaf, TensorSpec):
                layout = leaf.layout_at(
                    [symbols.new(len(symbols.slots), 2) if n is None else n for n in leaf.shape]
                )
                layouts.append(Alias(layout.numpy_dtype, layout.shape, layout.strides, 0, True))
            elif is_array(leaf):
                layouts.append(layout_of(leaf)._replace(writeable=True))
        return Arguments(tuple(layouts), symbols)

    @property
    def count(self) -> int:
        """Of the sizes that vary."""
        return len(self.symbols.slots)

    def at(self, sizes: Sequence[int]) -> tuple[Alias, ...]:
        """The layouts for these sizes, which may be symbolic."""
        bound = Binding(self.symbols, dict(zip(self.symbols.slots, sizes, strict=True)))
        return tuple(Alias(*bound(tuple(layout))) for layout in self.layouts)

    def tied(self, number: int, other: int | None, size: int = 0) -> Arguments:
        """With one symbol fewer: symbol `number` is replaced by an `other`, or else by a fixed `size`."""
        symbols, kept = Symbols(are_axes=True), [k for k in range(self.count) if k != number]
        sizes = {old: symbols.new(new, 2) for new, old in enumerate(kept)}
        sizes[number] = size if other is None else sizes[other]
        return Arguments(self.at([sizes[k] for k in range(self.count)]), symbols)

    def _places(self) -> dict[str, tuple[int, int]]:
        """For each symbol, the first array and axis that have it as their extent."""
        places: dict[str, tuple[int, int]] = {}
        for number, layout in enumerate(self.layouts):
            for axis, extent in enumerate(layout.shape):
                if not is_static(extent):
                    places.setdefault(repr(extent), (number, axis))
        return places

    def legend(self) -> str:
        """What the symbols mean."""
        places = self._places()
        return ", ".join(
            f"{name} is axis {axis} of array {number}" for name, (number, axis) in places.items()
        )

    def sizes_in(self, args: Sequence[Any], name: str) -> Sizes:
        """The sizes of a call. Raises LayoutError unless its arrays are as expected."""
        found = [layout_of(leaf) for leaf in leaves(args) if is_array(leaf)]
        if len(found) != len(self.layouts):
            raise LayoutError(f"{name} was compiled for {len(self.layouts)} arrays, but got {len(found)}")
        places = self._places()
        known = {
            name: found[k].shape[axis] for name, (k, axis) in places.items() if axis < len(found[k].shape)
        }
        sizes = tuple(known.get(name, 2) for name in self.symbols.slots)
        for number, (wanted, expected, given) in enumerate(
            zip(self.layouts, self.at(sizes), found, strict=True)
        ):
            if not lies_as(given, expected):
                raise LayoutError(self._mismatch(f"array {number} of {name}", wanted, expected, given))
        return sizes

    def _mismatch(self, which: str, wanted: Alias, expected: Alias, given: Alias) -> str:
        if len(given.shape) != len(wanted.shape):
            expected = wanted
        remedy = "Compile for this layout too, or use stridewise.jit, which does so by itself."
        for axis, (symbol, size, found) in enumerate(
            zip(wanted.shape, expected.shape, given.shape, strict=False)
        ):
            if not is_static(symbol) and is_static(size) and size != found:
                number, other = self._places()[repr(symbol)]
                remedy = (
                    f"Its axis {axis} must be as long as axis {other} of array {number}, since the function "
                    "combines them. A dynamic axis does not broadcast: give such an axis the size 1."
                )
        return f"{which}: expected {_described(expected)}, found {_described(given)}. {remedy}"


def lies_as(given: Alias, expected: Alias) -> bool:
    """Strides count only along axes that have two elements to step between."""
    alike = (given.dtype, given.shape) == (expected.dtype, expected.shape)
    return alike and significant_strides(given) == significant_strides(expected)


def _described(layout: Alias) -> str:
    shape = tuple(n if is_static(n) else None for n in layout.shape)
    strides = [
        str(stride) if n != 1 and 0 not in shape and is_static(stride) else "any"
        for n, stride in zip(shape, layout.strides, strict=True)
    ]
    return f"{layout.dtype} of shape {shape} with byte strides ({', '.join(strides)})"
