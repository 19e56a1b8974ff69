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

_MAX_INLINE = 64  # Elements. A larger constant is a resource, at the end of the text.
_ALIGNMENT = (64).to_bytes(4, "little")  # A resource begins with the alignment that it needs.


def module(
    name: str,
    graph: Graph,
    inputs: Sequence[Given | Node],
    outputs: Sequence[Node],
    specs: Sequence[TensorSpec] | None = None,
) -> str:
    """`inputs` has an array or a number for each slot. Without `specs`, results have their logical shapes."""
    values, block, resources = Values(graph, inputs, outputs), Block(), list[str]()
    given = [values.given(node.attr) for node in values.parameters]
    arguments = [
        Tensor(block.fresh(array.label), declared(node.dtype), node.shape)
        for node, array in zip(values.parameters, given, strict=True)
    ]
    extents = Extents(block, graph.symbols or Symbols(), arguments, [array.layout.shape for array in given])
    notes = [_note(x.name, spec_of(array.layout)) for x, array in zip(arguments, given, strict=True)]
    results = _laid_out(values, specs, notes)
    returned = _body(block, values, arguments, results, resources)
    extents.assert_guards()

    parameters = ", ".join(
        [*(f"{x.name}: {x.type}" for x in arguments), *(f"{n}: index" for n in extents.extra)]
    )
    types = ", ".join(x.type for x in returned)
    body = block.braced(f"return {operands(*returned)}" if returned else "return")
    functions = [f"func.func @main({parameters}) -> ({types}) {body}", *block.functions.values()]
    header = filter(None, [f"{quoted(name)}, exported by Stridewise.", *notes, *extents.meanings])
    lines = [
        *(f"// {line}" for line in header),
        "module {",
        textwrap.indent("\n\n".join(functions), "  "),
        "}",
    ]
    if resources:
        lines += ["{-#", "  dialect_resources: { builtin: {", ",\n".join(resources), "  } }", "#-}"]
    return "\n".join([*lines, ""])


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


def _body(
    block: Block, values: Values, arguments: list[Tensor], results: list[Node], resources: list[str]
) -> list[Tensor]:
    roots = [*values.checks, *results]
    leaves = {
        node: tensors.bitcast(block, x, node.dtype)
        for node, x in zip(values.parameters, arguments, strict=True)
    }
    for node in reachable(roots):
        if node.op == "literal":
            leaves[node] = _literal(block, node, values.given(node.attr), resources)
    operations = Operations(block, leaves)
    operations.compute(roots)
    return [tensors.bitcast(block, operations.tensor(node), declared(node.dtype)) for node in results]


def _literal(block: Block, node: Node, given: Given, resources: list[str]) -> Tensor:
    elements = np.asarray(given.elements[tuple(map(slice, node.shape))], node.dtype.numpy)

    def spelled(item: Any) -> str:
        return listed(map(spelled, item)) if isinstance(item, list) else literal(item, node.dtype)

    if node.size <= _MAX_INLINE:
        value = f"dense<{spelled(elements.tolist())}>"
    else:
        value = f"dense_resource<data{len(resources)}>"
        resources.append(f'    data{len(resources)}: "0x{(_ALIGNMENT + elements.tobytes()).hex().upper()}"')
    return block.tensor(f"arith.constant {value} :", given.label, node.dtype, node.shape)
