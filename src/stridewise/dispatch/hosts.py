"""Where a graph runs that was traced on other arrays, or on none: the library and device of a call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stridewise.dispatch.libraries import is_cupy, is_tensor
from stridewise.errors import DeviceError
from stridewise.frontend.numpy.calls import Dialect, NumpyCallee
from stridewise.ir.graph import Callee
from stridewise.runtime.arrays import NDARRAYS, Arrays


@dataclass(frozen=True, eq=False)
class Host:
    """How a program makes a library's arrays, and how it calls that library."""

    arrays: Arrays
    dialect: Dialect

    @property
    def overlaps(self) -> Callable[..., Any]:
        return self.arrays.overlaps

    def callee(self, callee: Callee) -> Callee:
        if type(self.dialect) is Dialect or not isinstance(callee, NumpyCallee):
            return callee
        return replace(callee, function=callee.call.bind(callee.name, self.dialect))

    def placed(self, constant: Any) -> Any:
        on_device = getattr(self.arrays, "on_device", lambda function: function)
        return on_device(self.dialect.placed)(constant)

    def wrapped(self, run: Callable[..., Any], written: Sequence[int]) -> Callable[..., Any]:
        """A linked program, with whatever the library needs around each call."""
        return run


class _TensorHost(Host):
    @property
    def overlaps(self) -> Callable[..., Any]:
        from stridewise.pytorch import hosting

        return hosting.overlaps

    def wrapped(self, run: Callable[..., Any], written: Sequence[int]) -> Callable[..., Any]:
        from stridewise.pytorch import hosting

        return hosting.wrapped(run, written)


NUMPY = Host(NDARRAYS, Dialect())


def host_of(arrays: Sequence[Any], device: str | None) -> Host:
    """For a call of a graph that was traced on NumPy's arrays, or on tensors on a `device`."""
    if device:
        for array in arrays:
            holds_number = is_tensor(array) and not array.ndim and array.is_cpu  # So one is passed.
            if (place := _place_of(array)) != f"tensors on {device}" and not holds_number:
                raise DeviceError(
                    f"expected tensors on {device}, as the program was compiled for, found {place}"
                )
        return tensor_host(sys.modules["torch"].device(device))
    places = list(dict.fromkeys(map(_place_of, arrays)))
    if len(places) > 1:
        raise DeviceError(
            f"expected arrays of one library on one device, found {' and '.join(places)}. An array that the "
            "function captures counts too, until the program is saved and loaded."
        )
    if arrays and is_tensor(arrays[0]):
        return tensor_host(arrays[0].device)
    if arrays and is_cupy(arrays[0]):
        return _cupy_host(sys.modules["cupy"], arrays[0].data.device_id)
    return NUMPY


@functools.cache
def tensor_host(device: Any) -> Host:
    from stridewise.pytorch.hosting import TensorDialect
    from stridewise.runtime.tensors import tensors_on

    if device.type not in ("cpu", "cuda"):
        raise DeviceError(f"expected tensors on the CPU or a GPU, found them on {device}")
    return _TensorHost(tensors_on(device), TensorDialect(device))


@functools.cache
def _cupy_host(cupy: Any, ordinal: int) -> Host:
    from stridewise.frontend.numpy.cupy import CupyDialect
    from stridewise.runtime.gpu.cupy import CupyArrays

    return Host(CupyArrays(ordinal), CupyDialect())


def _place_of(array: Any) -> str:
    if is_tensor(array):
        return f"tensors on {array.device}"
    return f"CuPy arrays on cuda:{array.data.device_id}" if is_cupy(array) else "NumPy arrays"
