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
from stridewise.runtime.arrays import Arrays, GpuArrays

_STREAMED = 1 << 25  # Elements of float32: several times any processor's cache.
_SIDE = 1024
_REPEATS = 5


def waiter(arrays: Arrays) -> Callable[[], None]:
    """A function that returns once the work that has been queued on these arrays is done."""
    if not isinstance(arrays, GpuArrays):
        return lambda: None
    if _is_torch(arrays):
        return functools.partial(sys.modules["torch"].cuda.synchronize, arrays.ordinal)
    return arrays.on_device(sys.modules["cupy"].cuda.get_current_stream)().synchronize  # type: ignore[no-any-return]


def bandwidth(arrays: Arrays) -> float:
    """Bytes read plus bytes written, by the quicker of a kernel that copies and one that only reads."""
    key = "bandwidth", type(arrays), getattr(arrays, "ordinal", None)
    if key not in _MEASURED:
        x = _ones(arrays, _STREAMED)
        kernels = [(2, Jitted(_copying, Options())), (1, Jitted(_reading, Options()))]
        _MEASURED[key] = max(passes * x.nbytes / _seconds(arrays, run, x) for passes, run in kernels)
    return _MEASURED[key]


def arithmetic(arrays: Arrays) -> float:
    """Operations in the library's own product of float32 matrices."""
    key = "arithmetic", type(arrays), getattr(arrays, "ordinal", None)
    if key not in _MEASURED:
        side = _SIDE * (4 if isinstance(arrays, GpuArrays) else 1)
        _MEASURED[key] = 2 * side**3 / _seconds(arrays, lambda x: x @ x, _ones(arrays, side, side))
    return _MEASURED[key]


_MEASURED: dict[tuple[Any, ...], float] = {}


def _copying(x: Any) -> Any:
    return -x


def _reading(x: Any) -> Any:
    return x.sum()


def _is_torch(arrays: Arrays) -> bool:
    return type(arrays).__module__ == "stridewise.runtime.tensors"


def _ones(arrays: Arrays, *shape: int) -> Any:
    if _is_torch(arrays):
        torch = sys.modules["torch"]
        return torch.ones(shape, dtype=torch.float32, device=getattr(arrays, "ordinal", "cpu"))
    host = np.ones(shape, np.float32)
    return arrays.on_device(sys.modules["cupy"].asarray)(host) if isinstance(arrays, GpuArrays) else host


def _seconds(arrays: Arrays, run: Callable[[Any], Any], x: Any) -> float:
    wait = waiter(arrays)
    return min(timeit.repeat(lambda: (run(x), wait()), number=1, repeat=1 + _REPEATS)[1:])
