"""Keeps writes through an `expand` from PyTorch's tracer.

It follows them as `base + (new - old)`, which rounds, and makes a NaN of an infinity. So an expansion that
repeats nothing becomes a plain view, and a graph that writes through any other is refused.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stridewise.errors import Untraceable

NAMES = ("expand", "expand_as", "broadcast_to")


def plain_key(source: Any, expanded: Any) -> tuple[Any, ...] | None:
    """The subscript of `source` that gives the same view, if there is one."""
    if not torch.is_tensor(source) or source.layout is not torch.strided:
        return None
    added = expanded.ndim - source.ndim
    pairs = zip((*[1] * added, *source.shape), expanded.shape, strict=True)
    return (*[None] * added, ...) if all(statically_known_true(a == b) for a, b in pairs) else None


def simplify(module: fx.GraphModule) -> None:
    """Do so in a graph of Dynamo's."""
    changed = False
    for node in module.graph.nodes:
        is_method = node.op == "call_method" and node.target in NAMES
        if (is_method or node.target is torch.broadcast_to) and node.args:
            source, expanded = node.args[0].meta.get("example_value"), node.meta.get("example_value")
            if torch.is_tensor(expanded) and (key := plain_key(source, expanded)):
                node.op, node.target = "call_function", operator.getitem
                node.args, node.kwargs, changed = (node.args[0], key), {}, True
    if changed:
        module.recompile()


def refuse_writes(module: fx.GraphModule) -> None:
    """Raise Untraceable if a graph of ATen ops has that sum."""
    aten = torch.ops.aten
    for total in module.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        base, change = total.args[:2]
        while isinstance(change, fx.Node) and change.target in (aten.sum.dim_IntList, aten.view.default):
            change = change.args[0]
        if isinstance(change, fx.Node) and change.target is aten.sub.Tensor:
            new, old = change.args[:2]
            if old is base and _begins_with_expansion(new, base):
                raise Untraceable("it changes a tensor through an expansion of it")


def _begins_with_expansion(node: Any, base: Any) -> bool:
    while isinstance(node, fx.Node) and node.args:
        if node.target is torch.ops.aten.expand.default and node.args[0] is base:
            return True
        node = node.args[0]
    return False
