"""An ATen graph as plain data, free of fake tensors, so that it can be pickled and imported many times."""

from __future__ import annotations

import enum
import functools
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from stridewise.ir.dtypes import ALL
from stridewise.ir.graph import Origin

Extent = Any
"""An int, or PyTorch's SymPy expression for a size that varies."""

DTYPES = {getattr(torch, dtype.name): dtype for dtype in ALL}
HOST = torch.device("cpu")


class Meta(NamedTuple):
    """A tensor that kernels can read and write. Strides and offset count elements."""

    dtype: torch.dtype
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]
    offset: Extent
    on_host: bool = False  # It has no axes, and is in host memory though the kernels run on a GPU.


class Unknown(enum.Enum):
    """A value that only PyTorch can handle, or whose contents are not known until it exists."""

    OBJECT, BOOL, INT, FLOAT = range(4)


@dataclass(frozen=True, slots=True)
class Known:
    """A constant, or an integer that follows from the sizes of the inputs."""

    value: Any


@dataclass(frozen=True, slots=True)
class Ref:
    """The value with this number, or one of its items. Inputs are numbered first, then instructions."""

    number: int
    item: int | None = None


class Instruction(NamedTuple):
    """One call. Its `result` is a Meta, an Unknown or a Known, or a list of those."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    origin: Origin | None


@dataclass
class Listing:
    inputs: list[Any] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    # Each symbol's source: an input's slot, then for a tensor "size" or "stride", and the axis.
    symbols: dict[Extent, tuple[Any, ...]] = field(default_factory=dict)
    # By position, the outputs whose axes eager would order otherwise than their Meta does.
    orders: dict[int, tuple[int, ...]] = field(default_factory=dict)
    gradients: list[int] = field(default_factory=list)  # The slots of a backward graph's incoming ones.
    # False if nothing has guarded the inputs' layouts, as in a backward graph.
    guarded: bool = True
    disjoint: bool = False  # Whether the caller checks that no written input overlaps another.
    device: torch.device = HOST  # Where the kernels run. Tensors elsewhere are left to PyTorch.

    def __reduce__(self) -> tuple[Any, ...]:
        stream = io.BytesIO()
        _Pickler(stream).dump(vars(self))
        return _unpickle, (stream.getvalue(),)


def map_nested(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild an op's arguments around `function` of each thing that they hold."""
    if isinstance(tree, list):
        return [map_nested(function, item) for item in tree]
    if type(tree) is tuple or type(tree) is torch.Size:
        return tuple([map_nested(function, item) for item in tree])
    if isinstance(tree, dict):
        return {key: map_nested(function, item) for key, item in tree.items()}
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_nested(found.append, tree)
    return found


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch._ops.OpOverload):
            return _operator, (value.namespace, *value.__name__.split("."))
        if isinstance(value, torch._ops.HigherOrderOperator):
            return _operator, (value.namespace, value.__name__)
        return NotImplemented


def _operator(*path: str) -> Any:
    return functools.reduce(getattr, path, torch.ops)


def _unpickle(data: bytes) -> Listing:
    return Listing(**pickle.loads(data))
