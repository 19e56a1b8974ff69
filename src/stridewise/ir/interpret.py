"""The reference meaning of a graph: each node evaluated in NumPy, with nothing fused.

Tracers use it to learn what a library call returns, and tests use it as an oracle.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from stridewise.ir.graph import Alias, Graph, Node, evaluate_pointwise
from stridewise.ir.index import Index, Position, dot
from stridewise.ir.layout import Layout, Shape
from stridewise.ir.ops import OPS

Array = np.ndarray[Any, np.dtype[Any]]


def array_view(base: Array, alias: Alias) -> Array:
    """A view of `base`'s memory, which it keeps alive."""
    interface = {
        "data": (base.__array_interface__["data"][0] + alias.offset, not alias.writeable),
        "typestr": f"|V{alias.dtype.itemsize}",
        "shape": alias.shape,
        "strides": alias.strides,
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, base=base)).view(alias.dtype)


def _elements(base: Array, layout: Layout) -> Array:
    return array_view(base, Alias(layout.numpy_dtype, layout.shape, layout.strides, layout.offset, True))


def _grid(index: Index, shape: Shape) -> Array:
    axes = {Position(k, shape[k]): axis for k, axis in enumerate(np.indices(shape, sparse=True))}
    return np.broadcast_to(np.asarray(index.evaluate(axes), np.int64), shape)


def _view(x: Array, index: Sequence[Index], shape: Shape) -> Array:
    """An affine view takes no memory, so the factors of a product can be as large as its work."""
    address = dot(index, x.strides)
    if not address.is_affine:
        return np.broadcast_to(x[tuple(_grid(i, shape) for i in index)], shape)
    strides = tuple(address.terms.get(Position(k, extent), 0) for k, extent in enumerate(shape))
    return array_view(x, Alias(x.dtype, shape, strides, address.constant, False))


def distinct(x: Array, but: int | None = None) -> Array:
    """The array with each broadcast axis, but one, cut down to a single element."""
    return x[(*(slice(None if stride or k == but else 1) for k, stride in enumerate(x.strides)), ...)]


def contract(a: Array, b: Array, axis: int) -> Array:
    """The sum of `a * b` along an axis. The other axes broadcast."""
    axes = list(range(a.ndim))
    return np.asarray(np.einsum(a, axes, b, axes, [k for k in axes if k != axis], optimize=True))


class Interpreter:
    """Evaluates nodes on demand and remembers them. `inputs` holds an array or number for each slot."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs = inputs
        self.values: dict[Node, Any] = {}

    def value(self, root: Node) -> Any:
        """The value of a node, as the inputs are now. No write takes place."""
        pending = [root]
        with np.errstate(all="ignore"):
            while pending:
                node = pending[-1]
                if missing := [arg for arg in node.args if arg not in self.values]:
                    pending += missing
                elif pending.pop() not in self.values:
                    self.values[node] = self._evaluate(node, *(self.values[arg] for arg in node.args))
        return self.values[root]

    def run(self, graph: Graph, outputs: Sequence[Node]) -> list[Any]:
        """Run a whole graph, effects included."""
        for epoch in range(graph.epoch + 1):
            nodes = [node for node in graph.nodes if node.epoch == epoch]
            for node in nodes:
                self.value(node)
            for node in nodes:
                if node.op == "write":
                    _elements(self.values[node.args[1]], node.attr)[...] = self.values[node.args[0]]
        return [self.values[node] for node in outputs]

    def _evaluate(self, node: Node, *args: Any) -> Any:
        dtype, shape, attr = node.dtype.numpy, node.shape, node.attr
        match node.op:
            case "constant" | "undefined":
                return np.broadcast_to(np.array(0 if attr is None else attr, dtype), shape)
            case "argument":
                return self.inputs[attr]
            case "scalar":
                return np.array(self.inputs[attr], dtype)
            case "iota":
                return _grid(attr, shape)
            case "read":
                return _elements(args[0], attr).astype(dtype)
            case "view":
                return _view(np.asarray(args[0]), attr, shape)
            case "cast":
                return np.broadcast_to(evaluate_pointwise("cast", node.dtype, [distinct(args[0])]), shape)
            case "gather":
                return np.asarray(args[0][args[1:]])
            case "place":
                result = args[0].copy()
                box = zip(*attr, args[1].shape, strict=True)
                result[tuple(slice(start, start + step * n, step) for start, step, n in box)] = args[1]
                return result
            case "scatter":
                result = args[0].copy()
                store: Any = np.ndarray.__setitem__ if attr is None else _combiner(attr).at
                store(result, tuple(index.ravel() for index in args[2:]), args[1].ravel())
                return result
            case "reduce":
                wide = np.float64 if node.dtype.is_float and attr[0] == "add" else dtype
                return np.asarray(_combiner(attr[0]).reduce(args[0], attr[1], wide)).astype(dtype)
            case "strided":
                return args[0]
            case "contract":
                (axis,) = attr[1]
                left, right = (distinct(factor, axis) for factor in args)
                return np.broadcast_to(contract(left, right, axis), shape)
            case "scan":
                return _combiner(attr[0]).accumulate(args[0], attr[1][0], dtype)
            case "buffer":
                result = np.ndarray(shape, attr.numpy_dtype, np.empty(attr.span, np.uint8), 0, attr.strides)
                result[...] = args[0]
                return result
            case "alias":
                return array_view(args[0], attr)
            case "call":
                operands = zip(node.args, args, strict=True)
                return attr.function(*(self.inputs[n.attr] if n.op == "scalar" else x for n, x in operands))
            case "result":
                return args[0][attr]
            case "check":
                if not args[0].all():
                    raise attr.error(attr.message)
                return None
            case "write":
                return None
        return evaluate_pointwise(node.op, node.dtype, args)


def _combiner(name: str) -> Any:
    return OPS[name].reference
