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
from stridewise.ir.graph import Alias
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


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_foreign(value)


def is_plain_array(value: Any) -> bool:
    """Whether it is an array of no subclass with a meaning of its own, and its strides say where it lies."""
    if is_tensor(value):
        torch = sys.modules["torch"]
        is_strided = value.layout is torch.strided and not value.is_nested
        return is_strided and type(value) in (torch.Tensor, torch.nn.Parameter)
    return type(value) in (np.ndarray, np.memmap) or is_cupy(value)


def layout_of(array: Any) -> Alias:
    """Of any library's array."""
    if is_tensor(array):
        from stridewise.pytorch import hosting

        return hosting.layout_of(array)
    return Alias(array.dtype, array.shape, array.strides, 0, is_cupy(array) or array.flags.writeable)


def foreign_signature(array: Any) -> tuple[Any, ...]:
    """What the native signature would hold, and the device."""
    if is_tensor(array):
        return array.dtype, array.shape, array.stride(), array.device
    return layout_of(array), array.data.device_id if is_cupy(array) else None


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
