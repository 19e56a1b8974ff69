"""Which array library a call's arguments belong to. None is imported here that the caller has not."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.errors import DeviceError
from stridewise.frontend.capture.library import Library, Session
from stridewise.frontend.capture.session import Trace
from stridewise.frontend.numpy import NumpyTracing
from stridewise.frontend.products import Products
from stridewise.runtime.arrays import NDARRAYS, Arrays

Tracer = Callable[[Callable[[Session], Library]], Trace]
"""Traces one call with a library."""


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_cupy(value: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and type(value) is cupy.ndarray


def is_foreign(value: Any) -> bool:
    """Whether it is an array whose layout the native signature can't read."""
    return is_tensor(value) or is_cupy(value)


def trace_arrays(trace: Tracer, values: Sequence[Any], products: Products) -> tuple[Trace, Arrays]:
    """Trace a call on NumPy's or CuPy's arrays."""
    ordinals = {value.data.device_id for value in values if is_cupy(value)}
    if not ordinals:
        return trace(lambda session: NumpyTracing(session, products)), NDARRAYS
    from stridewise.frontend.numpy.cupy import CupyTracing
    from stridewise.runtime.gpu.cupy import CupyArrays

    places = [f"cuda:{ordinal}" for ordinal in sorted(ordinals)]
    places += ["the host"] * any(isinstance(value, np.ndarray) for value in values)
    if len(places) > 1:
        raise DeviceError(
            f"expected all arrays on one device, found them on {' and '.join(places)}. Move them with "
            "cupy.asarray."
        )
    arrays = CupyArrays(ordinals.pop())
    return arrays.on_device(trace)(lambda session: CupyTracing(session, products)), arrays
