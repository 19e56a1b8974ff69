"""Grows a random program line by line, keeping the lines that the plain library accepts and answers exactly.

Most operations have one right answer for any operands. The rest, such as a sum of floats, come with a
condition on their operands under which they have. So results must match bit for bit.
"""

import dataclasses
import math
import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided

EXTENTS = [1, 2, 3, 3, 4, 5, 8, 9, 12, 16, 17, 24, 33, 64, 70, 130, 257, 600]
LONG_EXTENTS = [1031, 4096, 9001, 40_000, 262_147, 300_000]
LITERALS = ["0", "1", "2", "3", "-1", "7", "0.5", "-0.0", "2.0", "0.1", "True", "200"]
REFUSALS = (ValueError, TypeError, AttributeError, IndexError, ArithmeticError, RuntimeError, Warning)
_CONDITIONS = ("small", "lacks", "fits", "adds_exactly", "rounds_nothing")


def random_shape(rng, limit):
    """Of at most `limit` elements. A generous limit is put to use."""
    while True:
        shape = [rng.choice(EXTENTS) for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4]))]
        if limit > 20_000:
            shape[rng.randrange(len(shape))] = rng.choice(EXTENTS + LONG_EXTENTS * 2)
        if rng.random() < 0.02:
            shape[rng.randrange(len(shape))] = 0
        if (limit > 20_000) * limit / 8 <= math.prod(shape) <= limit:
            return tuple(shape)


def is_float(dtype):
    return dtype.kind in "fV"


def edge_values(dtype):
    if is_float(dtype):
        info = ml_dtypes.finfo(dtype.newbyteorder("="))
        extremes = [info.max, info.tiny, info.smallest_subnormal, 1 + info.eps, 0.5, 0.0, np.inf, np.nan]
        return np.array([sign * float(x) for x in extremes for sign in (1, -1)])
    if dtype.kind == "b":
        return np.array([False, True])
    info = np.iinfo(dtype)
    return np.array([info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1, info.max // 3], dtype)


def random_values(rng, shape, dtype, flavour):
    """Small whole numbers. The flavour "edges" adds some extremes, and "any" fractions as well."""
    generator, dtype = np.random.default_rng(rng.getrandbits(32)), np.dtype(dtype)
    values = generator.integers(0 if dtype.kind == "u" else -5, 6, shape, np.int8).astype(dtype)
    if flavour == "any" and is_float(dtype):
        values[...] = 3 * generator.normal(size=shape)
    if flavour and values.size:
        edges = edge_values(dtype)
        edges = edges[generator.integers(len(edges), size=rng.choice([1, 2, 20]))]
        count = rng.choice([1, 3, values.size // 4])
        values.flat[generator.integers(values.size, size=count)] = generator.choice(edges, count)
    return values


def random_array(rng, shape, dtype, flavour="", awkward=True):
    """Permuted, strided or broadcast, as it happens; and if `awkward`, reversed or misaligned."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else list(range(len(shape)))
    steps = [rng.choice([1] * 12 + [2, 3, 0] + [-1, -2] * awkward) for _ in shape]
    stored = [shape[axis] * abs(steps[axis]) + rng.choice([0, 0, 0, 1, 5]) or 1 for axis in order]
    values = random_values(rng, stored, dtype, flavour)
    shift = (1 if awkward else values.itemsize) * (rng.random() < 0.1)
    array = np.empty(values.nbytes + shift, np.uint8)[shift:].view(dtype).reshape(stored)
    array[...] = values
    cut = tuple(slice(None, None, step) if step else slice(1) for step in steps)
    array = array.transpose(np.argsort(order))[(*cut, ...)][(*map(slice, shape), ...)]
    strides = [stride * bool(step) for stride, step in zip(array.strides, steps, strict=True)]
    if array.shape == shape:
        return array
    return np.broadcast_to(array, shape) if awkward else as_strided(array, shape, strides)


def random_arrays(rng, limit, dtypes, flavour, awkward=True):
    """One to three, which broadcast against the first."""
    shape = random_shape(rng, limit)
    arrays = [random_array(rng, shape, rng.choice(dtypes), flavour, awkward)]
    for _ in range(rng.randrange(3)):
        smaller = tuple(1 if rng.random() < 0.25 else extent for extent in shape)[rng.random() < 0.3 :]
        dtype = rng.choice([arrays[0].dtype, rng.choice(dtypes)])
        arrays.append(random_array(rng, smaller, dtype, flavour, awkward))
    return arrays


def random_slices(rng, shape, backwards=True):
    def one(extent):
        start, half = rng.randrange(extent or 1), extent // 2
        choices = [":", ":", ":", "::2", "1::2", "1:", ":-1", "1:-1", f"{start}:", f"{start}", ":1"]
        return rng.choice([*choices, f":{half}", f"{half}:", *["::-1"] * backwards])

    return ", ".join(map(one, shape)) or "..."


class Line(NamedTuple):
    """A statement, and an expression that must hold before it for its outcome to be unique."""

    text: str
    condition: str = "True"


def names_in(text):
    return set(re.findall(r"\b[vr]\d+\b", text))


@dataclasses.dataclass(frozen=True)
class Program:
    """Values named v0, v1... are exact. Those named r0, r1... are rough, and no line uses them."""

    args: list
    lines: tuple[str, ...]
    results: tuple[str, ...]

    @property
    def source(self):
        exact, rough = ([name for name in self.results if name[0] == kind] for kind in "vr")
        parameters = ", ".join(f"v{k}" for k in range(len(self.args)))
        returned = f"return [{', '.join(exact)}], [{', '.join(rough)}]"
        return "\n    ".join([f"def f({parameters}):", *self.lines, returned])

    def function(self, namespace):
        scope = dict(namespace)
        exec(self.source, scope)
        return scope["f"]

    def simplifications(self):
        for name in self.results:
            yield dataclasses.replace(self, results=tuple(x for x in self.results if x != name))
        for k, line in reversed(list(enumerate(self.lines))):
            name, defines, _ = line.partition(" = ")
            if not defines or name not in names_in(" ".join(self.lines[k + 1 :])):
                results = tuple(x for x in self.results if x != name)
                yield Program(self.args, self.lines[:k] + self.lines[k + 1 :], results)

    def shrunk(self, fails):
        """The program with every result and unused line left out that `fails` does not need."""
        simpler = next(filter(fails, self.simplifications()), None)
        return simpler.shrunk(fails) if simpler else self


@dataclasses.dataclass
class Dialect:
    """What growing needs of an array library."""

    namespace: dict
    twin: Callable
    to_numpy: Callable
    from_numpy: Callable
    lines: type["Lines"]


class Draft:
    def __init__(self, dialect, args):
        self.dialect, self.args, self.lines = dialect, args, []
        self.conditions = {name: getattr(self, name) for name in _CONDITIONS}
        self._rerun()

    def _rerun(self):
        self.values = {f"v{k}": arg for k, arg in enumerate(self.dialect.twin(self.args))}
        exec("\n".join(self.lines), dict(self.dialect.namespace), self.values)

    def _wide(self, value):
        return self.dialect.to_numpy(value).astype(np.float64)

    def small(self, *values):
        return all(np.abs(self._wide(value)).max(initial=0) < 60 for value in values)

    def lacks(self, special, *values):
        """Whether no element is a NaN, or a negative zero."""
        test = np.isnan if np.isnan(special) else lambda x: np.signbit(x) & (x == 0)
        return not any(test(self._wide(value)).any() for value in values)

    def fits(self, value, dtype):
        """A cast is undefined for a float that the integer type can't hold."""
        dtype, wide = np.dtype(dtype), self._wide(value)
        if dtype.kind not in "iu" or not is_float(self.dialect.to_numpy(value).dtype):
            return True
        return ((wide >= np.iinfo(dtype).min) & (wide < np.iinfo(dtype).max)).all()

    def adds_exactly(self, expression):
        """Whether a sum of products is whole and small enough for every order to give the same bits."""
        operands = {name: self.values[name] for name in names_in(expression)}
        result = eval(expression, self.dialect.namespace | operands)
        dtypes = [self.dialect.to_numpy(x).dtype.newbyteorder("=") for x in (result, *operands.values())]
        if not any(map(is_float, dtypes)):
            return True
        if dtypes[0].name == "bfloat16" and not self.lacks(-0.0, result):  # ml_dtypes sums from -0.0.
            return False
        if "einsum" in expression and any(np.isinf(self._wide(x)).any() for x in operands.values()):
            return False  # NumPy takes a factor out of a sum, or not, as the strides have it.
        bounds = {name: np.nan_to_num(self._wide(x), posinf=0, neginf=0) for name, x in operands.items()}
        if any((x != np.floor(x)).any() for x in bounds.values()):
            return False
        bounds = {
            name: self.dialect.from_numpy(np.asarray(np.maximum(abs(x), 1))) for name, x in bounds.items()
        }
        bits = min(ml_dtypes.finfo(dtype).nmant for dtype in dtypes if is_float(dtype))
        return self._wide(eval(expression, self.dialect.namespace | bounds)).max(initial=0) <= 2 ** (bits + 1)

    def rounds_nothing(self, expression):
        """Whether it is the same if 16-bit operands are carried in float32."""
        operands = {name: self.values[name] for name in names_in(expression)}
        narrow = {name: self.dialect.to_numpy(x) for name, x in operands.items()}
        wide = {
            name: self.dialect.from_numpy(x.astype("f4"))
            for name, x in narrow.items()
            if is_float(x.dtype) and x.itemsize == 2
        }
        results = (eval(expression, self.dialect.namespace | operands | given) for given in ({}, wide))
        return not wide or np.array_equal(*map(self._wide, results), equal_nan=True)

    def extend(self, line, limit):
        """Keep the line if it runs, and makes nothing too large."""
        scope, before = self.dialect.namespace | self.conditions, set(self.values)
        try:
            if not eval(line.condition, scope, self.values):
                return
            exec(line.text, scope, self.values)
            made = [self.values[name].shape for name in set(self.values) - before]
            if all(math.prod(shape) <= limit and len(shape) <= 5 for shape in made):
                self.lines.append(line.text)
                return
        except (*REFUSALS, MemoryError):
            if not re.match(r"[vr]\d+ = ", line.text):  # It may have written something first.
                self._rerun()
        self.values = {name: value for name, value in self.values.items() if name in before}


def grow(rng, dialect, args, length, limit):
    """A program of up to `length` lines, none of whose values has more than `limit` elements."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="error"):
        draft, rough = Draft(dialect, args), rng.random() < 0.2
        for _ in range(8 * length):
            if len(draft.lines) < length - rough:
                draft.extend(dialect.lines(rng, draft).any_exact(), limit)
        for _ in range(8 * rough):
            if "r0" not in draft.values:
                draft.extend(dialect.lines(rng, draft).any_rough(), limit)
    *earlier, last = draft.values
    used = names_in(" ".join(line.partition(" = ")[2] for line in draft.lines))
    kept = [name for name in earlier[len(args) :] if rng.random() < (0.2 if name in used else 0.6)]
    return Program(args, tuple(draft.lines), (last, *kept))


class Lines:
    """Each of a subclass's methods lists statements of one kind, on the same few operands."""

    def __init__(self, rng, draft):
        values, numbers = draft.values, [f"v{k}" for k, x in enumerate(draft.args) if np.isscalar(x)]
        arrays = [name for name in values if name not in numbers]
        self.rng, self.values, self.new = rng, values, f"v{len(values)}"
        self.a, self.b, self.c = (rng.choice(arrays[-2:] if rng.random() < 0.7 else arrays) for _ in range(3))
        self.number = rng.choice(numbers * 20 + LITERALS)
        self.shape = tuple(values[self.a].shape)
        self.axis = rng.randrange(max(len(self.shape), 1))
        self.axes = tuple(k for k in range(len(self.shape)) if k == self.axis or rng.random() < 0.25)

    def defining(self, expressions, condition="True"):
        return [Line(f"{self.new} = {expression}", condition) for expression in expressions]

    def sums(self, expressions, condition="True"):
        """Large operands rule out later sums, so most results are made small again."""
        form = "{} = ({}) % 13" if self.rng.random() < 0.6 else "{} = {}"
        return [Line(form.format(self.new, x), f"{condition} and adds_exactly({x!r})") for x in expressions]

    def products_of(self, expressions):
        a, b, c = (math.prod(self.values[name].shape) for name in (self.a, self.b, self.c))
        return self.sums(expressions, str(a * max(b, c) < 10**9))

    def subscripts(self):
        """For an `einsum` of `a` and `b`."""
        first, second = ("abcde"[5 - self.values[name].ndim :] for name in (self.a, self.b))
        second = "".join(self.rng.choice([x, x, x.upper()]) for x in second)
        kept = [x for x in dict.fromkeys(first + second) if self.rng.random() < 0.6]
        return f"{first},{second}->{''.join(self.rng.sample(kept, len(kept)))}"

    def reshapes(self):
        a, axis = self.a, self.axis
        factor = self.rng.choice([n for n in range(1, 40) if not self.shape or self.shape[axis] % n == 0])
        return [
            f"{a}.reshape(*{a}.shape[:{axis}], -1, {factor}, *{a}.shape[{axis + 1}:])",
            f"{a}.reshape(*{a}.shape[:{axis}], -1, *{a}.shape[{axis + 2}:])",
            f"{a}.reshape({self.b}.shape)",
        ]

    def any_exact(self):
        kinds = {self.pointwise: 5, self.folds: 3, self.products: 2, self.moves: 4, self.writes: 2}
        return self.rng.choice(self.rng.choices(list(kinds), kinds.values())[0]())

    def any_rough(self):
        return Line(
            f"r0 = {self.rng.choice(self.rough())}", f"{self.a}.ndim and small({self.a}, {self.b}, {self.c})"
        )
