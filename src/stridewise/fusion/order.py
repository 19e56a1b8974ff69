"""How a nest should walk memory: the order of its axes, and whether one task can finish a reduction."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from stridewise.fusion.nest import axes_of, estimate, is_tiny, volume
from stridewise.ir.index import Axis, Index, Quotient
from stridewise.ir.sizes import hint, is_static

CORE_CACHE = 1 << 20
"""The bytes of a CPU's second-level cache."""
MAX_ROW = 1 << 18
"""The most elements that a task keeps on chip between passes."""
_MAX_LONE_ROW = 1 << 15  # A longer row is worth sharing between threads, if there are few.
_MAX_STRIP = 32  # Rows that a strip of columns walks down: about what hardware prefetchers follow.
_MAX_BATCHED_STRIP = 2048
_SHORT_GROUP, MANY_ROWS = 64, 32
_TWO_STRIPS = 128  # Columns. Fewer make a single task.


def memory_order(axes: Sequence[Axis], addresses: Iterable[Index]) -> tuple[Axis, ...]:
    """The axes by falling stride. The address that touches most memory decides; of equals, the first."""
    if len(axes) < 2:
        return tuple(axes)
    ranked = [_strides(address) for address in sorted(addresses, key=lambda a: -estimate(set(axes_of(a))))]

    def slower(a: Axis, b: Axis) -> bool | None:
        return next((s[a] > s[b] for s in ranked if a in s and b in s and s[a] != s[b]), None)

    order: list[Axis] = []
    for axis in axes:
        position = len(order)
        for earlier in reversed(range(len(order))):
            verdict = slower(axis, order[earlier])
            if verdict:
                position = earlier
            elif verdict is not None:
                break
        order.insert(position, axis)
    return tuple(order)


def _strides(address: Index) -> dict[Axis, int]:
    strides = {atom: abs(hint(stride)) for atom, stride in address.terms.items() if isinstance(atom, Axis)}
    for atom, stride in address.terms.items():
        if isinstance(atom, Quotient):
            strides = dict.fromkeys(axes_of(atom.numerator), abs(hint(stride))) | strides
    return strides


def without_tiny_tail(axes: Sequence[Axis]) -> Sequence[Axis]:
    """The axes that are left once the tiny innermost ones are unrolled. Vectors run along the last."""
    end = len(axes)
    while end > 1 and is_tiny(axes[end - 1]):
        end -= 1
    return axes[:end]


def folds_columns_in_groups(axes: Sequence[Axis], folded: Collection[Axis]) -> bool:
    """Whether a reduction runs down many rows, and along short groups of columns, as a group norm of
    channels-last images does. Vectors stay full if it folds each column first, and then each group."""
    if len(axes) < 3 or axes[-1] not in folded or axes[-2] in folded:
        return False
    return estimate(axes[-1:]) <= _SHORT_GROUP and estimate(a for a in axes[:-1] if a in folded) >= MANY_ROWS


def should_split(axes: Sequence[Axis], folded: Collection[Axis], cached: int) -> bool:
    """Whether tasks should share each result of a reduction, rather than each take whole results. Up to
    `cached` elements can be walked in any order."""
    length = estimate(folded)
    if length <= _MAX_STRIP and all(map(is_tiny, folded)):
        return False
    looped = without_tiny_tail(axes)
    kept = [axis for axis in looped if axis not in folded]
    if not kept:
        return True
    if looped[-1] in folded:
        return length > (MAX_ROW if estimate(kept) >= 4 else _MAX_LONE_ROW)
    size, limit = volume(axes), cached if estimate(kept) >= _TWO_STRIPS else cached // 16
    if is_static(size) and size <= limit:
        return False
    return length > (_MAX_STRIP if looped[0] in folded else _MAX_BATCHED_STRIP)
