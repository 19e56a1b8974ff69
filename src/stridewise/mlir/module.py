"""The module: a header that says how to call it, `main`, the routines that it calls, and large constants."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.ir.graph import Graph, Node, reachable
from stridewise.ir.layout import TensorSpec
from stridewise.ir.sizes import Symbols
from stridewise.mlir import tensors
from stridewise.mlir.boundary import Given, Values, physical_order, spec_of
from stridewise.mlir.dynamic import Extents
from stridewise.mlir.operations import Operations
from stridewise.mlir.text import Block, Tensor, declared, listed, literal, operands, quoted

_MAX_INLINE = 64  # Elements. A larger constant gets a function of its own, out of the reader's way.


def module(
    name: str,
    graph: Graph,
    inputs: Sequence[Given | Node],
    outputs: Sequence[Node],
    specs: Sequence[TensorSpec] | None = None,
) -> str:
    """`inputs` has an array or a number for each slot. Without `specs`, results have their logical shapes."""
    values, block = Values(graph, inputs, outputs), Block()
    given = [values.given(node.attr) for node in values.parameters]
    arguments = [
        Tensor(block.fresh(array.label), declared(node.dtype), node.shape)
        for node, array in zip(values.parameters, given, strict=True)
    ]
    extents = Extents(block, graph.symbols or Symbols(), arguments, [array.layout.shape for array in given])
    notes = [_note(x.name, spec_of(array.layout)) for x, array in zip(arguments, given, strict=True)]
    results = _laid_out(values, specs, notes)
    returned = _body(block, values, arguments, results)
    extents.assert_guards()

    parameters = [f"{x.name}: {x.type}" for x in arguments] + [f"{n}: index" for n in extents.extra]
    signature = f"({', '.join(parameters)}) -> ({', '.join(x.type for x in returned)})"
    body = block.braced(f"return {operands(*returned)}" if returned else "return")
    functions = "\n\n".join([f"func.func @main{signature} {body}", *block.functions.values()])
    header = filter(None, [f"{quoted(name)}, exported by Stridewise.", *notes, *extents.meanings])
    return "".join(f"// {line}\n" for line in header) + f"module {{\n{textwrap.indent(functions, '  ')}\n}}\n"


def _laid_out(values: Values, specs: Sequence[TensorSpec] | None, notes: list[str]) -> list[Node]:
    """A Python number has no spec, and no scalar needs one."""
    results, pending = list(values.results), (spec for spec in specs or () if spec.shape)
    for number, node in enumerate(results):
        if node.shape and (spec := next(pending, None)):
            results[number] = values.graph.transpose(node, physical_order(f"output {number}", spec))
            notes.append(_note(f"Result {number}", spec))
    return results


def _note(name: str, spec: TensorSpec) -> str:
    """How a tensor differs from the array that it stands for, if it does."""
    order, broadcast = list(spec.physical_order), list(spec.broadcast_axes)
    facts = [f"its axes in the order {order}"] * (order != sorted(order))
    facts += [f"its broadcast axes {broadcast} unexpanded"] * bool(broadcast)
    return f"{name} is an array of shape {spec.shape}, with {' and '.join(facts)}." if facts else ""


def _body(block: Block, values: Values, arguments: list[Tensor], results: list[Node]) -> list[Tensor]:
    roots, pairs = [*values.checks, *results], zip(values.parameters, arguments, strict=True)
    leaves = {node: tensors.bitcast(block, x, node.dtype) for node, x in pairs}
    for node in reachable(roots):
        if node.op == "literal":
            leaves[node] = _literal(block, node, values.given(node.attr))
    operations = Operations(block, leaves)
    operations.compute(roots)
    return [tensors.bitcast(block, operations.tensor(node), declared(node.dtype)) for node in results]


def _literal(block: Block, node: Node, given: Given) -> Tensor:
    dtype, shape = node.dtype, node.shape
    elements = np.asarray(given.elements[tuple(map(slice, shape))], dtype.numpy)

    def spelled(item: Any) -> str:
        return listed(map(spelled, item)) if isinstance(item, list) else literal(item, dtype)

    if node.size <= _MAX_INLINE:
        return block.tensor(
            f"arith.constant dense<{spelled(elements.tolist())}> :", given.label, dtype, shape
        )
    inner, name = Block(), f"constant_{node.attr}"
    x = inner.tensor(f'arith.constant dense<"0x{elements.tobytes().hex()}"> :', given.label, dtype, shape)
    block.functions[name] = f"func.func private @{name}() -> {x.type} {inner.braced(f'return {x}')}"
    return block.tensor(f"func.call @{name}() : () ->", given.label, dtype, shape)
