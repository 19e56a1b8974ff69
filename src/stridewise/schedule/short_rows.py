"""Rows that a CPU covers in a few steps, which it unrolls.

Such a row's time is the latency of its folds. So it has no loop and no compensated sum, its values stay in
registers from one pass to the next, and several rows may be interleaved to hide what latency is left.
"""

from __future__ import annotations

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import TaskAxis
from stridewise.ir.index import Axis
from stridewise.ir.sizes import ceil_div, is_static, round_up
from stridewise.targets import Target

_MAX_LENGTH, _MAX_STEPS, _MAX_COST = 256, 16, 480
_FOLD_COST = 10  # Of folding a vector's lanes.


def steps_along(group: Group, row: Axis, cpu: Target) -> int:
    """0 if the row is not short."""
    if isinstance(row, TaskAxis) or not is_static(row.extent) or row.extent > _MAX_LENGTH:
        return 0
    nests = [nest for nest in group.nests if row in nest.axes]
    steps: int = ceil_div(row.extent * max(nest.widest for nest in nests), cpu.vector_bytes)
    return steps * (steps <= min(max(_MAX_COST // sum(nest.cost for nest in nests), 2), _MAX_STEPS))


def rounded_length(row: Axis, cpu: Target) -> int:
    """To the fewest lanes that a vector has, so that one kernel serves several lengths."""
    length: int = round_up(row.extent, cpu.vector_bytes // 8)
    return length


def rows_together(group: Group, row: Axis, cpu: Target) -> int:
    """How many are worth interleaving."""
    steps = steps_along(group, row, cpu)
    cost = sum(n.cost * (steps if row in n.axes else 1) + _FOLD_COST * bool(n.folded) for n in group.nests)
    most = min(_MAX_STEPS * cpu.vector_registers // 32 // steps, _MAX_COST // cost)
    waits = sum(bool(nest.folded) for nest in group.nests) > 1  # The core hides a lone fold by itself.
    return next((rows for rows in (4, 2) if rows <= most and waits), 1)
