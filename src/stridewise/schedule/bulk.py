"""Bulk copies (TMA): which operands can have them and why not, and the pipeline that runs them.

A task walks its tile in steps. For each step, boxes of each chosen operand arrive in a slot of the team's
shared memory while earlier steps compute, and results leave from another slot.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Access, Buffer, Kind, is_masked
from stridewise.ir import sizes
from stridewise.ir.dtypes import DType
from stridewise.ir.index import Axis
from stridewise.schedule.operands import Parameter
from stridewise.schedule.stages import Stage
from stridewise.schedule.tree import BULK_ALIGNMENT, PIPELINE_DEPTH
from stridewise.targets.tensor_map import (
    ALIGNMENT,
    MAX_BOX,
    MAX_RANK,
    MAX_REACHED,
    broken_rules,
    can_store,
    refuse,
)

_STEP_BYTES = 8 << 10  # Over all of a warp's operands.
_STEPS = 8


class MapOperand(NamedTuple):
    """What the launcher needs to encode a tensor map. Axes are slowest first; strides count bytes."""

    buffer: Buffer
    offset: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 0

    @property
    def base(self) -> Parameter:
        return Parameter(self.offset, self.buffer)


class Bulk(NamedTuple):
    """Each step takes `chunk` indices of the axis `stepped`, and `columns` of the last of `axes`."""

    axes: list[Axis]
    stepped: Axis
    chunk: int
    columns: int
    box: tuple[int, ...]
    loads: list[Access]
    stores: list[Access]

    def tiles(self) -> dict[Axis, int]:
        return dict.fromkeys(self.axes, 1) | {self.axes[-1]: self.columns, self.stepped: self.chunk * _STEPS}

    def slot_bytes(self, access: Access) -> int:
        rows = 1 if len(self.axes) == 1 else self.chunk
        return sizes.round_up(rows * self.columns * access.dtype.size, BULK_ALIGNMENT)

    @property
    def shared_bytes(self) -> int:
        step = sum(map(self.slot_bytes, self.loads + self.stores))
        return BULK_ALIGNMENT + PIPELINE_DEPTH * step


def map_operand(access: Access, axes: list[Axis], box: tuple[int, ...], swizzle: int = 0) -> MapOperand:
    """A descriptor that obeys every rule but that of its array's address, which each launch checks."""
    (shape, strides), offset = _layout(access, axes), access.address.constant
    broken = broken_rules(access.dtype.bits, shape, strides, box, swizzle, offset % ALIGNMENT)
    refuse("a kernel's TMA descriptor is illegal", broken)
    return MapOperand(access.buffer, offset, access.dtype, shape, strides, box, swizzle)


def _layout(access: Access, axes: list[Axis]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(axis.extent for axis in axes), tuple(access.address.terms[axis] for axis in axes)


def plan_bulk(
    group: Group, stages: list[Stage], outer: list[Axis], stored: set[Buffer], room: int
) -> tuple[Bulk | None, dict[Buffer, str]]:
    """A plan that fits `room` bytes of shared memory, if any load is eligible; and why the others are not."""
    inner = frozenset().union(*(stage.inner for stage in stages))
    axes = [*outer, *inner]
    loads = group.inputs
    if reason := _kernel_refusal(group, axes, inner):
        return None, dict.fromkeys((load.attr.buffer for load in loads), reason)
    reasons = {load: "; ".join(refusals(load.attr, axes, is_masked(load))) for load in loads}
    refused = {load.attr.buffer: reason for load, reason in reasons.items() if reason}
    chosen = list({load.attr: None for load, reason in reasons.items() if not reason})
    if not chosen:  # Before the tile arithmetic, which divides by their bytes.
        return None, refused
    results = {n.target: None for n in group.nests if n.target and n.target.buffer in stored}
    stores = [
        access
        for access in results
        if not any(refusals(access, axes, False)) and can_store(axes[-1].extent * access.dtype.size)
    ]
    bulk = _steps(axes, bool(inner), chosen, stores)
    if bulk.shared_bytes > room:
        return None, refused | {access.buffer: "its rows don't fit in shared memory" for access in chosen}
    return bulk, refused


def _kernel_refusal(group: Group, axes: list[Axis], inner: frozenset[Axis]) -> str | None:
    if any(nest.kind in (Kind.PARTIAL, Kind.SCAN, Kind.SCATTER) for nest in group.nests):
        return "only the tile and row schedules have a copy pipeline"
    if len(inner) > 1 or len(axes) == len(inner) or (inner and axes[-1] is not group.largest.axes[-1]):
        return "the kernel's loops don't form rows"
    return f"the kernel has more than {MAX_RANK} axes" if len(axes) > MAX_RANK else None


def refusals(access: Access, axes: list[Axis], masked: bool) -> Iterator[str]:
    """Why TMA can't copy an access over these axes, whatever the box."""
    if not access.address.is_affine or masked or access.swapped:
        yield "it is gathered, masked or byte-swapped"
    elif set(access.address.terms) != set(axes):
        yield "it is broadcast"
    else:
        shape, strides = _layout(access, axes)
        box = (*[1] * (len(axes) - 1), ALIGNMENT)  # Boxes are whole multiples of this one.
        start = access.address.constant % ALIGNMENT
        yield from broken_rules(access.dtype.bits, shape, strides, box, address=start)
        if any(extent > MAX_REACHED for extent in shape):
            yield "it is too long for 32-bit coordinates"


def _steps(axes: list[Axis], whole_rows: bool, loads: list[Access], stores: list[Access]) -> Bulk:
    element_bytes = sum(access.dtype.size for access in loads + stores)
    points, extent = max(_STEP_BYTES // element_bytes // MAX_BOX, 1) * MAX_BOX, axes[-1].extent
    rows, width = 1, MAX_BOX
    if len(axes) > 1 and sizes.is_static(extent) and extent <= MAX_BOX:
        columns = width = sizes.round_up(extent, ALIGNMENT)
        rows = min(points // width, MAX_BOX)
    else:
        columns = sizes.round_up(extent, MAX_BOX) if whole_rows else points
    if len(axes) == 1:
        return Bulk(axes, axes[0], columns, columns, (width,), loads, stores)
    return Bulk(axes, axes[-2], rows, columns, (*[1] * (len(axes) - 2), rows, width), loads, stores)
