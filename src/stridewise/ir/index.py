"""The index algebra: integer sums of loop axes, floor quotients and looked-up values.

An `Index` is `constant + sum(coefficient * atom)`, and knows its range. There is no remainder atom:
`x % d` is `x - d * (x // d)`, so a reshape followed by its inverse cancels by plain addition:

    (x // 6) * 6 + x % 6  ==  6*q + x - 6*q  ==  x
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stridewise.ir import sizes


class Axis:
    """A loop variable that runs over `range(extent)`. Two axes are equal only if they are one object."""

    __slots__ = ("extent", "high")
    low = 0

    def __init__(self, extent: int) -> None:
        self.extent = extent
        self.high = max(extent - 1, 0)

    def __repr__(self) -> str:
        return f"axis{id(self) // 16 % 1000}<{self.extent}"


@dataclass(frozen=True, slots=True)
class Quotient:
    """`numerator // divisor`, where that does not simplify. The divisor is positive."""

    numerator: Index
    divisor: int

    @property
    def low(self) -> int:
        return self.numerator.low // self.divisor

    @property
    def high(self) -> int:
        return self.numerator.high // self.divisor


@dataclass(frozen=True, slots=True)
class Lookup:
    """An index computed from data, known to lie in `range(high + 1)`."""

    value: Hashable
    high: int
    low: int = 0


Atom = Axis | Quotient | Lookup


class Index:
    """An immutable sum of atoms. Structurally equal sums compare equal."""

    __slots__ = ("_hash", "constant", "high", "low", "terms")

    def __init__(self, terms: dict[Atom, int], constant: int = 0) -> None:
        self.terms = terms
        self.constant = low = high = constant
        for atom, coefficient in terms.items():
            least, most = (atom.low, atom.high) if coefficient > 0 else (atom.high, atom.low)
            low += coefficient * least
            high += coefficient * most
        self.low, self.high = low, high
        self._hash: int | None = None

    @staticmethod
    def of(value: Atom | int) -> Index:
        if not isinstance(value, (Axis, Quotient, Lookup)):
            return Index({}, value)
        return Index({}, value.low) if value.low == value.high else Index({value: 1})

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __repr__(self) -> str:
        return " + ".join([*(f"{factor}*{atom}" for atom, factor in self.terms.items()), str(self.constant)])

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.constant + other)
        return dot((self, other), (1, 1))

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return dot((self,), (factor,))

    def __mod__(self, divisor: int) -> Index:
        return dot((self, self // divisor), (1, -divisor))

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        rest = {atom: factor for atom, factor in self.terms.items() if not sizes.divides(divisor, factor)}
        whole = {atom: factor // divisor for atom, factor in self.terms.items() if atom not in rest}
        carry, left = divmod(self.constant, divisor)
        return Index(whole, carry) + Index(rest, left)._irregular_quotient(divisor)

    def _irregular_quotient(self, divisor: int) -> Index:
        """`self // divisor`, when the divisor divides no coefficient."""
        row = sizes.hint(self.low) // sizes.hint(divisor)
        if sizes.hint(self.high) // sizes.hint(divisor) == row and self._within(row * divisor, divisor):
            return Index({}, row)
        static = sizes.is_static((divisor, *self.terms.values()))
        for bias in (0, divisor - 1, divisor // 2) if static else ():
            # A diagonal steps by a whole number of rows and a little more, or a little less.
            steps = {atom: (factor + bias) // divisor for atom, factor in self.terms.items()}
            rows = Index({atom: step for atom, step in steps.items() if step})
            rest = self - rows * divisor
            if rest.low // divisor == rest.high // divisor:
                return rows + rest.low // divisor
        commons = {sizes.gcd(factor, divisor) for factor in self.terms.values()} - {1}
        for common in sorted(commons, key=sizes.hint, reverse=True):
            coarse = self // common
            if all(atom in self.terms for atom in coarse.terms):
                return coarse // (divisor // common)
        for atom, factor in self.terms.items():
            if factor == 1 and isinstance(atom, Quotient):
                others = self - Index({atom: 1})
                return (atom.numerator + others * atom.divisor) // (atom.divisor * divisor)
        return Index.of(Quotient(self, divisor))

    def _within(self, start: int, length: int) -> bool:
        return start <= self.low and self.high < start + length

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Axis) for atom in self.terms)

    def atoms(self) -> Iterator[Atom]:
        """Every atom, those inside quotients included."""
        for atom in self.terms:
            yield atom
            if isinstance(atom, Quotient):
                yield from atom.numerator.atoms()

    def substitute(self, replacements: Mapping[Any, Index]) -> Index:
        """Replace axes and lookups, all at once, and simplify."""
        parts = [
            atom.numerator.substitute(replacements) // atom.divisor
            if isinstance(atom, Quotient)
            else replacements.get(atom) or Index({atom: 1})
            for atom in self.terms
        ]
        return dot(parts, self.terms.values(), self.constant)

    def evaluate(self, values: Mapping[Any, Any]) -> Any:
        """The value, given an integer or an integer array for each axis and lookup."""

        def value(atom: Atom) -> Any:
            return atom.numerator.evaluate(values) // atom.divisor if type(atom) is Quotient else values[atom]

        return self.constant + sum(factor * value(atom) for atom, factor in self.terms.items())


def dot(indices: Iterable[Index], factors: Iterable[int], constant: int = 0) -> Index:
    """`constant + sum(index * factor)`."""
    terms: dict[Atom, int] = {}
    for index, factor in zip(indices, factors, strict=True):
        constant += index.constant * factor
        for atom, coefficient in index.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient * factor
    if 0 in terms.values():
        terms = {atom: coefficient for atom, coefficient in terms.items() if coefficient}
    return Index(terms, constant)


class Position(Axis):
    """The `number`th axis of whichever tensor an index map describes. Equal positions are interchangeable."""

    __slots__ = ("number",)

    def __init__(self, number: int, extent: int) -> None:
        super().__init__(extent)
        self.number = number

    def __hash__(self) -> int:
        return self.number

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Position) and (self.number, self.extent) == (other.number, other.extent)

    def __repr__(self) -> str:
        return f"i{self.number}"


@functools.lru_cache(maxsize=1024)
def positions(shape: tuple[int, ...]) -> tuple[Index, ...]:
    """The identity index map of a shape. The index of a unit axis is 0."""
    return tuple(Index.of(Position(number, extent)) for number, extent in enumerate(shape))


def divisions(indices: Iterable[Index]) -> int:
    """How many quotients an index map spells out. Composing maps can multiply their counts."""
    return sum(isinstance(atom, Quotient) for index in indices for atom in index.atoms())


def compose(indices: Iterable[Index], shape: tuple[int, ...], at: Sequence[Index]) -> tuple[Index, ...]:
    """Evaluate an index map, written over `positions(shape)`, at other indices."""
    replacements = {atom: new for old, new in zip(positions(shape), at, strict=True) for atom in old.terms}
    return tuple(index.substitute(replacements) for index in indices)
