"""Draws a case from a seed and its number: an expression or a whole function, dtypes, shapes and layouts."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (names bfloat16)
import numpy as np

from benchmarks.sweep.functions import FUNCTIONS

_FLOATS = ("float32",) * 5 + ("float64",) * 3 + ("float16", "bfloat16")
_INTEGERS = ("int8", "uint8", "int16", "int32", "int32", "int64")
_DTYPES = {"f": _FLOATS, "w": _FLOATS[:-2], "i": _INTEGERS, "a": _FLOATS + _INTEGERS}

# By family: the dtypes of each expression, and its text. x and y have the case's shape, `row` its last axis
# and `w` that by 24 more; `picks` indexes the axis `a`, and `k` is a shift.
_EXPRESSIONS = {
    "arithmetic": """a x + y | a x * y + row | f x / y - 2 * x | f xp.sqrt(x * x + y * y)
        | a xp.maximum(x, y) - row""",
    "transcendental": """f xp.exp(-x) * y | f xp.log(x) + xp.log1p(y) | f xp.sin(x) * xp.cos(y)
        | f xp.tanh(x - y) | f x ** y | f xp.arctan2(x, y) | f xp.expm1(x) + xp.sinh(y)
        | f xp.arccos(x - 0.6)""",
    "selection": """a xp.where(x > y, x, row) | a xp.clip(x, 1, 50) | a (x > y) & (x < row)
        | f xp.floor(x) - xp.sign(y)""",
    "integer": "i x // 7 + y % 5 | i (x << 1) ^ (y >> 2) | i x // y | i xp.abs(x - y) & 31",
    "cast": "a xp.astype(x, xp.float32) * 0.5 | f xp.astype(x * 64, xp.uint8) | a xp.astype(x, xp.float64)",
    "reduction": """a xp.sum(x, axis=a) | a xp.max(x, axis=a) | f xp.mean(x * y, axis=a) | w xp.var(x, axis=a)
        | a xp.argmax(x, axis=a) | a xp.any(x > y, axis=a) | w xp.sum(x * x) | a xp.min(x) | a xp.argmin(x)
        | a xp.sum(x > y) | w xp.log(xp.sum(xp.exp(x), axis=a))""",
    "normalisation": """w x / xp.sum(x, axis=a, keepdims=True) | a xp.max(x, axis=a, keepdims=True) - x
        | w (x - xp.mean(x, axis=a, keepdims=True)) / (xp.std(x, axis=a, keepdims=True) + 1)
        | w (e := xp.exp(x)) / xp.sum(e, axis=a, keepdims=True) | w x - xp.mean(x)""",
    "scan": "w xp.cumsum(x, axis=a) | i xp.cumsum(x, axis=a) | w xp.cumsum(x * y, axis=a) * row",
    "assembly": """a xp.concatenate([x, y + 1], axis=a) | a xp.stack([x, y], axis=-1)
        | a xp.stack([x, y, x + y], axis=a) | a xp.roll(x, k, a) + y | a xp.flip(x, (a,)) + y
        | a xp.diff(x, axis=a) | a xp.repeat(x, 2, axis=a) | a xp.tile(x, (2,))
        | a xp.swapaxes(x, 0, -1).reshape(-1) + 1 | a x[..., ::2] + y[..., ::2]""",
    "gather": """a xp.take(x, picks, axis=a) | a xp.take(x, picks, axis=a) + y
        | w xp.sum(xp.take(x, picks, axis=a))""",
    "product": "w x @ w | w xp.tanh(x @ w) | w x @ row | w xp.sum(x @ w, axis=-1)",
    "many outputs": """f (x + y, x - y, x * y, x / y, xp.maximum(x, y), x * row)
        | w (xp.sum(x, axis=a), xp.min(x, axis=a), xp.max(x, axis=a), x * 2)
        | w (xp.sum(x, axis=0), xp.sum(x, axis=-1))""",
}
_LINKS = (
    "({} * y + 0.5) * 0.4",
    "xp.sqrt({} + x)",
    "xp.tanh({}) + 0.5",
    "xp.maximum({}, row) * 0.9",
    "1 / ({} + 1)",
)
# How an argument views the array that holds it, and that array's shape.
_LAYOUTS: dict[str, Callable[[tuple[int, ...]], tuple[int, ...]]] = {
    "{}": lambda shape: shape,
    "xp.swapaxes({}, 0, -1)": lambda shape: np.empty(shape, "V0").swapaxes(0, -1).shape,
    "{}[..., 1:-2]": lambda shape: (*shape[:-1], shape[-1] + 3),
    "{}[..., ::2]": lambda shape: (*shape[:-1], shape[-1] * 2),
    "xp.flip({}, (-1,))": lambda shape: shape,
    "xp.broadcast_to({}, shape)": lambda shape: (1, *shape[1:]),
}


class Argument(NamedTuple):
    name: str
    stored: tuple[int, ...]
    dtype: str
    view: str = "{}"
    bound: int = 100  # Of an integer.

    def array(self, seed: int) -> np.ndarray:
        rng, dtype = np.random.default_rng(seed), np.dtype(self.dtype)
        if dtype.kind in "iu":
            return rng.integers(self.name != "picks", self.bound, self.stored, dtype)
        return (rng.random(self.stored, np.float32) + np.float32(0.5)).astype(dtype)


@dataclass(frozen=True)
class Case:
    family: str
    text: str  # An expression, or the name of a whole function.
    arguments: tuple[Argument, ...]
    shape: tuple[int, ...]
    elements: int
    backward: bool = False

    def __str__(self) -> str:
        views = [x.view.format(x.name) for x in self.arguments if x.view != "{}"]
        notes = [
            self.arguments[0].dtype,
            "x".join(map(str, self.shape)),
            *views,
            *["backward"] * self.backward,
        ]
        return f"`{self.text}` ({', '.join(notes)})".replace("xp.", "")

    def function(self, xp: Any) -> Callable[..., Any]:
        if self.family == "whole":
            function = FUNCTIONS[self.text][0]
            return FunctionType(function.__code__, function.__globals__ | {"xp": xp}, self.text)
        return eval(f"lambda {', '.join(x.name for x in self.arguments)}: {self.text}", {"xp": xp})

    def view(self, argument: Argument, xp: Any) -> Callable[[Any], Any]:
        return eval(f"lambda x: {argument.view.format('x')}", {"xp": xp, "shape": self.shape})


def draw(seed: int, number: int) -> Case:
    """The first cases are the whole functions. Cases -1 and -2, with gradients, do next to nothing."""
    if number < 0:
        return Case("arithmetic", "x + x", (Argument("x", (16,), "float32"),), (16,), 16, number == -2)
    rng = random.Random(f"{seed} {number}")
    count = round(10 ** rng.uniform(4.05, 7))
    if number < len(FUNCTIONS):
        name, (_, shapes, dtype) = list(FUNCTIONS.items())[number]
        found = shapes(count, math.isqrt(count))
        arguments = tuple(Argument(f"x{k}", shape, dtype, bound=256) for k, shape in enumerate(found))
        return Case("whole", name, arguments, found[0], count)
    family = rng.choice([*_EXPRESSIONS, "reduction", "assembly", "chain"])
    if family == "chain":
        kind, text = "w", "x"
        for _ in range(rng.randrange(5, 40)):
            text = rng.choice(_LINKS).format(text)
    else:
        kind, text = rng.choice(_EXPRESSIONS[family].split("|")).strip().split(" ", 1)
    shape = _shape(rng, rng.randrange(20, 2000) if rng.random() < 0.08 else count, family == "product")
    dtype, axis = rng.choice(_DTYPES[kind]), rng.randrange(len(shape))
    text = (
        text.replace("=a", f"={axis}")
        .replace("(a,)", f"({axis},)")
        .replace("k, a", f"{rng.randint(1, 9)}, {axis}")
    )
    views = [rng.choices(list(_LAYOUTS), [12, 3, 2, 1, 1, name == "y"])[0] for name in "xy"]
    arguments = [
        Argument(name, _LAYOUTS[view](shape), dtype, view) for name, view in zip("xy", views, strict=True)
    ]
    arguments += [Argument("row", shape[-1:], dtype), Argument("w", (shape[-1], 24), dtype)]
    arguments.append(Argument("picks", (shape[axis],), "int64", bound=shape[axis]))
    used = tuple(x for x in arguments if x.name in compile(text, "", "eval").co_names)
    smooth = kind in "fw" and dtype in _DTYPES["w"] and family not in ("cast", "selection")
    return Case(family, text, used, shape, math.prod(shape), smooth and rng.random() < 0.2)


def _shape(rng: random.Random, count: int, is_matrix: bool) -> tuple[int, ...]:
    short, side = rng.choice([2, 3, 4, 5, 7, 8, 13, 16, 31, 64]), round(count ** rng.uniform(0.35, 0.65))
    edge = max(round(count ** (1 / 3)), 2)
    shapes = [(count // short, short), (_prime(side), _prime(count // side)), (side, count // side)]
    shapes += [] if is_matrix else [(short, count // short), (count,), (edge, count // edge // short, short)]
    shapes += [(short, max(count // short // edge, 1), edge)]
    return tuple(max(extent, 2) for extent in rng.choice(shapes))


def _prime(least: int) -> int:
    return next(
        n for n in range(max(least, 2), 2 * least + 3) if all(n % d for d in range(2, math.isqrt(n) + 1))
    )
