"""The table of lowering rules, and the Site through which a rule builds nodes.

A rule takes a Site and then every argument of the op's schema, in order, with defaults filled in.
It returns a node or Term for each result; the importer gives them their dtypes and layouts.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch._ops import OpOverload

from stridewise.frontend.composites import Axes, Term
from stridewise.frontend.products import Products
from stridewise.frontend.torch.values import Tensor
from stridewise.ir.dtypes import BOOL, F32, DType
from stridewise.ir.graph import Graph
from stridewise.ir.layout import Layout, Shape

Function = TypeVar("Function", bound=Callable[..., Any])


class Unsupported(Exception):
    """Leaves this use of an op to PyTorch. Its message, if any, tells the user why."""


class Rule(NamedTuple):
    lower: Callable[..., Any]
    is_view: bool  # The results view the first operand. The rule gets that operand's node, and maps it.
    takes_numbers: bool  # A number that is not known until run time may arrive as a tensor with no axes.


RULES: dict[str, Rule] = {}


def rule(names: str, view: bool = False, numbers: bool = False) -> Callable[[Function], Function]:
    """Register a rule for overloads such as `neg` and `add.Tensor`. They are ATen's unless they say."""

    def register(lower: Function) -> Function:
        for name in names.split():
            RULES[name if "::" in name else f"aten::{name}"] = Rule(lower, view, numbers)
        return lower

    return register


def rule_for(target: Any) -> Rule | None:
    return RULES.get(target._name) if type(target) is OpOverload else None


@functools.cache
def _parameters(op: OpOverload) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in op._schema.arguments]


def bind(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [*args, *(kwargs.get(name, default) for name, default in _parameters(op)[len(args) :])]


def wide(dtype: DType) -> DType:
    """The type that arithmetic on a dtype is done in."""
    return F32 if dtype.is_half else dtype


class Site:
    """One use of an op. `dtype` and `shape` are those of its first result."""

    def __init__(
        self, graph: Graph, results: Sequence[Layout | None], device: torch.device, products: Products
    ) -> None:
        self.graph, self.results, self.device, self.products = graph, results, device, products
        self.layout = next(layout for layout in results if layout)
        self.dtype, self.shape = self.layout.dtype, self.layout.shape

    def term(self, value: Any, dtype: DType | None = None, shape: Shape | None = None) -> Term:
        """A tensor or number, cast and broadcast; by default, for arithmetic that gives the result."""
        graph, dtype = self.graph, dtype or wide(self.dtype)
        shape = self.shape if shape is None else shape
        if type(value) is Tensor:
            return Term(graph, graph.broadcast(graph.cast(value.carried, dtype), shape))
        if type(value) is complex or (
            type(value) is float and not dtype.is_float and not math.isfinite(value)
        ):
            raise Unsupported
        return Term(graph, graph.constant(value, dtype, shape))

    def own(self, x: Tensor, dtype: DType | None = None) -> Term:
        """A tensor in its own shape; by default, for arithmetic in its own dtype."""
        return self.term(x, dtype or wide(x.dtype), x.shape)


def require_fits(value: Any, dtype: DType) -> None:
    """Leave a number that overflows the dtype to PyTorch, which knows where that is an error."""
    if type(value) in (int, float) and dtype is not BOOL and math.isfinite(value):
        held = dtype.represent(value)
        if math.isinf(held) if dtype.is_float else held != int(value):
            raise Unsupported


def axis_of(dim: int, rank: int) -> int:
    return dim % max(rank, 1)


def axes_of(dims: int | Sequence[int] | None, rank: int) -> Axes:
    """The axes that a reduction folds. To name none is to name all."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted({dim % rank for dim in dims})) if dims and rank else tuple(range(rank))


def replaced(items: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:axis], *new, *items[axis + 1 :])
