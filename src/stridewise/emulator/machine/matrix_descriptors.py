"""Where a warpgroup's multiply finds an operand in shared memory: the manual's canonical layouts.

An operand of 16-bit elements is made of 8 x 8 *cores*, two along k. A core's rows are 16 bytes each, and
lie one swizzle span apart. They run along k if the operand is k-major, and along m or n otherwise.
"""

from __future__ import annotations

import numpy as np

from stridewise.emulator.faults import Array, Kind, require
from stridewise.emulator.machine.shared import swizzled

_SPANS = np.array([16, 128, 64, 32])  # By the top two bits. A span of one row permutes nothing.
_FIELD = 0x3FFF
_KNOWN_BITS = _FIELD | _FIELD << 16 | _FIELD << 32 | -1 << 62


def row_addresses(threads: Array, descriptors: Array, cores: Array, k_major: bool) -> Array:
    """By warp, core along m or n, core along k, and row. Each warp has a thread, a descriptor and `cores`."""
    require(
        descriptors & ~_KNOWN_BITS == 0,
        threads,
        Kind.MATRIX_DESCRIPTOR,
        lambda k: f"{int(descriptors[k]) % 2**64:#018x} sets reserved bits, or a base offset (not emulated)",
    )
    words = descriptors[:, None, None]
    start, leading, stride = ((words >> at & _FIELD) << 4 for at in (0, 16, 32))
    span, across, along = _SPANS[words >> 62 & 3], cores[:, :, None], np.arange(2)
    if k_major:
        offsets = across * stride + along * 16
    else:
        atom, within = np.divmod(across, span // 16)
        offsets = atom * leading + within * 16 + along * stride
    corners = start + np.where(span == 16, across * stride + along * leading, offsets)
    require(
        ((span == 16) | (corners % (8 * span) < span)).all(axis=(1, 2)),
        threads,
        Kind.MISALIGNED,
        lambda k: (
            f"the patterns of a {span.flat[k]}-byte swizzle must start at multiples of {8 * span.flat[k]}"
        ),
    )
    return swizzled(corners[..., None] + np.arange(8) * span[..., None], span[..., None])


def matrices(elements: Array, k_major: bool) -> Array:
    """The elements of those rows, by warp, m or n, and k."""
    order = (0, 1, 3, 2, 4) if k_major else (0, 1, 4, 2, 3)
    return elements.reshape(len(elements), -1, 2, 8, 8).transpose(order).reshape(len(elements), -1, 16)
