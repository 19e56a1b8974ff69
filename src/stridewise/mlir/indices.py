"""Symbolic sizes and index maps, as arithmetic on `index` values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stridewise.ir.index import Atom, Index, Quotient
from stridewise.ir.sizes import Size, Symbols, is_static
from stridewise.mlir.text import Block, listed

Extent = int | str
"""An int, a symbolic Size, or the name of an `index` value."""

_FUNCTIONS: dict[Any, str] = {operator.floordiv: "floordivsi", min: "minsi", max: "maxsi"}


def _fold(block: Block, op: str, values: Iterable[str]) -> str:
    hint = "size" if block is block.top else ""
    return functools.reduce(lambda a, b: block.let(f"arith.{op} {a}, {b} : index", hint), values)


def _sum(block: Block, terms: Sequence[tuple[int, list[str]]]) -> str:
    """Each term is a number times some values."""
    sides: tuple[list[str], list[str]] = [], []
    for factor, values in terms:
        scale = [block.constant(abs(factor))] if abs(factor) != 1 or not values else []
        sides[factor < 0].append(_fold(block, "muli", [*values, *scale]))
    return _fold(block, "subi", [_fold(block, "addi", sides[0] or [block.constant(0)]), *sides[1]])


def size(block: Block, value: Any) -> str:
    """The name of an Extent. Sizes are computed in the function's body, where every region sees them."""
    if type(value) is not Size:
        return value if isinstance(value, str) else block.constant(value)
    terms = sorted(value.terms.items(), reverse=True)
    return _sum(block.top, [(f, [_symbol(block, value.symbols, name) for name in m]) for m, f in terms])


def _symbol(block: Block, symbols: Symbols, name: str) -> str:
    if name not in block.sizes:
        function, args = symbols.definitions[name]
        block.sizes[name] = _fold(block.top, _FUNCTIONS[function], [size(block, arg) for arg in args])
    return block.sizes[name]


def mixed(block: Block, values: Iterable[Extent]) -> str:
    """A list in which static numbers stand as they are."""
    return listed(value if is_static(value) else size(block, value) for value in values)


def evaluate(block: Block, index: Index, variable: Callable[[Atom], str]) -> str:
    """`variable` names the index's axes and lookups."""

    def named(atom: Atom) -> str:
        if not isinstance(atom, Quotient):
            return variable(atom)
        return _fold(
            block, "floordivsi", [evaluate(block, atom.numerator, variable), size(block, atom.divisor)]
        )

    terms = [*((factor, [named(atom)]) for atom, factor in index.terms.items()), (index.constant, [])]
    return _sum(block, [(f, xs) if is_static(f) else (1, [*xs, size(block, f)]) for f, xs in terms if f != 0])
