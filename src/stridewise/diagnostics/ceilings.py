"""The best that a device does, measured once in each process: bytes and operations a second."""

from __future__ import annotations

import functools
import sys
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.dispatch.jitted import Jitted
from stridewise.options import Options
from stridewise.runtime.arrays import Arrays, GpuArrays, are_tensors

_STREAMED = 1 << 25  # Elements of float32: several times any processor's cache.
_SIDE = 1024
_REPEATS = 5


def _once_for_each_device(measure: Callable[[Arrays], float]) -> Callable[[Arrays], float]:
    measured: dict[tuple[type, int | None], float] = {}

    @functools.wraps(measure)
    def ceiling(arrays: Arrays) -> float:
        if (key := (type(arrays), getattr(arrays, "ordinal", None))) not in measured:
            measured[key] = measure(arrays)
        return measured[key]

    return ceiling


def waiter(arrays: Arrays) -> Callable[[], None]:
    """A function that returns once the work that has been queued on these arrays is done."""
    if not isinstance(arrays, GpuArrays):
        return lambda: None
    if are_tensors(arrays):
        return functools.partial(sys.modules["torch"].cuda.synchronize, arrays.ordinal)
    return arrays.on_device(sys.modules["cupy"].cuda.get_current_stream)().synchronize  # type: ignore[no-any-return]


@_once_for_each_device
def bandwidth(arrays: Arrays) -> float:
    """Bytes read plus bytes written, by the quicker of a kernel that copies and one that only reads."""
    x = _ones(arrays, _STREAMED)
    kernels = [(2, Jitted(_copying, Options())), (1, Jitted(_reading, Options()))]
    return float(max(passes * x.nbytes / _seconds(arrays, run, x) for passes, run in kernels))


@_once_for_each_device
def arithmetic(arrays: Arrays) -> float:
    """Operations in the library's own product of float32 matrices."""
    side = _SIDE * (4 if isinstance(arrays, GpuArrays) else 1)
    return 2 * side**3 / _seconds(arrays, lambda x: x @ x, _ones(arrays, side, side))


def _copying(x: Any) -> Any:
    return -x


def _reading(x: Any) -> Any:
    return x.sum()


def _ones(arrays: Arrays, *shape: int) -> Any:
    if are_tensors(arrays):
        torch = sys.modules["torch"]
        return torch.ones(shape, dtype=torch.float32, device=getattr(arrays, "ordinal", "cpu"))
    host = np.ones(shape, np.float32)
    return arrays.on_device(sys.modules["cupy"].asarray)(host) if isinstance(arrays, GpuArrays) else host


def _seconds(arrays: Arrays, run: Callable[[Any], Any], x: Any) -> float:
    wait = waiter(arrays)
    return min(timeit.repeat(lambda: (run(x), wait()), number=1, repeat=1 + _REPEATS)[1:])
