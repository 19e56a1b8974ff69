"""The one assignment that NumPy does not carry out as if it had copied the source first.

Between 1-D views that run the same way it copies element by element, so with `x[::2] = x[:5]` it reads
what it has just written. Kernels don't, so such a function is left to NumPy.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from stridewise.errors import Untraceable
from stridewise.frontend.numpy.geometry import is_dynamic
from stridewise.frontend.numpy.inputs import Input
from stridewise.frontend.numpy.tracer import Array
from stridewise.ir.graph import Alias


def require_copy_first(target: Array, source: Any) -> None:
    """Call it after the write, which settles whether the target overlaps other arguments."""
    if type(source) is not Array or target.ndim != 1 or not source.ndim:
        return
    written, read = target.storage.owner, source.storage.owner
    tangled = type(written) is type(read) is Input and written.argument in written.graph.tangled
    if written is not read and not tangled:
        return
    step, source_step = target.alias.strides[0], source.alias.strides[-1]
    if (
        step == source_step
        or not source_step
        or (step < 0) != (source_step < 0)
        or source.alias.shape[-1] <= 1
    ):
        return
    is_known = target.storage is source.storage and not any(map(is_dynamic, (target.alias, source.alias)))
    if not is_known or target.itemsize != source.itemsize or _reads_own_writes(target.alias, source.alias):
        raise Untraceable("it assigns between overlapping 1-D views of different strides")


def _reads_own_writes(target: Alias, source: Alias) -> bool:
    """NumPy goes up through memory, unless the source starts below the target."""
    written, read = (np.sort(x.offset + x.strides[-1] * np.arange(x.shape[-1])) for x in (target, source))
    _, when_written, when_read = np.intersect1d(written, read, assume_unique=True, return_indices=True)
    return bool(np.any(when_written > when_read if read[0] < written[0] else when_written < when_read))
