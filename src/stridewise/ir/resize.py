"""A graph at other sizes. Its nodes are built afresh, so whatever a size of 1 or 0 lets fold does."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from stridewise.ir.graph import Callee, Graph, Node, reachable
from stridewise.ir.index import Index, Position, Quotient, dot
from stridewise.ir.layout import Layout, Shape
from stridewise.ir.ops import OPS
from stridewise.ir.sizes import Binding, Size, Symbols


def is_sized(node: Node) -> bool:
    """Whether a node's own fields hold a Size."""
    return _holds_size((node.shape, node.attr))


def _holds_size(value: Any) -> bool:
    kind = type(value)
    if kind is Index:
        value = value.constant, *value.terms, *value.terms.values()
    elif kind is Quotient:
        value = value.numerator, value.divisor
    elif kind is Layout:
        value = value.shape, value.strides, value.offset
    return kind is Size or (isinstance(value, tuple) and any(map(_holds_size, value)))


def resized(
    graph: Graph,
    outputs: Sequence[Node],
    inputs: Sequence[Any],
    callee: Callable[[Callee], Callee],
    symbolic: Collection[int] = (),
) -> tuple[Graph, list[Node]]:
    """A copy of a graph for a call whose sizes pass its guards. `callee` replaces each Callee.

    The sizes in the `symbolic` slots get new symbols, so that planning adds no guard to the original."""
    old, symbols = graph.symbols or Symbols(), Symbols()
    values = {
        name: symbols.new(k, inputs[k]) if k in symbolic else inputs[k] for name, k in old.slots.items()
    }
    copy, bound = Graph(symbols if symbols.slots else None), Binding(old, values)
    nodes: dict[Node, Node] = {}
    for node in reachable([*outputs, *graph.effects]):
        copy.epoch, copy.origin = node.epoch, node.origin
        attr = callee(node.attr) if node.op == "call" else substituted(node.attr, bound)
        nodes[node] = _rebuilt(copy, node, bound(node.shape), [nodes[arg] for arg in node.args], attr)
    copy.epoch, copy.origin = graph.epoch, None
    copy.tangled = {nodes[node] for node in graph.tangled if node in nodes}
    return copy, [nodes[node] for node in outputs]


def substituted(value: Any, bound: Binding) -> Any:
    """A node's shape or attribute, at the bound sizes."""
    kind = type(value)
    if kind is Index:
        atoms = [substituted(atom, bound) for atom in value.terms]
        return dot(atoms, map(bound, value.terms.values()), bound(value.constant))
    if kind is Position:
        return Index.of(Position(value.number, bound(value.extent)))
    if kind is Quotient:
        return substituted(value.numerator, bound) // bound(value.divisor)
    if kind is Layout:
        return replace(
            value, shape=bound(value.shape), strides=bound(value.strides), offset=bound(value.offset)
        )
    if isinstance(value, tuple):
        items = [substituted(item, bound) for item in value]
        return tuple(items) if kind is tuple else kind(*items)
    return bound(value)


def _lost_its_form(product: Node, shape: Shape) -> bool:
    """Whether a matrix product, whose factors now have this shape, is down to one column or one term."""
    rows, depth, columns = shape[-3:]
    was_column = product.shape[-1] == 1
    return shape != product.args[0].shape and (depth == 1 or (columns == 1 and (rows == 1 or not was_column)))


def _rebuilt(graph: Graph, node: Node, shape: Shape, args: list[Node], attr: Any) -> Node:
    match node.op:
        case op if op in OPS:
            return graph.apply(op, *args)
        case "cast":
            return graph.cast(args[0], node.dtype)
        case "iota":
            return graph.iota(shape, attr)
        case "view":
            return graph.view(args[0], shape, attr)
        case "place":
            return graph.place(args[0], args[1], *attr)
        case "reduce":
            return graph.reduce(attr[0], args[0], attr[1])
        case "contract" if _lost_its_form(node, args[0].shape):
            return graph.reduce("add", graph.apply("mul", *args), attr[1])
        case "scan":
            return graph.scan(attr[0], args[0], attr[1][0])
        case "buffer":
            return graph.buffer(args[0], attr)
        case "alias":
            return graph.alias(args[0], attr)
        case "call":
            return graph.call(attr, args, 1, impure=True)[0].args[0]
        case "check":
            graph.check(args[0], attr)
            return args[0]
        case "write":
            graph.write(args[1], attr, args[0])
            return args[0]
    return graph.node(node.op, node.dtype, shape, tuple(args), attr)
