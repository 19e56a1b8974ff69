"""The Python that runs before the kernels on every call: guards, and arithmetic on numbers.

A trace appends lines to a `Script`. For `def step(w, lr): return w * (1 - lr) if lr > 0 else w`:

    v0 = c0(a1, c1)        # gt(lr, 0)
    if not v0: return MISS
    v1 = c2(c3, a1)        # sub(1, lr), which a kernel takes as a run-time scalar

No text of the user's enters the script but plain attribute names: the rest is bound as constants.
"""

from __future__ import annotations

import keyword
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stridewise.errors import NeedsSize, Untraceable
from stridewise.frontend.capture.trees import map_leaves
from stridewise.ir import sizes

MAX_LINES = 20_000
_SPELLINGS: dict[Any, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.floordiv: "{} // {}",
    operator.mod: "{} % {}",
    operator.pow: "{} ** {}",
    operator.neg: "-{}",
}
_ON_SIZES: dict[Any, Callable[..., Any]] = {
    **{
        f: f
        for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg)
    },
    **{f: f for f in (abs, min, max, operator.lt, operator.le, operator.gt, operator.ge)},
    **dict.fromkeys((int, np.int64, operator.pos, math.floor, math.ceil, math.trunc), lambda n: n),
    operator.eq: sizes.equal,
    operator.ne: lambda a, b: not sizes.equal(a, b),
    bool: lambda n: sizes.compare(n, "!=", 0),
    operator.pow: lambda n, power: math.prod([n] * power) if power >= 0 else None,
}
"""Functions of ints whose result is a Size, or a guard on Sizes, where an operand is a Size."""


class Input(NamedTuple):
    """What fills one slot of the compiled program."""

    variable: str
    example: Any
    label: str  # How `explain` names it.


class Formula(NamedTuple):
    """How a value that is no Size follows from dynamic axes."""

    function: Callable[..., Any]
    operands: list[str]
    example: Any


class Script:
    def __init__(self) -> None:
        self.lines: dict[str, None] = {}
        self.constants: dict[str, Any] = {}
        self.inputs: list[Input] = []
        self._names: dict[int, str] = {}
        self._variables: dict[str, str] = {}
        self._slots: dict[str, int] = {}
        self.reasons: dict[str, str] = {}  # For each guard's line, the thing that it watches.
        # What an export needs, which can't run the lines: each Symbol's Size or example, and the formulas.
        self.numbers: dict[str, Any] = {}
        self.formulas: dict[str, Formula] = {}

    def copy(self) -> Script:
        """One that can be added to without changing this one."""
        twin = Script()
        vars(twin).update({name: part.copy() for name, part in vars(self).items()})
        return twin

    @property
    def labels(self) -> list[str]:
        return [given.label for given in self.inputs]

    def constant(self, value: Any) -> str:
        """The name by which the script knows an object."""
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.constants[name] = value
        return name

    def spell(self, value: Any) -> str:
        """An expression for a value, in which Symbols may stand inside tuples, lists and slices."""
        kind = type(value)
        if kind is Symbol:
            return str(value.variable)
        if kind is slice:
            return f"slice{self.spell((value.start, value.stop, value.step))}"
        if kind is tuple or kind is list:
            items = "".join(f"{self.spell(item)}, " for item in value)
            return f"({items})" if kind is tuple else f"[{items}]"
        return self.constant(value)

    def attribute(self, variable: str, name: str) -> str:
        """An expression that reads an attribute."""
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return f"{variable}.{name}"
        return f"getattr({variable}, {self.constant(name)})"

    def let(self, expression: str) -> str:
        """A variable that holds a pure expression."""
        name = self._variables.setdefault(expression, f"v{len(self._variables)}")
        self._append(f"{name} = {expression}")
        return name

    def define(self, name: str, expression: str) -> None:
        """Give a variable that has a slot already its value, unless it has one."""
        if name not in self._variables:
            self._variables[name] = name
            self._append(f"{name} = {expression}")

    def require(self, condition: str, label: str) -> None:
        line = f"if not ({condition}): return MISS"
        self.reasons[line] = label
        self._append(line)

    def require_same(self, expression: str, value: Any, label: str) -> None:
        if expression not in self.constants:
            self.require(f"{expression} is {self.constant(value)}", label)

    def require_type(self, variable: str, value: Any, label: str) -> None:
        if variable not in self.constants:
            self.require_same(f"type({variable})", type(value), label)

    def require_equal(self, variable: str, value: Any, label: str) -> None:
        """Guard that a variable still holds an immutable value, or one that nothing can tell from it."""
        name = self.constant(value)
        self.require(f"{variable} is {name} or {self.constant(indistinguishable)}({variable}, {name})", label)

    def _append(self, line: str) -> None:
        if len(self.lines) >= MAX_LINES:
            raise Untraceable(f"it reads or computes more than {MAX_LINES:,} Python values")
        self.lines[line] = None

    def slot(self, variable: str, example: Any, label: str) -> int:
        """The program input that a variable fills."""
        if variable not in self._slots:
            self._slots[variable] = len(self.inputs)
            self.inputs.append(Input(variable, example, label))
        return self._slots[variable]

    def derive(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`function(*operands)`, redone on every call: a pure function of Symbols and immutable constants.

        A number comes back as a Symbol. Any other result, even a bool, is guarded and comes back as it is.
        """
        example = function(*(x.example if type(x) is Symbol else x for x in operands))
        symbols = [x for x in operands if type(x) is Symbol]
        if not symbols:
            return example
        is_dynamic = any(x.is_dynamic for x in symbols)
        if is_dynamic and function is divmod:
            return tuple(self.derive(part, *operands) for part in (operator.floordiv, operator.mod))
        size = _size_of(function, operands) if is_dynamic else None
        if type(size) is bool:
            return size
        if is_dynamic and not (is_number(example) or isinstance(example, (bool, np.bool_, np.dtype))):
            raise NeedsSize
        names = [x.variable if type(x) is Symbol else self.constant(x) for x in operands]
        spelling = _SPELLINGS.get(function)
        variable = self.let(
            spelling.format(*names) if spelling else f"{self.constant(function)}({', '.join(names)})"
        )
        if is_dynamic and size is None:
            self.formulas[variable] = Formula(function, names, example)
        label = max(symbols, key=lambda x: x.is_dynamic).label
        if not is_number(example):
            self.require_equal(variable, example, label)
            return example
        if not spelling or function is operator.pow:  # The type of these depends on the values.
            self.require_type(variable, example, label)
        return Symbol(self, variable, example, label, is_dynamic, size)


def _size_of(function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """The result as the graph's sizes know it; None if they can't. Other ints that go into it are pinned."""
    known = all(type(x) is not Symbol or x.extent is not None or not x.is_dynamic for x in operands)
    if function not in _ON_SIZES or not known or not all(x.__class__ in (int, np.int64) for x in operands):
        return None
    if function is operator.pow and type(operands[1]) is Symbol:
        return None
    return _ON_SIZES[function](*(x.extent if is_size(x) else int(x) for x in operands))


def is_size(value: Any) -> bool:
    """Whether traced code holds this in place of a Size."""
    return type(value) is Symbol and value.extent is not None


def with_sizes(value: Any, lists: bool = True) -> Any:
    """The same nested tuples, slices and maybe lists, with a Size for each Symbol that stands for one."""
    kind = type(value)
    if kind is slice:
        return slice(*with_sizes((value.start, value.stop, value.step)))
    if kind is tuple or (kind is list and lists):
        return kind(with_sizes(item, lists) for item in value)
    return value.extent if is_size(value) else value


def example_of(value: Any) -> Any:
    """What `Script.spell(value)` comes to on the traced call."""
    kind = type(value)
    if kind is slice:
        return slice(*example_of((value.start, value.stop, value.step)))
    if kind is tuple or kind is list:
        return kind(map(example_of, value))
    return value.example if kind is Symbol else value


def pinned(value: Any) -> Any:
    return value.pin() if type(value) is Symbol else value


def is_number(value: Any) -> bool:
    """Whether a Symbol can stand for the value."""
    kind = type(value)
    return kind is float or kind is int or (issubclass(kind, np.generic) and value.dtype.kind in "iuf")


def indistinguishable(a: Any, b: Any) -> bool:
    """Equality that tells 1 from 1.0 and 0.0 from -0.0, and under which NaN equals NaN."""
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(indistinguishable, a, b))
    if isinstance(a, (np.generic, np.ndarray)):
        return bool(a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes())
    if isinstance(a, (float, complex, slice, range)):
        return repr(a) == repr(b)
    return bool(a == b)


class Symbol:
    """A Python or NumPy number that may differ on the next call.

    Arithmetic on it is redone by the script, so it has Python's exact meaning. A comparison guards
    its outcome. Anything that needs the number itself pins it: another value then traces again.

    One that `is_dynamic` depends on a dynamic axis, and can't be pinned. If it is an int that shapes
    can hold, `extent` is its Size.
    """

    __slots__ = ("example", "extent", "is_dynamic", "label", "script", "variable")
    __array_priority__ = 1000  # NumPy's scalars defer to the reflected operators below.

    def __init__(
        self,
        script: Script,
        variable: str,
        example: Any,
        label: str,
        is_dynamic: bool = False,
        size: Any = None,
    ) -> None:
        self.script, self.variable, self.example, self.label = script, variable, example, label
        self.is_dynamic, self.extent = is_dynamic, size
        script.numbers[variable] = script.numbers.get(variable, example) if size is None else size

    def pin(self) -> Any:
        if self.is_dynamic:
            raise NeedsSize
        self.script.require_equal(self.variable, self.example, self.label)
        return self.example

    def slot(self) -> int:
        """The program input that carries this number. Guard an integer's range first."""
        return self.script.slot(self.variable, self.example, self.label)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):
            raise AttributeError(name)
        if name in ("dtype", "shape", "ndim", "size", "itemsize"):  # These follow from its type.
            return getattr(self.example, name)
        if not callable(getattr(self.example, name)):
            return self.script.derive(getattr, self, name)
        method = getattr(type(self.example), name)
        return lambda *args, **kwargs: self.script.derive(lambda *xs: method(*xs, **kwargs), self, *args)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(pinned, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.pin(), dtype)


def _derived(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *rest: self.script.derive(function, self, *rest)


def _pinned(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *rest: function(self.pin(), *rest)


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        if type(other) is Symbol or issubclass(type(other), (int, float, complex, np.generic)):
            return self.script.derive(function, *((other, self) if reflected else (self, other)))
        if hasattr(type(other), "__array_ufunc__") or hasattr(type(other), "__torch_function__"):
            return NotImplemented
        unlike = other is None or type(other) in (tuple, str)  # No number equals these.
        mine = self.example if function in (operator.eq, operator.ne) and unlike else self.pin()
        return function(other, mine) if reflected else function(mine, other)

    return method


_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift divmod"
_function: Any
for _name in _ARITHMETIC.split():
    _function = getattr(operator, f"__{_name}__", divmod)
    setattr(Symbol, f"__{_name}__", _arithmetic(_function, False))
    setattr(Symbol, f"__r{_name}__", _arithmetic(_function, True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Symbol, f"__{_name}__", _arithmetic(getattr(operator, _name), False))
for _function in (
    operator.neg,
    operator.pos,
    operator.invert,
    abs,
    bool,
    round,
    math.floor,
    math.ceil,
    math.trunc,
):
    setattr(Symbol, f"__{_function.__name__}__", _derived(_function))
for _function in (float, int, complex, operator.index, hash, str, repr, format):
    setattr(Symbol, f"__{_function.__name__}__", _pinned(_function))
