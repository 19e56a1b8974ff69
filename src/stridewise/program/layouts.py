"""Arrays that lie as specs say: to trace with, and for the results of a call that had to run plainly."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.errors import StridewiseError
from stridewise.frontend.capture.trees import leaves, map_leaves
from stridewise.frontend.numpy.geometry import NumpyArray, Placeholder
from stridewise.ir.layout import Layout, TensorSpec

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # mmap names this flag only from Python 3.13.


def placeholder(spec: TensorSpec) -> NumpyArray:
    return _zeros(spec.layout, Placeholder)


def _zeros(layout: Layout, memory: type[mmap.mmap] = mmap.mmap) -> NumpyArray:
    """An array that costs no memory until it is written."""
    pages = memory(-1, layout.span + 1, mmap.MAP_PRIVATE | mmap.MAP_ANON | _NO_RESERVE)
    start = -layout.address().low if layout.span else 0
    return np.ndarray(layout.shape, layout.dtype.numpy, pages, start, layout.strides)


def require_outputs(outputs: Sequence[TensorSpec]) -> None:
    """Refuse an `outputs=` that results can't be written to."""
    if not isinstance(outputs, Sequence):
        raise StridewiseError(f"expected a list with a TensorSpec for each array result, found {outputs!r}")
    for number, spec in enumerate(outputs):
        if not isinstance(spec, TensorSpec):
            raise StridewiseError(f"expected a TensorSpec for output {number}, found {spec!r}")
        spec.require_writable(f"output {number}")


def laid_out(result: Any, outputs: Sequence[TensorSpec]) -> Any:
    """The result, with the layouts that were asked for even if this call had to run plainly."""
    arrays = [leaf for leaf in leaves(result) if isinstance(leaf, (np.ndarray, np.generic))]
    if len(arrays) != len(outputs) or all(map(_lies_as, arrays, outputs)):
        return result
    specs = iter(outputs)

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, (np.ndarray, np.generic)) or _lies_as(leaf, spec := next(specs)):
            return leaf
        home = _zeros(spec.layout_at(leaf.shape))
        home[...] = leaf
        return home

    return map_leaves(moved, result)


def _lies_as(array: Any, spec: TensorSpec) -> bool:
    return (
        not array.ndim
        or array.ndim != len(spec.shape)
        or array.strides == spec.layout_at(array.shape).strides
    )
