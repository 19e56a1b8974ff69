"""Tensors as the arrays of a program that was traced earlier, perhaps by another process, or on NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stridewise.errors import StridewiseError
from stridewise.frontend.numpy.calls import Dialect
from stridewise.frontend.numpy.geometry import alias_of, byte_bounds
from stridewise.frontend.torch.library import conform
from stridewise.frontend.torch.overlap import overlap_test, span_of
from stridewise.ir.dtypes import BY_NAME
from stridewise.ir.graph import Alias
from stridewise.ir.interpret import array_view

_TWINS: dict[Any, Callable[..., Any]] = {np.matmul: torch.matmul, np.dot: torch.matmul}


class TensorDialect(Dialect):
    as_array = staticmethod(lambda value: value)

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def placed(self, known: Any) -> Any:
        if isinstance(known, torch.Tensor):
            return known
        if min(known.strides, default=0) < 0 or not known.dtype.isnative:
            raise StridewiseError(
                "expected NumPy or CuPy arrays, since no tensor can lie as a captured array does"
            )
        return from_numpy(known, getattr(torch, known.dtype.name), self._device)

    def runnable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function not in _TWINS:
            raise StridewiseError(
                f"expected NumPy or CuPy arrays, since the program calls NumPy's {function.__name__}, found "
                "tensors. Convert them, or compile the function on tensors."
            )
        return _TWINS[function]

    def conformed(self, result: Any, expected: Alias) -> Any:
        strides = tuple(stride // result.itemsize for stride in expected.strides)
        return conform(result, result.dtype, expected.shape, strides)

    def layout_of(self, result: Any) -> Alias:
        return layout_of(result)


def layout_of(tensor: torch.Tensor) -> Alias:
    name = str(tensor.dtype).removeprefix("torch.")
    dtype = (
        BY_NAME[name].numpy
        if name in BY_NAME
        else np.dtype(name if hasattr(np, name) else [(name, f"V{tensor.itemsize}")])
    )
    return Alias(
        dtype, tuple(tensor.shape), tuple(stride * tensor.itemsize for stride in tensor.stride()), 0, True
    )


def to_numpy(tensor: torch.Tensor) -> Any:
    """Its elements as raw bytes of their size, with the same strides."""
    plain = tensor.detach().resolve_conj().resolve_neg()
    memory = plain.as_strided((span_of(plain) // plain.itemsize,), (1,)).cpu().view(torch.uint8).numpy()
    return array_view(memory, layout_of(plain)._replace(dtype=np.dtype(f"V{plain.itemsize}")))


def from_numpy(array: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor that lies as the array does, and has the same bytes."""
    size = byte_bounds(alias_of(array))[1] if array.size else array.itemsize
    memory = (
        array_view(array, Alias(np.dtype(np.uint8), (size,), (1,), 0, True))
        if array.size
        else np.zeros(size, np.uint8)
    )
    strides = [stride // array.itemsize for stride in array.strides]
    return torch.from_numpy(memory).view(dtype).to(device).as_strided(array.shape, strides)


def overlaps(tensor: torch.Tensor, *others: torch.Tensor) -> bool:
    return overlap_test(dict.fromkeys(range(len(others) + 1)), {0})((tensor, *others))


def wrapped(run: Callable[..., Any], written: Sequence[int]) -> Callable[..., Any]:
    """A program that refuses what its kernels would get wrong, and tells autograd what it changes."""

    def checked(*inputs: Any) -> Any:
        tensors, records = [x for x in inputs if isinstance(x, torch.Tensor)], torch.is_grad_enabled()
        for tensor in tensors:
            if records and tensor.requires_grad:
                raise StridewiseError(
                    "expected tensors that need no gradient, since this program records none. Call it "
                    "under torch.no_grad(), or detach them."
                )
            if tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
                raise StridewiseError(
                    "expected ordinary tensors, found a lazily negated, conjugated or zero one. Clone it."
                )
        results = run(*inputs)
        if written:
            torch._C._increment_version([inputs[slot] for slot in written])
        return results

    return checked
