"""Eager's layout for a graph's outputs, which PyTorch's own shape inference sometimes misses.

Pointwise ops follow one rule, which is applied here. Any other op is asked, by running it once for each
layout of its operands that is not plain.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from stridewise.frontend.torch.listing import leaves, map_nested
from stridewise.ir.layout import Shape, dense_strides

_NOT_ITERATED = ("clone", "masked_fill", "ldexp")  # Tagged as pointwise, but with layouts of their own.


class EagerOrders:
    """Follows the layouts that eager would give through a graph's nodes, taken in order."""

    def __init__(self) -> None:
        self.differing: dict[fx.Node, tuple[int, ...]] = {}
        self._probed: dict[fx.Node, Any] = {}
        self._known: dict[str, Any] = {}

    def visit(self, node: fx.Node, is_ours: bool) -> None:
        """`is_ours` says that kernels compute the node, so that a sample of its operands is cheap to try."""
        op: Any = node.target
        if op is operator.getitem:
            source, item = cast(tuple[fx.Node, int], node.args)
            if found := self._probed.get(source):
                self._compare(node, found[item])
        elif type(op) is OpOverload and _is_iterated(op) and _is_tensor(node):
            shape, _ = _geometry(node.meta["val"])
            tensors = [arg for arg in node.args if isinstance(arg, fx.Node) and _is_tensor(arg)]
            if len(shape) > 1:
                self._note(node, iteration_order(shape, [self._broadcast_strides(x, shape) for x in tensors]))
        elif type(op) is OpOverload and self._may_differ(node, is_ours):
            self._probed[node] = self._probe(node)
            self._compare(node, self._probed[node])

    def _may_differ(self, node: fx.Node, is_ours: bool) -> bool:
        op: Any = node.target
        results = [x for x in leaves(node.meta.get("val")) if isinstance(x, torch.Tensor) and x.ndim > 1]
        # On a GPU, an op that dislikes the sample would end the context.
        if not results or not results[0].is_cpu or torch.Tag.nondeterministic_seeded in op.tags:
            return False
        if not self.differing.keys().isdisjoint(node.all_input_nodes):
            return op.is_view or is_ours
        layouts = [_geometry(arg.meta["val"]) for arg in node.all_input_nodes if _is_tensor(arg)]
        return is_ours and not all(_agree(shape, strides, dense_strides(shape)) for shape, strides in layouts)

    def _probe(self, node: fx.Node) -> Any:
        """The strides of the node's results in eager, or None. Repeated layers ask the same."""
        key = repr((node.target, fx.map_arg((node.args, node.kwargs), self._summary)))
        for filler in (0, 1):  # The first is a valid index, and the second a valid divisor.
            if key not in self._known:
                with contextlib.suppress(Exception), _disable_current_modes():
                    args, kwargs = fx.map_arg(
                        (node.args, node.kwargs), functools.partial(self._sample, filler)
                    )
                    self._known[key] = map_nested(_layout_of, cast(Any, node.target)(*args, **kwargs))
        return self._known.setdefault(key, None)

    def _summary(self, node: fx.Node) -> Any:
        value = node.meta["val"]
        return (value.dtype, self._eager_geometry(node)) if _is_tensor(node) else str(value)

    def _compare(self, node: fx.Node, found: Any) -> None:
        if (
            type(found) is _Found
            and _is_tensor(node)
            and not _agree(*_geometry(node.meta["val"]), found.strides)
        ):
            order = sorted(range(len(found.strides)), key=found.strides.__getitem__, reverse=True)
            if not found.is_broadcast:
                self._note(node, tuple(order))

    def _note(self, node: fx.Node, order: tuple[int, ...]) -> None:
        shape, strides = _geometry(node.meta["val"])
        if not _agree(shape, strides, dense_strides(shape, 1, order)):
            self.differing[node] = order

    def _eager_geometry(self, node: fx.Node) -> tuple[Shape, Shape]:
        shape, strides = _geometry(node.meta["val"])
        return shape, dense_strides(shape, 1, self.differing[node]) if node in self.differing else strides

    def _broadcast_strides(self, node: fx.Node, result: Shape) -> Shape:
        shape, strides = self._eager_geometry(node)
        missing = len(result) - len(shape)
        kept = (s * (n == full) for n, s, full in zip(shape, strides, result[missing:], strict=True))
        return (*(0,) * missing, *kept)

    def _sample(self, filler: int, node: fx.Node) -> Any:
        value = node.meta["val"]
        if not _is_tensor(node):
            return value.node.hint
        sample = torch.empty_strided(*self._eager_geometry(node), dtype=value.dtype, device="cpu")
        sample.new_empty(0).set_(sample.untyped_storage()).fill_(filler)
        return sample


@dataclass(frozen=True)
class _Found:
    strides: Shape
    is_broadcast: bool


def _layout_of(result: Any) -> _Found | None:
    if not isinstance(result, torch.Tensor):
        return None
    steps = [stride for extent, stride in zip(result.shape, result.stride(), strict=True) if extent > 1]
    return _Found(result.stride(), 0 in steps)


def _is_iterated(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags and op._opname not in _NOT_ITERATED


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _agree(shape: Shape, ours: Shape, theirs: Shape) -> bool:
    return all(extent < 2 or a == b for extent, a, b in zip(shape, ours, theirs, strict=True))


def _geometry(tensor: Any) -> tuple[Shape, Shape]:
    """The shape and strides in the call being compiled."""
    shape, strides = (
        tuple([n if type(n) is int else n.node.hint for n in numbers])
        for numbers in (tensor.shape, tensor.stride())
    )
    return shape, strides


def iteration_order(shape: Shape, operands: Sequence[Shape]) -> tuple[int, ...]:
    """The axes, slowest first. Of the operands that step along two axes, the first orders them."""

    def slower(a: int, b: int) -> bool | None:
        for strides in operands:
            if strides[a] and strides[b] and (strides[a] != strides[b] or shape[a] > shape[b]):
                return strides[a] >= strides[b]
        return None

    order = list(reversed(range(len(shape))))
    for moving in range(1, len(order)):
        for earlier in reversed(range(moving)):
            verdict = slower(order[earlier], order[moving])
            if verdict:
                order[earlier], order[moving], moving = order[moving], order[earlier], earlier
            elif verdict is not None:
                break
    return tuple(reversed(order))
