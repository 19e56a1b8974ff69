"""Traces a function with no data, at symbolic sizes.

A trace serves the sizes that pass its guards. For most functions that is every size from 1 up. The sizes
at which a function takes another course, because an axis is empty or a slice is clamped, need traces of
their own, and `Blueprint.explore` looks for them.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

from stridewise.dispatch.arguments import Arguments, Sizes
from stridewise.dispatch.entry import PLAIN, Form, plain_entry
from stridewise.dispatch.libraries import is_array, is_plain_array
from stridewise.errors import LayoutError, NeedsSize, StridewiseError
from stridewise.frontend.capture.outside import History
from stridewise.frontend.capture.script import Script
from stridewise.frontend.capture.session import Refusal, Trace, definition_of, trace
from stridewise.frontend.capture.trees import replace_leaves
from stridewise.frontend.numpy.blanks import BlankTracing
from stridewise.frontend.numpy.geometry import Blank, alias_of
from stridewise.frontend.numpy.trace import DYNAMIC_AXIS
from stridewise.frontend.products import Products
from stridewise.ir.layout import TensorSpec
from stridewise.ir.sizes import Size, Symbols, compare, hint, is_static

MAX_TRACES = 128
# The sizes of a first trace: large, divisible in many ways, and unlike the static sizes in real programs.
_TYPICAL, _MODEST, _TINY = (1680, 480), (12, 6), (2, 1)  # The first, and the step to the next.
_PROBES = (*range(2, 18), *(1 << k for k in range(5, 34, 2)))
_MAX_ELEMENTS = 1 << 48


@dataclass
class Attempt:
    """A trace, or the refusal of one, and the sizes for which that holds."""

    sizes: Sizes  # Those that it was made at. Each that is 0 or 1 is so in every call that it serves.
    symbols: Symbols
    outcome: Trace | Refusal
    script: Script | None = None  # Whose guards must pass too.

    def __post_init__(self) -> None:
        self._passes = self.symbols.tester()
        self._fixed = [(place, size) for place, size in enumerate(self.sizes) if size < 2]

    def has_sizes(self, sizes: Sizes) -> bool:
        return all(sizes[place] == size for place, size in self._fixed) and self._passes(sizes)

    def has_arguments(self, args: tuple[Any, ...]) -> bool:
        return not self.script or plain_entry(self.script, Form(len(args), False, True))(args, {}) is PLAIN


class _Released(weakref.ref[Any]):
    """An object among the arguments of `compile`, which a later trace needs only if it is still there."""

    @staticmethod
    def suits(value: Any) -> bool:
        is_kept = type(value) in (Blank, FunctionType, set, frozenset)
        return bool(type(value).__weakrefoffset__) and not is_kept

    def get(self) -> Any:
        if (value := self()) is None:
            raise StridewiseError(
                "an object that was an argument of compile no longer exists, and a program does not keep "
                "one alive. Hold on to it, or pass its arrays in a tuple, list or dict."
            )
        return value


@dataclass
class Blueprint:
    """A function, and all that tracing needs to know of its arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]  # With a Blank for each array.
    arguments: Arguments
    outputs: Sequence[TensorSpec] | None
    products: Products
    history: History = field(default_factory=History)
    has_function: bool = True  # Whether the program can run it plainly.

    def _blanks(self, sizes: Sequence[int], overlap: bool = False) -> tuple[Any, ...]:
        args = replace_leaves(self.args, lambda leaf: type(leaf) is _Released, _Released.get)
        return with_blanks(args, [Blank(layout, overlap) for layout in self.arguments.at(sizes)])

    def release(self) -> None:
        """Let go of the objects among the arguments, and so of their arrays."""
        self.args = replace_leaves(self.args, _Released.suits, _Released)

    def attempt(self, sizes: Sizes, overlap: bool = False) -> Attempt:
        """Trace with symbols for the sizes of 2 or more. Arrays that may `overlap` are not assumed apart."""
        symbols = Symbols(are_axes=True)
        args = self._blanks([symbols.new(k, n) if n > 1 else n for k, n in enumerate(sizes)], overlap)

        def library(session: Any) -> BlankTracing:
            tracing = BlankTracing(session, self.products, symbols, sizes)
            if not self.has_function:
                tracing.inputs.stand_alone()
            return tracing

        try:
            traced = trace(self.function, args, {}, library, self.history, self.outputs)
        except Refusal as refusal:
            for size in symbols.unequal[-1] if symbols.unequal else ():
                compare(size, "!=", 1)  # Sizes that differ may still broadcast.
            return Attempt(sizes, symbols, refusal, refusal.script)
        examples = enumerate(given.example for given in traced.script.inputs)
        traced.layouts = {slot: alias_of(x) for slot, x in examples if type(x) is Blank or is_array(x)}
        return Attempt(sizes, symbols, traced, traced.script)

    def principal(self) -> Attempt:
        """The trace for typical sizes. Axes that the function needs to be equal are tied on the way."""
        failures, tie = [], None
        for sizes in _ladder(self.arguments.count):
            attempt = self._solved(sizes)
            if isinstance(attempt.outcome, Trace):
                return attempt
            failures.append(attempt)
            number, other = _demand(attempt)
            if number is not None and _is_lone(other):
                tie = number, _symbol(other), hint(other)
            if tie and all(relation == "!=" for _, relation in attempt.symbols.conditions()):
                break  # Other sizes would take the same course.
        if not tie:
            return failures[0]
        tied = replace(self, arguments=self.arguments.tied(*tie))
        attempt = tied.principal()
        if isinstance(attempt.outcome, Trace) or attempt.outcome.raised:  # A plain function needs no ties.
            self.arguments = tied.arguments
        return attempt

    def _solved(self, sizes: Sizes) -> Attempt:
        """An attempt near these sizes, at which an axis that must equal a formula does: `np.diff(x) * y`."""
        for _ in range(len(sizes) + 1):
            attempt = self.attempt(sizes)
            number, other = _demand(attempt)
            if number is None or _is_lone(other):
                break
            sizes = (*sizes[:number], hint(other), *sizes[number + 1 :])
        return attempt

    def explore(self, principal: Attempt) -> list[Attempt]:
        """Attempts that between them serve all the sizes that probing finds. In case there are too many,
        those for sizes of 2 or more come first, then those with a 1, and then the empty ones."""
        found, seen, count = [principal], {principal.sizes}, len(principal.sizes)

        def probes(least: int) -> Iterator[Sizes]:
            yield from [(least,) * count] * (least < 2)
            yield from (sizes for attempt in found for sizes in _neighbours(attempt, least))  # It grows.
            yield from itertools.product(range(least, 4), repeat=count) if count < 4 else ()

        for sizes in itertools.chain(*map(probes, (2, 1, 0))):
            if len(found) >= MAX_TRACES:
                break
            if sizes not in seen and not any(self._serves(attempt, sizes) for attempt in found):
                found.append(self._attempt_in_any_case(sizes))
            seen.add(sizes)
        if len(self.arguments.layouts) > 1:
            tangled = [self.attempt(each.sizes, overlap=True) for each in found if _writes(each)]
            found += filter(_writes, tangled)
        return found

    def _serves(self, attempt: Attempt, sizes: Sizes) -> bool:
        if not attempt.has_sizes(sizes):
            return False
        has_more_guards = attempt.script and DYNAMIC_AXIS in attempt.script.reasons.values()
        return not has_more_guards or attempt.has_arguments(self._blanks(sizes))

    def _attempt_in_any_case(self, sizes: Sizes) -> Attempt:
        try:
            return self.attempt(sizes)
        except LayoutError as error:  # The result no longer fits `outputs`.
            symbols = Symbols(are_axes=True)
            for k, n in enumerate(sizes):
                symbols.require(symbols.new(k, n) - n if n > 1 else 0, "==")
            return Attempt(sizes, symbols, Refusal(str(error), definition_of(self.function), Script()))

    def error(self, refusal: Refusal) -> BaseException | None:
        """What `compile` raises for a refusal; None if the function can run plainly."""
        if _needs_size(refusal):
            return StridewiseError(
                f"{refusal}. Use that size only in arithmetic, comparisons, shapes and subscripts, and "
                "divide it with //. Or give the axis a size in its TensorSpec."
            )
        error = refusal.error() if refusal.raised else None
        if error and self.arguments.count:
            error.add_note(f"where {self.arguments.legend()}")
        return error


def with_blanks(args: Sequence[Any], blanks: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments with each array or spec replaced, but for subclasses, which a trace refuses."""
    remaining = iter(blanks)

    def blank_for(leaf: Any) -> Any:
        blank = next(remaining)
        return leaf if is_array(leaf) and not is_plain_array(leaf) else blank

    return replace_leaves(
        args, lambda leaf: isinstance(leaf, (TensorSpec, Blank)) or is_array(leaf), blank_for
    )


def _writes(attempt: Attempt) -> bool:
    return isinstance(attempt.outcome, Trace) and any(x.op == "write" for x in attempt.outcome.graph.effects)


def _needs_size(refusal: Refusal) -> bool:
    return isinstance(refusal.__cause__, NeedsSize)


def _ladder(count: int) -> Iterator[Sizes]:
    """Sizes to try, since a function may work only for small ones, or with one axis longer than another."""
    rising = [tuple(first + k * step for k in range(count)) for first, step in (_TYPICAL, _MODEST, _TINY)]
    return iter(dict.fromkeys(each for sizes in rising for each in (sizes, sizes[::-1])))


def _symbol(size: Any) -> int | None:
    return size.symbols.slots.get(size.text) if type(size) is Size else None


def _is_lone(size: int) -> bool:
    return is_static(size) or _symbol(size) is not None


def _demand(attempt: Attempt) -> tuple[int | None, int]:
    """The symbol that a failed trace last found unequal to another size, dynamic if any, and that size."""
    if isinstance(refusal := attempt.outcome, Trace):
        return None, 0
    latest_first = attempt.symbols.unequal[::-1]
    for pair in sorted(latest_first, key=lambda pair: any(map(is_static, pair))):
        for size, other in (pair, pair[::-1]):
            # The message of a failed assertion may ask for the size.
            is_fault = refusal.raised or (_needs_size(refusal) and not is_static(other))
            if _symbol(size) is not None and hint(other) > 1 and is_fault:
                return _symbol(size), other
    return None, 0


def _neighbours(attempt: Attempt, least: int) -> Iterator[Sizes]:
    """The sizes that differ in one place: by values on either side of each guard, and a spread of others."""
    values = {*_PROBES, *(n + step for n in attempt.sizes for step in (-1, 0, 1))}
    for size, _ in attempt.symbols.guards:
        terms = size.terms  # type: ignore[attr-defined]
        values.update(
            abs(terms.get((), 0) // factor) + step for factor in terms.values() for step in (-1, 0, 1)
        )
    general = sorted((n for n in values if n > 1), key=lambda n: abs(math.log(n / _TYPICAL[0])))
    for value, place in itertools.product([*general, *range(1, least - 1, -1)], range(len(attempt.sizes))):
        sizes = (*attempt.sizes[:place], value, *attempt.sizes[place + 1 :])
        if math.prod(sizes) <= max(_MAX_ELEMENTS, math.prod(attempt.sizes)):
            yield sizes
