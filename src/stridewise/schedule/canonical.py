"""Reduces a group to its layout class: contiguous axes become one, and tiny inner axes disappear.

Rows that are too short for vectors, and won't merge, have three remedies. They are flattened, if that
takes no gathers. Otherwise they are unrolled, or where the body is too long for that, flattened all the same.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Kind, Nest, Terms, axes_of, index_of, is_masked, is_tiny, volume
from stridewise.fusion.order import without_tiny_tail
from stridewise.ir.index import Axis, Index, Quotient
from stridewise.ir.sizes import hint, is_static
from stridewise.schedule.flattening import Flattening, act_as_one
from stridewise.schedule.tree import MAX_RUN
from stridewise.targets import Target

_SHORT_ROW = 32  # Rows up to this long merge even if that takes a mask for each lane.
_MINOR = 64  # A nest this many times smaller than another takes no time beside it.
_MIN_MASKED_ROW = 4
_GATHER_COST, _STORE_COST, _MAX_UNROLLED_COST = 30, 32, 1600  # In compile time.


def canonicalise(terms: Terms, group: Group, target: Target) -> Group:
    group = _merge_axes(terms, group)
    if any(nest.is_product for nest in group.nests):
        return group
    flat = None if target.gpu else Flattening.of(group, target)
    if flat and not flat.gathers:
        return group.substitute(terms, flat.replacements)
    if not (unrolled := _axes_to_unroll(group)):
        return group.substitute(terms, flat.replacements) if flat and flat.is_worth_its_gathers else group
    nests = group.nests
    for axis in unrolled:
        nests = tuple(copy for nest in nests for copy in _unroll(terms, nest, axis))
    return _merge_axes(terms, Group(nests, group.outer.difference(unrolled)))


def _merge_axes(terms: Terms, group: Group) -> Group:
    neighbours = {pair: None for nest in group.nests for pair in pairwise(nest.axes)}
    if not neighbours:
        return group
    all_terms = [term for nest in group.nests for term in nest.terms]
    bounds = {term.attr for term in all_terms if term.op == "inside" and _bounded_axis(term.attr)}
    others = (term for term in all_terms if term.op != "inside" or term.attr not in bounds)
    indices = list(filter(None, map(index_of, others)))
    indices += [nest.target.address for nest in group.nests if nest.target]
    indices += [a.numerator for index in indices for a in index.atoms() if isinstance(a, Quotient)]
    bounded = set(map(_bounded_axis, bounds))
    runs = {axis: [axis] for axis in group.axes}
    for slow, fast in neighbours:
        # A bound on the slower axis is one on both together.
        free = fast not in bounded and (slow not in bounded or hint(fast.extent) <= _SHORT_ROW)
        adjacent = runs[slow][-1] is slow and runs[fast][0] is fast
        if free and adjacent and act_as_one(group, indices, slow, fast):
            run = runs[slow] + runs[fast]
            runs |= dict.fromkeys(run, run)
    return _join_runs(terms, group, [run for axis, run in runs.items() if run[0] is axis and run[1:]], bounds)


def _join_runs(terms: Terms, group: Group, runs: list[list[Axis]], bounds: set[Index]) -> Group:
    """Replace each run of axes by one, and scale the bounds on its first axis to match."""
    replacements, margins = dict[Axis, Index](), dict[Index, Index]()
    for first, *rest in runs:
        inner = volume(rest)
        whole = Axis(first.extent * inner)
        replacements |= dict.fromkeys((first, *rest), Index.of(0)) | {rest[-1]: Index.of(whole)}
        for bound in (bound for bound in bounds if first in bound.terms):
            sign = bound.terms[first]
            margins[bound] = Index({whole: sign}, bound.constant * inner + (inner - 1 if sign < 0 else 0))
    return group.substitute(terms, replacements, margins) if runs else group


def _bounded_axis(margin: Index) -> Axis | None:
    """The axis, if a margin says only that it is at least or at most some number."""
    (atom, sign), *others = margin.terms.items()
    return atom if isinstance(atom, Axis) and not others and is_static(sign) and abs(sign) == 1 else None


def _axes_to_unroll(group: Group) -> list[Axis]:
    in_order = {axis for nest in group.nests if nest.kind is Kind.SCATTER for axis in nest.sequential}
    chosen: list[Axis] = []
    for axis in dict.fromkeys(_worth_unrolling(group)):
        suits = is_tiny(axis) and axis not in in_order and not _is_better_masked(group, axis)
        if suits and _unrolled_cost(group, [*chosen, axis]) <= _MAX_UNROLLED_COST:
            chosen.append(axis)
    return chosen


def _is_better_masked(group: Group, axis: Axis) -> bool:
    """Whether one short vector for each row beats the gathers that unrolling would leave."""
    nests = [nest for nest in group.nests if axis in nest.axes]
    is_row = all(nest.axes[1:] and nest.axes[-1] is axis and axis not in nest.folded for nest in nests)
    if axis.extent < _MIN_MASKED_ROW or not is_row:
        return False
    for nest in nests:
        for load in nest.loads:
            strides, size = load.attr.address.terms, load.dtype.size
            pitch = hint(strides.get(nest.axes[-2], 0))
            gathered = is_masked(load) or not 0 < pitch <= MAX_RUN * size
            if strides.get(axis) == size and (pitch or not load.attr.address.is_affine) and gathered:
                return True
    return False


def _unrolled_cost(group: Group, axes: list[Axis]) -> int:
    return sum(volume(a for a in axes if a in nest.axes) * _compile_cost(nest) for nest in group.nests)


def _compile_cost(nest: Nest) -> int:
    """Once unrolled, a store needs shuffles and a masked or indexed load a gather, all slow to compile."""
    gathers = sum(len(load.args) > 1 or is_masked(load) for load in nest.loads)
    loops = not all(map(is_tiny, nest.folded))  # Each copy then has accumulators to finish, and a store.
    return max(nest.cost + _GATHER_COST * gathers, _STORE_COST * (loops or not nest.folded))


def _worth_unrolling(group: Group) -> Iterator[Axis]:
    """Best first: axes too short for vectors, those of short folds, those that choose a piece, and those
    that choose among interleaved channels."""
    largest = group.largest
    # Those that would have the largest repeated for their small sake have no say.
    nests = [n for n in group.nests if n.size * _MINOR > largest.size or not set(n.axes) <= set(largest.axes)]
    nests = sorted((nest for nest in nests if len(nest.axes) > 1), key=lambda nest: -nest.size)
    for nest in nests:
        yield from reversed(nest.axes[len(without_tiny_tail(nest.axes)) :])
    for nest in nests:
        if nest.kind is Kind.REDUCE:
            yield from (axis for axis in nest.axes[1:] if axis in nest.folded)
        choices = {axis for term in nest.terms if term.op == "inside" for axis in axes_of(term.attr)}
        yield from (axis for axis in nest.axes[1:] if axis in choices)
        for load in nest.loads if nest.kind is Kind.STORE else ():
            strides, size = load.attr.address.terms, load.dtype.size
            members = (axis for axis in nest.axes[:-1] if strides.get(axis) == size)
            yield from (axis for axis in members if strides.get(nest.axes[-1]) == axis.extent * size)


def _unroll(terms: Terms, nest: Nest, axis: Axis) -> list[Nest]:
    if axis not in nest.axes:
        return [nest]
    copies = [nest.substitute(terms, {axis: Index.of(step)}) for step in range(axis.extent)]
    if axis not in nest.folded:
        return copies
    assert nest.combiner
    combine, first = functools.partial(terms.apply, nest.combiner), copies[0]
    totals = list(accumulate([copy.value for copy in copies], combine))
    if nest.kind is Kind.SCAN:
        pairs = zip(copies, totals, strict=True)
        return [replace(copy, value=total, kind=Kind.STORE, combiner=None) for copy, total in pairs]
    value = totals[-1]
    if first.folded or nest.kind is Kind.PARTIAL:
        return [replace(first, value=value)]
    if nest.combiner == "add":  # As in a loop, a sum of -0.0 is 0.0.
        value = combine(value, terms.constant(0, value.dtype))
    return [replace(first, value=value, kind=Kind.STORE, combiner=None)]
