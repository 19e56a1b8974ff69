"""From a graph that reads and writes memory to one of values alone. No later step knows a stride.

An argument arrives in its physical shape. Each read of it becomes a view that permutes and expands that
tensor, here and nowhere else, so no op has a case for broadcasts. Two leaves replace memory: `parameter`
and `literal`, whose `attr` is the input's slot.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, cast

from stridewise.errors import LayoutError, StridewiseError
from stridewise.frontend.composites import Term
from stridewise.ir import dtypes
from stridewise.ir.dtypes import BOOL, F64, I64, U8
from stridewise.ir.graph import Graph, Node, reachable
from stridewise.ir.layout import Layout, Shape, TensorSpec
from stridewise.ir.ops import OPS
from stridewise.ir.sizes import divides, hint, is_static
from stridewise.mlir import views


class Given(NamedTuple):
    """An array among the program's inputs. One with `elements` is no argument, but part of the module."""

    label: str
    layout: Layout
    elements: Any = None


def physical_order(name: str, spec: TensorSpec, is_dense: bool = True) -> tuple[int, ...]:
    """The order in which an array's axes lie in memory, if that is all there is to say about its layout."""
    if not (is_dense and spec.is_dense) and 0 not in spec.shape:
        raise LayoutError(
            f"{name}: expected a dense layout, permuted or broadcast at will, as an MLIR tensor has no "
            f"strides; found shape {spec.shape} with strides {spec.strides}, which has gaps, overlaps or "
            "runs backwards. Pass a dense array, and slice it inside the function."
        )
    return spec.physical_order


def spec_of(layout: Layout) -> TensorSpec:
    def spelled(numbers: Shape, unit: int) -> list[int | None]:
        return [n // unit if is_static(n) else None for n in numbers]

    strides = spelled(layout.strides, layout.dtype.size)
    order = sorted(range(len(strides)), key=lambda axis: -abs(hint(layout.strides[axis])))
    return TensorSpec(spelled(layout.shape, 1), layout.dtype.name, strides, order=order)


def _frame(given: Given) -> Layout:
    """The shape of an input's tensor, and where each of its elements lies in the array."""
    layout, name = given.layout, f"argument {given.label}"
    shape = tuple(
        n if stride != 0 or n == 0 else 1 for n, stride in zip(layout.shape, layout.strides, strict=True)
    )
    if given.elements is not None:
        dtype = U8 if layout.dtype is BOOL else layout.dtype  # MLIR's versions differ on how i1 is packed.
        if (frame := replace(layout, dtype=dtype, shape=shape)).may_overlap:
            raise LayoutError(f"{given.label}: MLIR can't express an array that overlaps itself. Copy it.")
        return frame
    if layout.swapped:
        raise LayoutError(f"{name}: expected native byte order for MLIR, found {layout.numpy_dtype.str}")
    whole = all(divides(layout.dtype.size, stride) for stride in layout.strides)
    order = physical_order(name, spec_of(layout), whole)
    return Layout.dense(layout.dtype, tuple(shape[axis] for axis in order))


def _refuse(node: Node, what: str, remedy: str) -> NoReturn:
    raise StridewiseError(f"{node.origin or 'the function'}: MLIR can't express {what}. {remedy}")


class Values:
    """`parameters` has a node for each argument. `checks` are scalars that must be true."""

    def __init__(self, source: Graph, inputs: Sequence[Given | Node], outputs: Sequence[Node]) -> None:
        self.graph, self.inputs = Graph(source.symbols), inputs
        self._frames: dict[int, tuple[Node, Layout]] = {}
        self._values: dict[Node, Node] = {}
        self.parameters = [
            self._input(slot)[0]
            for slot, given in enumerate(inputs)
            if isinstance(given, Given) and given.elements is None
        ]
        effects = [node for node in source.effects if node.op != "call"]  # A call that nothing uses is pure.
        nodes = reachable([*outputs, *effects])
        numbers = [x for node in nodes if node.op == "scalar" and isinstance(x := inputs[node.attr], Node)]
        for node in dict.fromkeys([*reachable(numbers), *nodes]):
            self.graph.origin = node.origin
            if node.op not in ("argument", "alias"):
                self._values[node] = self._convert(node)
        self.checks = [self._values[node] for node in effects]
        self.results = [self._output(memory) for memory in outputs]

    def given(self, slot: int) -> Given:
        return cast(Given, self.inputs[slot])

    def _input(self, slot: int) -> tuple[Node, Layout]:
        if slot not in self._frames:
            given = self.given(slot)
            frame, kind = _frame(given), "parameter" if given.elements is None else "literal"
            self._frames[slot] = self.graph.node(kind, frame.dtype, frame.shape, (), slot), frame
        return self._frames[slot]

    def _read(self, user: Node, memory: Node, layout: Layout) -> Node:
        graph = self.graph
        while memory.op == "alias":
            memory, layout = memory.args[0], replace(layout, offset=layout.offset + memory.attr.offset)
        value, frame = (
            self._input(memory.attr) if memory.op == "argument" else (self._values[memory], memory.attr)
        )
        size, steps = frame.dtype.size, (layout.offset, *layout.address().terms.values())
        is_aligned = all(divides(size, step) for step in steps)
        if (layout.dtype.size, layout.swapped) != (size, frame.swapped) or not is_aligned:
            _refuse(user, f"a view of {frame.numpy_dtype} as {layout.numpy_dtype}", "Use astype, or shifts.")
        value = graph.view(value, layout.shape, frame.locate(layout.address()))
        if BOOL in (value.dtype, layout.dtype):
            return graph.cast(value, layout.dtype)
        return graph.bitcast(value, layout.dtype)

    def _output(self, memory: Node) -> Node:
        if memory.op == "argument":
            return self._read(memory, memory, self.given(memory.attr).layout)
        if memory.op != "alias":  # A buffer, or a number.
            return self._values[memory]
        found, shape, strides, offset, _ = memory.attr
        if not (dtype := dtypes.from_numpy(found)):
            _refuse(memory, f"a result of {found}", "Return arrays of real numbers.")
        return self._read(memory, memory.args[0], Layout(dtype, shape, strides, offset, not found.isnative))

    def _convert(self, node: Node) -> Node:
        graph = self.graph
        if node.op == "call":
            _refuse(node, f"{node.attr.name}, which runs in its own library", "Export the code around it.")
        if node.op == "write":
            given = self.given(node.args[1].attr)
            _refuse(node, f"a write to {given.label}, as tensors are values", "Change a copy, and return it.")
        if 0 in node.shape:
            return graph.undefined(node.dtype, node.shape)
        if node.op == "read":
            return self._read(node, node.args[0], node.attr)
        args = tuple(self._values[arg] for arg in node.args)
        match node.op:
            case "scalar":
                return graph.cast(self._values[cast(Node, self.inputs[node.attr])], node.dtype)
            case op if op in OPS:  # Numbers have become constants, which may fold.
                return graph.apply(op, *args)
            case "reduce" if args[0].op == "constant":
                return _repeated(graph, node, args[0])
            case "cast":
                return graph.cast(args[0], node.dtype)
            case "view":
                return graph.view(args[0], node.shape, node.attr)
            case "check":
                valid = graph.reduce("min", args[0], range(len(node.shape)))
                return graph.node("check", BOOL, (), (valid,), node.attr)
            case "buffer":
                return args[0]
            case "strided" if _is_plain(args[0]):
                return args[0]
        return graph.node(node.op, node.dtype, node.shape, args, node.attr)


def _repeated(graph: Graph, fold: Node, x: Node) -> Node:
    """The fold of a constant. IREE would take it for a fill with one term."""
    (combiner, axes), wide = fold.attr, F64 if x.dtype.is_float else I64
    value = Term(graph, graph.constant(x.attr, x.dtype, fold.shape))
    count = math.prod(x.shape[axis] for axis in axes)
    if combiner == "add":
        return (value * count + 0).node  # A sum of -0.0 is 0.0.
    return (value.cast(wide).apply("pow", count).cast(x.dtype) if combiner == "mul" else value).node


def _is_plain(x: Node) -> bool:
    """Whether a product can read it through an indexing map."""
    if x.op == "view":
        return views.steps(x.args[0].shape, x.attr) is not None
    return x.op not in ("constant", "iota", "undefined")
