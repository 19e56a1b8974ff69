"""The elements of an array of any library, on any device, as NumPy sees them."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from stridewise.dispatch.libraries import is_cupy, is_tensor
from stridewise.ir.dtypes import BF16
from stridewise.ir.graph import Alias
from stridewise.ir.interpret import Array, array_view
from stridewise.ir.layout import Layout


def copy_to_host(array: Any) -> Array:
    if not is_tensor(array):
        return np.array(array.get() if is_cupy(array) else array)
    tensor = array.detach().to_dense().cpu()
    if tensor.dtype is sys.modules["torch"].bfloat16:
        return np.array(tensor.float().numpy(), BF16.numpy)
    return np.array(tensor.numpy(force=True))


def bytes_of(tensor: Any) -> Any:
    """A tensor over the whole of its storage."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def read(array: Any, layout: Layout) -> Array:
    """A copy of the elements that lie as `layout` says, from the array's address."""
    return _elements(_on_host(_window(array, layout)), layout).astype(layout.dtype.numpy)


def write(array: Any, layout: Layout, value: Array) -> None:
    window = _window(array, layout)
    host = _on_host(window)
    _elements(host, layout)[...] = value
    if is_tensor(window):
        window.copy_(sys.modules["torch"].from_numpy(host))
    elif is_cupy(window):
        window[...] = sys.modules["cupy"].asarray(host)


def _window(array: Any, layout: Layout) -> Any:
    """The bytes that a layout spans, as an array of the same library."""
    low, span = layout.address().low, layout.span
    if is_tensor(array):
        return bytes_of(array)[array.storage_offset() * array.itemsize + low :][:span]
    if is_cupy(array):
        return type(array)((span,), np.uint8, array.data + low)
    return array_view(array, Alias(np.dtype(np.uint8), (span,), (1,), low, True))


def _on_host(window: Any) -> Array:
    host: Array = window.cpu().numpy() if is_tensor(window) else window.get() if is_cupy(window) else window
    return host


def _elements(window: Array, layout: Layout) -> Array:
    start = layout.offset - layout.address().low
    return array_view(window, Alias(layout.numpy_dtype, layout.shape, layout.strides, start, True))
