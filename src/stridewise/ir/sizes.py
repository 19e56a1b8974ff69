"""Symbolic sizes, which stand wherever an int can: in shapes, strides, offsets and index coefficients.

A `Size` is a polynomial in the program's integer inputs and in opaque functions of them. It knows its
hint: its value in the call being compiled. Code written for ints stays right for Sizes, because

- an ordering is answered by the hint, and becomes a guard that every later call must pass;
- `==` is structural, so it may miss an optimisation but never claims too much;
- anything that needs the number itself pins it with a guard, or is refused if the symbols are dynamic axes.

A choice that only affects speed should compare `hint(n)`, so that it adds no guard. Where equality
decides what a program means, `equal` guards its answer.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from stridewise.errors import Deviation, NeedsSize

Monomial = tuple[str, ...]
RELATIONS: dict[str, tuple[Callable[[int, int], bool], str]] = {  # Each with its opposite.
    "<": (operator.lt, ">="),
    "<=": (operator.le, ">"),
    ">": (operator.gt, "<="),
    ">=": (operator.ge, "<"),
    "==": (operator.eq, "!="),
    "!=": (operator.ne, "=="),
}


class Guard(NamedTuple):
    """`size <relation> 0`."""

    size: int
    relation: str


class Definition(NamedTuple):
    """An opaque size: `function(*args)`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


class Symbols:
    """The symbols of one program, and the Python that computes and guards them.

    Symbols are at least 2, unless they `are_axes`: the dynamic axes of a trace are at least 1, and no
    guard may pin them.
    """

    def __init__(self, are_axes: bool = False) -> None:
        self.are_axes = are_axes
        self.slots: dict[str, int] = {}
        self.hints: dict[str, Any] = {}
        self.definitions: dict[str, Definition] = {}
        self.guards: dict[Guard, bool] = {}  # False where only strides and aliasing depend on one.
        self.unequal: list[tuple[int, int]] = []  # What `equal` has told apart, latest last.
        self._lines: dict[str, None] = {}
        self._names: dict[str, str] = {}
        self._functions: dict[Callable[..., Any], str] = {}

    def new(self, slot: int, hint: int) -> int:
        """The Size of the int in one of the program's inputs."""
        if hint < 2:
            raise ValueError(f"a symbolic size is at least 2, not {hint}")
        self.slots[f"x{slot}"], self.hints[f"x{slot}"] = slot, hint
        size = self.size({(f"x{slot}",): 1})
        self.require(size - (1 if self.are_axes else 2), ">=")
        return size

    def size(self, terms: dict[Monomial, int]) -> int:
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
        return cast(int, Size(self, terms)) if any(terms) else terms.get((), 0)

    def require(self, size: int, relation: str, essential: bool = True) -> None:
        if not is_static(size) and not self.guards.get(guard := Guard(size, relation)):
            self.guards[guard] = essential
            self._lines[f"if not {size} {relation} 0: raise Deviation('a size is out of range')"] = None

    def conditions(self) -> list[Guard]:
        """The guards that values depend on, but for those that hold wherever all symbols are positive."""
        scratch = Symbols()
        excess = Binding(self, {name: scratch.new(slot, 2) + 1 for name, slot in self.slots.items()})

        def is_implied(size: int, relation: str) -> bool:
            terms = _terms(excess(size))
            if any(name not in scratch.slots for monomial in terms for name in monomial):
                return False
            signs = {">=": [1], ">": [1], "<=": [-1], "<": [-1], "!=": [1, -1], "==": []}[relation]
            strict = relation in (">", "<", "!=")
            return any(
                all(sign * f >= 0 for f in (*terms.values(), terms.get((), 0) - sign * strict))
                for sign in signs
            )

        return [guard for guard, essential in self.guards.items() if essential and not is_implied(*guard)]

    def _define(self, expression: str, hint: Any) -> str:
        name = self._names.setdefault(expression, f"z{len(self._names)}")
        self._lines[f"{name} = {expression}"], self.hints[name] = None, hint
        return name

    def call(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        result = function(*map(hint, args))
        spelled = self._functions.setdefault(function, f"g{len(self._functions)}")
        name = self._define(f"{spelled}{tuple(args)!r}", result)
        if not isinstance(result, tuple):
            self.definitions[name] = Definition(function, tuple(args))
            return self.size({(name,): 1})
        return tuple(self.size({(self._define(f"{name}[{k}]", item),): 1}) for k, item in enumerate(result))

    def tester(self) -> Callable[[Sequence[Any]], bool]:
        """A test of whether a program's inputs pass the guards so far."""
        evaluate, slots = self.evaluator(()), list(self.slots.values())

        def passes(inputs: Sequence[Any]) -> bool:
            try:
                evaluate(*(inputs[slot] for slot in slots))
            except (Deviation, ZeroDivisionError):
                return False
            return True

        return passes

    def evaluator(self, values: Sequence[Any]) -> Callable[..., tuple[Any, ...]]:
        """A function from the inputs in `slots` to `values`: ints, Sizes, or tuples of them. It raises
        Deviation where a guard fails."""
        namespace: dict[str, Any] = {name: function for function, name in self._functions.items()}
        lines = [f"def evaluate({', '.join(self.slots)}):", *self._lines, f"return {tuple(values)!r}"]
        exec("\n    ".join(lines), namespace | {"Deviation": Deviation}, namespace)
        evaluate: Callable[..., tuple[Any, ...]] = namespace["evaluate"]
        return evaluate


def _ordering(relation: str) -> Callable[[Size, int], bool]:
    return lambda self, other: compare(cast(int, self), relation, other)


class Size:
    """To type checkers it is an int. Its repr is the Python that computes it."""

    __slots__ = ("hint", "symbols", "terms", "text")

    def __init__(self, symbols: Symbols, terms: dict[Monomial, int]) -> None:
        self.symbols, self.terms, hints = symbols, terms, symbols.hints
        self.hint: int = sum([factor * math.prod([hints[name] for name in m]) for m, factor in terms.items()])
        parts = ["*".join(m if m and terms[m] == 1 else (str(terms[m]), *m)) for m in sorted(terms)]
        self.text = parts[0] if len(parts) == 1 and parts[0].isidentifier() else f"({' + '.join(parts)})"

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        if type(other) is Size:
            return self.text == other.text and self.symbols is other.symbols
        if other == self.hint and other in (0, 1):  # Empty and unit axes change a graph's form.
            self.symbols.require(self - self.hint, "==")
            return True
        return False

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        if self.symbols.are_axes:
            raise NeedsSize
        self.symbols.require(self - self.hint, "==")
        return self.hint

    __lt__, __le__, __gt__, __ge__ = map(_ordering, ("<", "<=", ">", ">="))

    def __add__(self, other: int) -> int:
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return self.symbols.size(terms)

    def __mul__(self, other: int) -> int:
        if type(other) is int and other in (0, 1):
            return cast(int, self) if other else 0
        terms: dict[Monomial, int] = {}
        for ours, factor in self.terms.items():
            for theirs, other_factor in _terms(other).items():
                monomial = tuple(sorted(ours + theirs))
                terms[monomial] = terms.get(monomial, 0) + factor * other_factor
        return self.symbols.size(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return self * (1 if self >= 0 else -1)

    def __sub__(self, other: int) -> int:
        return self + other * -1

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __divmod__(self, other: int) -> tuple[int, int]:
        return _divide(self.symbols, cast(int, self), other)

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return _divide(self.symbols, other, cast(int, self))

    def __floordiv__(self, other: int) -> int:
        return self.__divmod__(other)[0]

    def __rfloordiv__(self, other: int) -> int:
        return self.__rdivmod__(other)[0]

    def __mod__(self, other: int) -> int:
        return self.__divmod__(other)[1]

    def __rmod__(self, other: int) -> int:
        return self.__rdivmod__(other)[1]


def _terms(value: Any) -> dict[Monomial, int]:
    return value.terms if type(value) is Size else {(): operator.index(value)}


def split(numerator: int, divisor: int) -> tuple[int, int]:
    """Some `q` and `r` with `q * divisor + r == numerator`: for ints, `divmod`; for Sizes, long division
    for as long as it is exact. It adds no guard."""
    size: Any = divisor if is_static(numerator) else numerator
    if type(size) is not Size:
        return divmod(numerator, divisor)
    lead, scale = max(_terms(divisor).items(), key=lambda term: (len(term[0]), term[0]))
    quotient = 0
    for monomial in sorted(_terms(numerator), key=lambda m: (len(m), m), reverse=True):
        factor, rest = _terms(numerator).get(monomial, 0), Counter(monomial)
        rest.subtract(lead)
        if factor and factor % scale == 0 and min(rest.values(), default=0) >= 0:
            step = size.symbols.size({tuple(sorted(rest.elements())): factor // scale})
            quotient, numerator = quotient + step, numerator - step * divisor
    return quotient, numerator


def divides(divisor: int, number: int) -> bool:
    """Whether it is plain, at every size, that nothing is left over."""
    left = split(number, divisor)[1]
    return is_static(left) and not left


def _divide(symbols: Symbols, numerator: int, divisor: int) -> tuple[int, int]:
    """What `split` leaves divides at run time."""
    quotient, numerator = split(numerator, divisor)
    step = hint(numerator) // hint(divisor)
    if is_static(divisor) or step not in (0, -1) or hint(divisor) < 0:
        step = call(operator.floordiv, numerator, divisor)
    elif not is_static(numerator) or numerator:  # An index that stays within one row of `divisor`.
        symbols.require(numerator - step * divisor, ">=")
        symbols.require(numerator - (step + 1) * divisor, "<")
    return quotient + step, numerator - step * divisor


def compare(a: int, relation: str, b: int, essential: bool = True) -> bool:
    """One of RELATIONS, guarded. It is not `essential` if it decides only strides and aliasing."""
    gap: Any = a - b
    test, opposite = RELATIONS[relation]
    answer = test(hint(gap), 0)
    if not is_static(gap):
        gap.symbols.require(gap, relation if answer else opposite, essential)
    return answer


def equal(a: int, b: int, essential: bool = True) -> bool:
    """`a == b`, guarded. That two sizes are equal is always essential, since either may then be used."""
    same = compare(a, "==", b, essential or hint(a) == hint(b))
    size: Any = b if is_static(a) else a
    if essential and not same and type(size) is Size:
        size.symbols.unequal.append((a, b))
    return same


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return a == b or (len(a) == len(b) and all(map(equal, a, b)))


def is_static(value: Any) -> bool:
    """Whether a number, or a tuple of them, holds no Size."""
    return all(map(is_static, value)) if type(value) is tuple else type(value) is not Size


def hint(value: Any) -> Any:
    """A number, or a tuple of them, as it is in the call being compiled."""
    return value.hint if type(value) is Size else tuple(map(hint, value)) if type(value) is tuple else value


def call(function: Callable[..., Any], *args: Any) -> Any:
    """Apply a pure function of ints and tuples of them, which returns one of those, to each call's sizes."""
    flat = (item for arg in args for item in (arg if type(arg) is tuple else (arg,)))
    size = next((item for item in flat if type(item) is Size), None)
    return function(*args) if size is None else size.symbols.call(function, args)


class Binding:
    """Evaluates Sizes, and tuples of them, where each symbol has another value: an int, a Size, or any
    number that `apply` can call a function on."""

    def __init__(self, symbols: Symbols, values: Mapping[str, Any], apply: Callable[..., Any] = call) -> None:
        self._symbols, self._values, self._apply = symbols, dict(values), apply

    def __call__(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self, value))
        if type(value) is not Size:
            return value
        products = [[*map(self._atom, m), *[f] * (f != 1 or not m)] for m, f in value.terms.items()]
        return functools.reduce(operator.add, [functools.reduce(operator.mul, each) for each in products])

    def _atom(self, name: str) -> Any:
        if name not in self._values:
            function, args = self._symbols.definitions[name]
            self._values[name] = self._apply(function, *self(args))
        return self._values[name]


def minimum(a: int, b: int) -> int:
    return a if a == b else cast(int, call(min, a, b))


def maximum(a: int, b: int) -> int:
    return a if a == b else cast(int, call(max, a, b))


def gcd(a: int, b: int) -> int:
    """A positive common divisor, and for ints the greatest."""
    if is_static(a) and is_static(b):
        return math.gcd(a, b)
    for small, large in ((a, b), (b, a)):
        if small and divides(small, large):
            return abs(small)
    return math.gcd(*_terms(a).values(), *_terms(b).values())


def ceil_div(numerator: int, divisor: int) -> int:
    return (numerator + (divisor - 1)) // divisor


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
