"""Finds the elements in which arrays differ by more than noise in their sums and functions explains."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from stridewise.ir.interpret import Array

_MARGIN = 2  # A difference may be this many times what the noise makes.
float_limits: Any = ml_dtypes.finfo


@np.errstate(all="ignore")
def distance(a: Array, b: Array) -> Array:
    """Zero where they are equal or both NaN, and infinite where they can't be subtracted."""
    same = (a == b) | ((a != a) & (b != b))
    if a.dtype.kind in "OSUTMm" or a.dtype.names:
        return np.where(same, 0, np.inf)
    wide = complex if a.dtype.kind == "c" else float
    gap = np.abs(a.astype(wide) - b.astype(wide))
    gap = np.where(gap == 0, 1, gap)  # Huge ints that differ may round alike.
    return np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))


class Difference(NamedTuple):
    """The worst of the elements of one array that rounding does not explain."""

    key: Any
    wrong: int
    size: int
    position: tuple[int, ...]
    found: Any
    expected: Any
    allowed: float

    def __str__(self) -> str:
        at = f"at {list(self.position)}, " * bool(self.position)
        values = f"{at}expected {self.expected!s}, found {self.found!s}"
        rounding = f"up to {self.allowed:.2g}" if self.allowed else "no difference"
        return f"in {self.wrong:,} of {self.size:,} elements: {values}, where rounding explains {rounding}"


def first_difference(
    found: Mapping[Any, Array],
    expected: Mapping[Any, Array],
    quiet: Mapping[Any, Array],
    draws: Iterable[Mapping[Any, Array]],
    floors: Mapping[Any, float] | None = None,
) -> Difference | None:
    """`draws` are the arrays of `quiet` with noise. They are taken only while a difference is unexplained."""
    suspects = {
        key: _Suspects(distance(found[key], expected[key]), (floors or {}).get(key, 0)) for key in expected
    }
    for draw in draws if any(suspects.values()) else ():
        for key, each in suspects.items():
            if each and key in draw and draw[key].shape == quiet[key].shape:
                each.allow(_MARGIN * distance(draw[key].flat[each.places], quiet[key].flat[each.places]))
        if not any(suspects.values()):
            break
    for key, each in suspects.items():
        if each:
            worst = int(np.argmax(each.gaps - each.allowed))
            position = tuple(map(int, np.unravel_index(each.places[worst], found[key].shape)))
            values = found[key][position], expected[key][position]
            return Difference(key, each.places.size, found[key].size, position, *values, each.allowed[worst])
    return None


class _Suspects:
    """The elements of an array that differ by more than has been allowed so far."""

    def __init__(self, gaps: Array, floor: float) -> None:
        self.places = np.flatnonzero(gaps > floor)
        self.gaps, self.allowed = gaps.ravel()[self.places], np.full(self.places.size, float(floor))

    def __bool__(self) -> bool:
        return bool(self.places.size)

    def allow(self, amounts: Array) -> None:
        allowed = np.maximum(self.allowed, amounts)
        left = self.gaps > allowed
        self.places, self.gaps, self.allowed = self.places[left], self.gaps[left], allowed[left]
