"""The rules of TMA descriptors (tiled tensor maps), and `TensorMap`, a descriptor that obeys them.

Axes are listed slowest first, as in NumPy; the driver lists them the other way round.
Interleaving, element strides and packed types are not supported.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stridewise.errors import LayoutError
from stridewise.ir.layout import Shape, TensorSpec, overlapping_axis

ALIGNMENT = 16  # Of the base address, the outer strides and the rows of a box, in bytes.
SHARED_ALIGNMENT = 128
MAX_RANK = 5
MAX_BOX = 256
MAX_REACHED = (
    2**31 - 512
)  # Of an axis. A copy's coordinates are signed 32-bit numbers, and a tile may overhang.
SWIZZLES = (0, 32, 64, 128)  # In the order of the driver's enumeration.


def broken_rules(
    bits: int,
    shape: Sequence[int],
    byte_strides: Sequence[int],
    box: Sequence[int],
    swizzle: int = 0,
    address: int = 0,
) -> list[str]:
    """Every reason why TMA can't copy boxes of this array, whose sizes and strides may be symbolic."""
    return [*_array_rules(bits, shape, byte_strides, address), *_box_rules(bits, len(shape), box, swizzle)]


def _array_rules(bits: int, shape: Sequence[int], strides: Sequence[int], address: int) -> Iterator[str]:
    whole_bytes = bits in (8, 16, 32, 64)
    if not whole_bytes:
        yield f"an element must have 8, 16, 32 or 64 bits, but has {bits}"
    if not 1 <= len(shape) <= MAX_RANK:
        yield f"the rank must be 1 to {MAX_RANK}, but is {len(shape)}"
    if not 0 <= address < 1 << 64:
        yield f"the base address must fit in 64 unsigned bits, but is {address}"
    if address % ALIGNMENT != 0:
        yield f"the base address must be a multiple of {ALIGNMENT}, but is {address}"
    broadcast = False
    for axis, (extent, stride) in enumerate(zip(shape, strides, strict=True)):
        if not 1 <= extent <= 1 << 32:
            yield f"the size of axis {axis} must be 1 to 2**32, but is {extent}"
        if stride == 0 and extent > 1:
            broadcast = True
            yield f"axis {axis} must not be broadcast, but has size {extent} and stride 0"
        elif axis < len(shape) - 1:
            if stride % ALIGNMENT != 0:
                yield f"the stride of axis {axis} must be a multiple of {ALIGNMENT} bytes, but is {stride}"
            if not 0 <= stride < 1 << 40:
                yield f"the stride of axis {axis} must be positive and below 2**40 bytes, but is {stride}"
        elif whole_bytes and stride != bits // 8 and extent > 1:
            yield f"the innermost axis must be contiguous, with a stride of {bits // 8} bytes, not {stride}"
    # The driver's documentation assumes that strides nest, and nothing says what happens otherwise.
    inside = None if broadcast else overlapping_axis(tuple(shape), tuple(strides), bits // 8)
    if inside is not None:
        yield f"axis {inside} must not overlap the faster axes, but its stride is {strides[inside]} bytes"


def _box_rules(bits: int, rank: int, box: Sequence[int], swizzle: int) -> Iterator[str]:
    if len(box) != rank:
        yield f"the box must have the array's rank, {rank}, but has rank {len(box)}"
    for axis, extent in enumerate(box):
        if not 1 <= extent <= MAX_BOX:
            yield f"the box's size on axis {axis} must be 1 to {MAX_BOX}, but is {extent}"
    if swizzle not in SWIZZLES:
        yield f"the swizzle must be 0, 32, 64 or 128 bytes, but is {swizzle}"
    if not box:
        return
    row = box[-1] * bits  # In bits, so that rounding can't let a sub-byte type through.
    found = f"but is {row // 8 if row % 8 == 0 else row / 8} bytes ({box[-1]} elements of {bits} bits)"
    if row % (8 * ALIGNMENT) != 0:
        yield f"the box's innermost dimension must be a multiple of {ALIGNMENT} bytes, {found}"
    if swizzle in SWIZZLES[1:] and row > 8 * swizzle:
        yield f"the box's innermost dimension must fit in the swizzle span of {swizzle} bytes, {found}"


def can_store(row_bytes: int) -> bool:
    """A load stops at an array's last column, but a store writes on to the next multiple of 16 bytes."""
    return row_bytes % ALIGNMENT == 0


def refuse(subject: str, reasons: Sequence[str]) -> None:
    if reasons:
        raise LayoutError("\n  - ".join([f"{subject}:", *reasons]))


@dataclass(frozen=True, init=False)
class TensorMap:
    """A verified TMA descriptor, for copying boxes of an array to and from shared memory.

    `box` is in the spec's axis order, `swizzle` is a span in bytes, and `address` is that of the array's
    first element. Raises LayoutError with every rule that they break.
    """

    spec: TensorSpec
    box: Shape
    swizzle: int
    address: int

    def __init__(self, spec: TensorSpec, box: Sequence[int], swizzle: int = 0, address: int = 0) -> None:
        if not isinstance(spec, TensorSpec):
            raise TypeError(f"expected a TensorSpec, found {type(spec).__name__}")
        box = tuple(map(operator.index, box))
        swizzle, address, layout = operator.index(swizzle), operator.index(address), spec.layout
        refuse(
            f"TMA can't copy {box} boxes of a {spec.shape} array of {spec.dtype} with strides {spec.strides}",
            broken_rules(layout.dtype.bits, layout.shape, layout.strides, box, swizzle, address),
        )
        self.__dict__.update(spec=spec, box=box, swizzle=swizzle, address=address)


def check_copy(
    tensor_map: TensorMap, dtype: Any, shape: Sequence[int], coordinates: int, shared_address: int = 0
) -> None:
    """Raise LayoutError unless a shared buffer and this many coordinates suit a copy of one box."""
    box, reasons = tensor_map.box, []
    if (found := np.dtype(dtype).name) != tensor_map.spec.dtype:
        reasons.append(f"the shared buffer must hold {tensor_map.spec.dtype}, but holds {found}")
    if len(shape) != len(box):
        reasons.append(f"the shared buffer must have the box's rank, {len(box)}, but has rank {len(shape)}")
    elif tuple(shape) != box:
        reasons.append(f"the shared buffer must have the box's shape, {box}, but has shape {tuple(shape)}")
    if coordinates != len(box):
        reasons.append(f"there must be {len(box)} coordinates, one for each axis, not {coordinates}")
    alignment = max(SHARED_ALIGNMENT, 8 * tensor_map.swizzle)  # A swizzle pattern repeats every 8 rows.
    if shared_address % alignment:
        reasons.append(f"the shared buffer must be aligned to {alignment} bytes, but is at {shared_address}")
    refuse("the TMA copy does not match its descriptor", reasons)
