"""What a library call returns where its operands have dynamic axes.

The call is run at a few small sizes, and each extent of its result is fitted as a simple function of the
operands' extents. The fit is only a forecast: every real call's result is checked against it.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, cast

import numpy as np

from stridewise.errors import Untraceable
from stridewise.frontend.numpy import geometry
from stridewise.frontend.numpy.geometry import NumpyArray
from stridewise.ir import sizes
from stridewise.ir.graph import Alias
from stridewise.ir.layout import Shape

Trial = dict[int, int]
"""For each extent that varies, the number that stands for it."""

_SMALL, _LARGER = 4, 260  # The least of those numbers: the second for calls like `np.partition(x, 100)`.
_SPREAD = 19
_MAX_TIED, _MAX_FIXED, _MAX_FACTORS = 8, 2, 4


def invented(alias: Alias, trial: Trial, invertible: bool) -> NumpyArray:
    """Zeros, or identity matrices, that lie as an array does."""
    if trial:
        shape = tuple(trial.get(n, n) for n in alias.shape)
        dense = geometry.dense_alias(alias.dtype, shape, geometry.order_of(alias)).strides
        strides = tuple(new if old else 0 for old, new in zip(alias.strides, dense, strict=True))
        alias = alias._replace(shape=shape, strides=strides)
    array = geometry.zeros_as(alias._replace(strides=sizes.hint(alias.strides)))
    if invertible and array.ndim > 1:
        np.einsum("...ii->...i", array[..., : min(array.shape[-2:]), : min(array.shape[-2:])])[...] = 1
    return array


def trials(run: Callable[[Trial], Any], extents: Sequence[int], fixed: Collection[int]) -> list[Trial]:
    """Sizes at which a call works. Raises its error if it needs an extent to equal another that it does not,
    or one of the `fixed` extents of its operands."""
    small, larger = (next(n for n in itertools.count(start) if n not in fixed) for start in (_SMALL, _LARGER))
    for least in (small, larger):
        if _works(run, dict.fromkeys(extents, least)):
            groups = _equal_groups(run, extents, least)
            return [
                {extent: n for group, n in zip(groups, spread, strict=True) for extent in group}
                for spread in _spreads(len(groups), least)
            ]
    # The extents must be related as they really are, as in `np.partition(x, len(x) // 2)`.
    symbols = next(extent.symbols for extent in cast(Any, extents) if not sizes.is_static(extent))
    values = (
        dict(zip(symbols.slots, spread, strict=True)) for spread in _spreads(len(symbols.slots), _LARGER)
    )
    found = [dict(zip(extents, sizes.Binding(symbols, each)(tuple(extents)), strict=True)) for each in values]
    if not _works(run, found[0]):
        _note_fixed(run, dict.fromkeys(extents, small), fixed)
        run(found[0])
    return found


def _note_fixed(run: Callable[[Trial], Any], trial: Trial, fixed: Collection[int]) -> None:
    """Find the fewest extents that must have fixed sizes, and compare them with those, which ties them."""
    for count in range(1, _MAX_FIXED + 1):
        for chosen, numbers in itertools.product(
            itertools.combinations(trial, count), itertools.product(fixed, repeat=count)
        ):
            if _works(run, trial | dict(zip(chosen, numbers, strict=True))):
                sizes.equal(chosen[0], numbers[0])
                return


def _spreads(count: int, least: int) -> Iterator[list[int]]:
    """Sets of distinct numbers, each with its mirror image, so that any two come in both orders."""
    draw, width = random.Random(0), max(_SPREAD, count)
    for _ in range(3):
        numbers = draw.sample(range(width), count)
        yield [least + n for n in numbers]
        yield [least + width - n for n in numbers]


def _works(run: Callable[[Trial], Any], trial: Trial) -> bool:
    with contextlib.suppress(Exception):
        run(trial)
        return True
    return False


def _equal_groups(run: Callable[[Trial], Any], extents: Sequence[int], least: int) -> list[list[int]]:
    """Two extents must be equal if the call never works with them apart."""
    distinct = {extent: least + k for k, extent in enumerate(extents)}
    if len(extents) > _MAX_TIED or _works(run, distinct):
        return [[extent] for extent in extents]
    choices = itertools.product((least, least + 1), repeat=len(extents))
    working = [trial for choice in choices if _works(run, trial := dict(zip(extents, choice, strict=True)))]
    groups: dict[Shape, list[int]] = {}
    for extent in extents:
        groups.setdefault(tuple(trial[extent] for trial in working), []).append(extent)
    if not all(sizes.equal(group[0], other) for group in groups.values() for other in group):
        run(distinct)
    return list(groups.values())


def _features(count: int) -> Iterator[Callable[[Sequence[int]], int]]:
    """Functions of the extents, simplest first."""

    def of(function: Callable[..., int], *places: int) -> Callable[[Sequence[int]], int]:
        return lambda extents: function(*(extents[k] for k in places))

    for number in range(1, _MAX_FACTORS + 1):
        for places in itertools.combinations_with_replacement(range(count), number):
            yield of(lambda *factors: math.prod(factors), *places)
    yield from (of(lambda n: n // 2, k) for k in range(count))
    for function in (min, max, lambda a, b: a + b, lambda a, b: abs(a - b)):
        yield from (of(function, *pair) for pair in itertools.combinations(range(count), 2))


def fitted_extent(name: str, tried: Sequence[Trial], found: Sequence[int]) -> int:
    """The size that came to each of `found` in its trial: `scale * feature + rest`."""
    if len(set(found)) == 1:
        return found[0]
    extents = list(tried[0])
    for feature in _features(min(len(extents), _MAX_TIED)):
        values = [feature([trial[extent] for extent in extents]) for trial in tried]
        other = next((k for k, value in enumerate(values) if value != values[0]), None)
        scale = 0 if other is None else (found[other] - found[0]) // (values[other] - values[0])
        rest = found[0] - scale * values[0]
        if all(scale * value + rest == extent for value, extent in zip(values, found, strict=True)):
            return geometry.extent_of(scale * feature(extents) + rest)
    raise Untraceable(f"the shape that {name} returns is no simple function of the dynamic axes")
