"""Reduces a group to its layout class: contiguous axes become one, and tiny inner axes disappear."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Kind, Nest, Terms, axes_of, index_of, is_tiny, volume
from stridewise.fusion.order import without_tiny_tail
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis, Index, Quotient
from stridewise.ir.sizes import hint, is_static
from stridewise.schedule.tree import MAX_RUN
from stridewise.targets import Target

_LANES, _FLAT_GATHER_COST = 12, 100  # Lanes of a typical vector, given that wide types have fewer.
_SHORT_ROW, _MIN_MASKED_ROW, _REPEATED_ROW = 32, 5, 60
_MAX_UNROLLED_COST = 1600
_GATHER_COST, _STORE_COST = 30, 32


def canonicalise(terms: Terms, group: Group, target: Target) -> Group:
    group = _merge_axes(terms, group)
    if any(nest.is_product for nest in group.nests):
        return group
    rows = None if target.gpu else _short_rows(group)
    if rows and all(_repeats(group, index, rows[1]) for index in _broken_by_rows(group, *rows)):
        return _flatten(terms, group, *rows)
    if not (unrolled := _axes_to_unroll(group)):
        return _flatten(terms, group, *rows) if rows and _is_better_gathered(group, *rows) else group
    nests = group.nests
    for axis in unrolled:
        nests = tuple(copy for nest in nests for copy in _unroll(terms, nest, axis))
    return _merge_axes(terms, Group(nests, group.outer.difference(unrolled)))


def _merge_axes(terms: Terms, group: Group) -> Group:
    neighbours = {pair: None for nest in group.nests for pair in pairwise(nest.axes)}
    if not neighbours:
        return group
    bounds = {
        t.attr for nest in group.nests for t in nest.terms if t.op == "inside" and _bounded_axis(t.attr)
    }
    others = (t for nest in group.nests for t in nest.terms if t.op != "inside" or t.attr not in bounds)
    indices = list(filter(None, map(index_of, others)))
    indices += [nest.target.address for nest in group.nests if nest.target]
    indices += [a.numerator for index in indices for a in index.atoms() if isinstance(a, Quotient)]
    bounded = set(map(_bounded_axis, bounds))
    runs = {axis: [axis] for axis in group.axes}
    for slow, fast in neighbours:
        # A bound on the slower axis is one on both together. Short rows make that worth a mask per lane.
        free = fast not in bounded and (slow not in bounded or hint(fast.extent) <= _SHORT_ROW)
        if (
            free
            and runs[slow][-1] is slow
            and runs[fast][0] is fast
            and _act_as_one(group, indices, slow, fast)
        ):
            run = runs[slow] + runs[fast]
            runs |= dict.fromkeys(run, run)
    merged = {run[0]: (run, Axis(volume(run))) for run in runs.values() if len(run) > 1}
    replacements = {
        axis: Index.of(whole if axis is run[-1] else 0) for run, whole in merged.values() for axis in run
    }
    margins = {}
    for bound in bounds:
        ((axis, sign),) = bound.terms.items()
        if axis in merged:
            run, whole = merged[axis]
            inner = volume(run[1:])
            margins[bound] = Index({whole: sign}, bound.constant * inner + (inner - 1 if sign < 0 else 0))
    return group.substitute(terms, replacements, margins) if replacements else group


def _bounded_axis(margin: Index) -> Axis | None:
    """The axis, if a margin says only that it is at least or at most some number."""
    (atom, sign), *others = margin.terms.items()
    return atom if isinstance(atom, Axis) and not others and is_static(sign) and abs(sign) == 1 else None


def _act_as_one(group: Group, indices: list[Index], slow: Axis, fast: Axis) -> bool:
    roles = [group.outer, *(axes for nest in group.nests for axes in (nest.axes, nest.folded))]
    return all((slow in axes) == (fast in axes) for axes in roles) and all(
        index.terms.get(slow, 0) == index.terms.get(fast, 0) * fast.extent for index in indices
    )


def _short_rows(group: Group) -> tuple[Axis, Axis] | None:
    """The last two axes of a pointwise group, if the last is too short to keep vectors busy."""
    *_, slow, fast = None, None, *group.largest.axes
    alike = all(nest.kind is Kind.STORE and set(nest.axes) == group.outer for nest in group.nests)
    return (
        (slow, fast)
        if slow and fast and alike and is_static(fast.extent) and fast.extent <= _REPEATED_ROW
        else None
    )


def _broken_by_rows(group: Group, slow: Axis, fast: Axis) -> list[Index]:
    indices = {index for nest in group.nests for index in nest.indices()}
    return [i for i in indices if not i.is_affine or not _act_as_one(group, [i], slow, fast)]


def _repeats(group: Group, index: Index, fast: Axis) -> bool:
    """Whether an index is only ever the address of a contiguous row that is broadcast."""
    users = [term for nest in group.nests for term in nest.terms if index_of(term) == index]
    return bool(users) and all(_is_whole(term) and index.terms == {fast: term.dtype.size} for term in users)


def _is_whole(term: Node) -> bool:
    return term.op == "load" and term.args[0].op == "constant"


def period_of(load: Node, lane: Axis) -> int | None:
    """The n of a load of element `lane % n` of a short row."""
    terms, size = load.attr.address.terms, load.dtype.size
    for n in (atom.divisor for atom in terms if isinstance(atom, Quotient) and is_static(atom.divisor)):
        if n <= _REPEATED_ROW and _is_whole(load) and terms == (Index.of(lane) % n * size).terms:
            return n
    return None


def _is_better_gathered(group: Group, slow: Axis, fast: Axis) -> bool:
    """Whether a body too long to unroll gains more from full vectors than it pays in gathers."""
    cost, gathers = sum(nest.cost for nest in group.nests), len(_broken_by_rows(group, slow, fast))
    return (cost + _FLAT_GATHER_COST * gathers) * fast.extent < cost * _LANES


def _flatten(terms: Terms, group: Group, slow: Axis, fast: Axis) -> Group:
    both = Index.of(Axis(slow.extent * fast.extent))
    return group.substitute(terms, {slow: both // fast.extent, fast: both % fast.extent})


def _axes_to_unroll(group: Group) -> list[Axis]:
    in_order = {axis for nest in group.nests if nest.kind is Kind.SCATTER for axis in nest.sequential}
    chosen: list[Axis] = []
    for axis in dict.fromkeys(_worth_unrolling(group)):
        if is_tiny(axis) and axis not in in_order and not _is_better_masked(group, axis):
            copies = [volume(a for a in (*chosen, axis) if a in nest.axes) for nest in group.nests]
            if (
                sum(n * _compile_cost(nest) for n, nest in zip(copies, group.nests, strict=True))
                <= _MAX_UNROLLED_COST
            ):
                chosen.append(axis)
    return chosen


def _is_better_masked(group: Group, axis: Axis) -> bool:
    """Whether one short vector for each row beats the gathers that unrolling would leave."""
    if axis.extent < _MIN_MASKED_ROW or any(
        axis in nest.folded or axis not in nest.axes[1:][-1:] for nest in group.nests
    ):
        return False
    for nest in group.nests:
        for load in nest.loads:
            strides, size = load.attr.address.terms, load.dtype.size
            pitch = hint(strides.get(nest.axes[-2], 0))
            gathered = load.args[0].op != "constant" or not 0 < pitch <= MAX_RUN * size
            if strides.get(axis) == size and (pitch or not load.attr.address.is_affine) and gathered:
                return True
    return False


def _compile_cost(nest: Nest) -> int:
    """Once unrolled, a store needs shuffles and a masked or indexed load a gather, all slow to compile."""
    gathers = sum(len(load.args) > 1 or load.args[0].op != "constant" for load in nest.loads)
    return max(nest.cost + _GATHER_COST * gathers, _STORE_COST * (not nest.folded))


def _worth_unrolling(group: Group) -> Iterator[Axis]:
    """Best first: axes too short for vectors, those of short folds, and those that choose a piece."""
    nests = sorted((nest for nest in group.nests if len(nest.axes) > 1), key=lambda nest: -nest.size)
    for nest in nests:
        yield from reversed(nest.axes[len(without_tiny_tail(nest.axes)) :])
    for nest in nests:
        if nest.kind is Kind.REDUCE:
            yield from (axis for axis in nest.axes[1:] if axis in nest.folded)
        choices = {axis for term in nest.terms if term.op == "inside" for axis in axes_of(term.attr)}
        yield from (axis for axis in nest.axes[1:] if axis in choices)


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
