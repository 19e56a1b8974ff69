"""How a program makes and views the arrays of one library, and how it does so for NumPy."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import Any

from stridewise.ir import sizes
from stridewise.ir.graph import Alias
from stridewise.ir.layout import Layout, Shape
from stridewise.runtime import entry
from stridewise.runtime.native import runtime

_MAX_VIEWERS = 64

Recipe = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function and its last arguments, among which numbers, and tuples of them, may be symbolic."""


class Arrays:
    input_kind: int = entry.InputKind.ARRAY
    openmp: tuple[int, ...] = (0, 0, 0)  # The functions that lend the library's threads (see `entry`).

    @property
    def signature(self) -> Callable[..., Any]:
        """A function of arrays whose results are equal where their types and layouts are."""
        return runtime().signature

    @property
    def overlaps(self) -> Callable[..., Any]:
        """A function that tells whether the bounds of one array meet those of any that follow it."""
        return runtime().overlaps

    def address(self, array: Any) -> int:
        """Of an array's first element."""
        return int(array.ctypes.data)

    def new(self, layout: Layout) -> Recipe | None:
        """How to make an array; None if the launcher can."""
        return None

    def view(self, alias: Alias) -> Recipe:
        """How to view an array, which is the function's first argument."""
        if sizes.is_static(tuple(alias)):
            return _viewer(*alias), ()
        viewer = functools.lru_cache(maxsize=_MAX_VIEWERS)(_viewer)
        return lambda base, place: viewer(alias.dtype, *place, alias.writeable)(base), (alias[1:4],)


def _viewer(dtype: Any, shape: Shape, strides: Shape, offset: int, writeable: bool) -> Callable[..., Any]:
    words = [offset, entry.WRITEABLE * writeable, id(dtype), len(shape), *shape, *strides]
    return runtime().builtin("view", words, dtype)


class GpuArrays(Arrays, abc.ABC):
    """A library's arrays on one GPU. Their memory is the library's, and so is the stream."""

    ordinal: int
    hip_library: str | None = None  # On an AMD GPU: a file of the library's that is linked with HIP.
    operand = "{}"  # The Python that turns an array into what `input_kind` says.

    @abc.abstractmethod
    def stream(self) -> Recipe:
        """How to get the handle of the caller's current stream on the device."""

    @abc.abstractmethod
    def devices(self) -> tuple[int, Callable[[], int], Callable[[int], Any]]:
        """How many there are, how to get the current one, and a context manager that changes it."""

    def on_device(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """The same function, but with this device current while it runs, as the recipes need."""
        ordinal, (count, current, using) = self.ordinal, self.devices()

        def guarded(*inputs: Any) -> Any:
            if current() == ordinal:
                return run(*inputs)
            with using(ordinal):
                return run(*inputs)

        return guarded if count > 1 else run


NDARRAYS = Arrays()


def are_tensors(arrays: Arrays) -> bool:
    """Asked without importing PyTorch."""
    return type(arrays).__module__ == "stridewise.runtime.tensors"
