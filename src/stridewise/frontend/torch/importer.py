"""Builds a graph from a Listing, for the inputs of one call: a rule for each op, or else a library call."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._ops import OpOverload

from stridewise.frontend.composites import Term
from stridewise.frontend.products import Products
from stridewise.frontend.torch import library, overlap, random, unused, views
from stridewise.frontend.torch.extents import Extents, Measure
from stridewise.frontend.torch.listing import (
    DTYPES,
    HOST,
    Instruction,
    Known,
    Listing,
    Meta,
    Ref,
    Unknown,
    leaves,
    map_nested,
)
from stridewise.frontend.torch.record import constant, relayout
from stridewise.frontend.torch.rules import Rule, Site, Unsupported, bind, rule_for, wide
from stridewise.frontend.torch.values import HostScalar, Opaque, Storage, Tensor, expectation
from stridewise.ir import sizes
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index import positions
from stridewise.ir.layout import Layout

aten = torch.ops.aten

_SEES_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default)
_COPIES_STORAGE = (
    aten.copy.default,
    *(getattr(aten, f"{view}_scatter").default for view in ("slice", "select", "diagonal", "as_strided")),
)
_NUMBER_DTYPES = {Unknown.BOOL: torch.bool, Unknown.INT: torch.int64, Unknown.FLOAT: torch.float64}


@dataclass
class Imported:
    """A graph. It takes the Listing's inputs, followed by the result of each of `measures` on them."""

    graph: Graph
    outputs: list[Node]
    measures: list[Measure]
    assumptions: list[Callable[[Sequence[Any]], bool]]  # What must hold of the inputs for it to be used.


def import_listing(listing: Listing, inputs: Sequence[Any], products: Products) -> Imported:
    return _Importer(listing, inputs, products).run()


class _Importer:
    def __init__(self, listing: Listing, inputs: Sequence[Any], products: Products) -> None:
        self.products = products
        self.listing, self.inputs, self.extents = listing, inputs, Extents(listing, inputs)
        self.graph = Graph(self.extents.symbols if listing.symbols else None)
        self.values: list[Any] = []
        self._mutations: list[tuple[Instruction, Any, Any]] = []
        self._skipped: set[int] = set()
        if len(listing.gradients) > 1:
            self._skipped = unused.skipped_values(
                listing, self.extents.assume(lambda _: unused.CURRENT.arrived)
            )

    def run(self) -> Imported:
        self._admit_inputs()
        forced = set(self._whole_storage_copies())
        for instruction in self.listing.instructions:
            self.graph.origin = instruction.origin
            self.values.append(self._execute(instruction, len(self.values) not in forced))
        self.graph.origin = None
        outputs = self._export(map_nested(self._output, self.listing.outputs))
        self._mutate()
        self._note_overlap()
        return Imported(self.graph, outputs, self.extents.measures, self.extents.assumptions)

    # Values

    def _admit_inputs(self) -> None:
        kinds = self.listing.inputs
        memories = [self.graph.argument(slot) for slot in range(len(kinds))]
        # An effect token is traced as a tensor, and passed as None.
        slots = [s for s, kind in enumerate(kinds) if type(kind) is Meta and self.inputs[s] is not None]
        if self.listing.guarded:  # Guards tell a zero tensor, which has no memory, but its fake does not.
            slots = [slot for slot in slots if self.inputs[slot]._is_zerotensor()]
        if slots:
            written = {
                i.args[0] for i in self.listing.instructions if _mutates(i.target) and type(i.args[0]) is Ref
            }
            if any(self.inputs[slot]._is_zerotensor() for slot in slots if Ref(slot) in written):
                raise RuntimeError("ZeroTensors are immutable. Clone the tensor to change it.")
            slots = [slot for slot in slots if Ref(slot) not in written]
            expected = [self._expectation(kinds[slot], memories[slot]) for slot in slots]
            conformed = library.call(self.graph, library.conform_all, expected, results=len(slots))
            for slot, memory in zip(slots, conformed, strict=True):
                memories[slot] = memory
        for slot, (kind, memory) in enumerate(zip(kinds, memories, strict=True)):
            self.values.append(self._given(kind, memory, trusted=True))
            if type(kind) is Meta:
                self.values[-1].storage.slot = slot

    def _expectation(self, meta: Meta, memory: Node) -> tuple[Any, ...]:
        return HOST if meta.on_host else self.listing.device, *expectation(memory, self.extents.layout(meta))

    def _host_scalar(self, meta: Meta, make: Callable[[], Node], number: Node | None = None) -> Tensor:
        layout = self.extents.layout(meta)
        return Tensor(HostScalar(self.graph, layout, meta.offset, self.listing.device, make, number))

    def _given(self, kind: Any, memory: Node, trusted: bool) -> Any:
        if _is_on_host(kind):
            return self._host_scalar(kind, lambda: memory)
        if type(kind) is Meta:
            return Tensor(Storage(self.graph, self.extents.layout(kind), kind.offset, memory, trusted))
        if type(kind) is Known:
            return self._operand(kind)
        return Opaque(memory, kind if type(kind) is Unknown else Unknown.OBJECT)

    def _computed(self, meta: Any, value: Any) -> Tensor | None:
        if type(meta) is not Meta:
            return None
        graph, layout = self.graph, self.extents.layout(meta)
        if value is None:
            value = graph.undefined(layout.dtype, layout.shape)
        node = value.node if type(value) is Term else value.carried if type(value) is Tensor else value
        if node.dtype is not wide(layout.dtype):
            node = graph.cast(node, layout.dtype)
        return Tensor(Storage(graph, layout, meta.offset, self._fitted(node, layout)))

    def _fitted(self, node: Node, layout: Layout) -> Node:
        """Restore the unit axes that a rule left out, and PyTorch's spelling of each size."""
        if node.shape == layout.shape:
            return node
        if sizes.hint(node.shape) == sizes.hint(layout.shape):
            return self.graph.view(node, layout.shape, positions(layout.shape))
        return self.graph.reshape(node, layout.shape)

    def _operand(self, arg: Any) -> Any:
        if type(arg) is Ref:
            return self.values[arg.number] if arg.item is None else self.values[arg.number][arg.item]
        if type(arg) is Known:
            return self.extents.size(arg.value) if hasattr(arg.value, "free_symbols") else arg.value
        return arg

    def _is_skipped(self, arg: Any) -> bool:
        return type(arg) is Ref and arg.number in self._skipped and type(self._operand(arg)) is Tensor

    def _output(self, arg: Any) -> Any:
        return None if self._is_skipped(arg) else self._operand(arg)

    def _joined(self, arg: Any) -> Any:
        x = self._operand(arg)
        if self._is_skipped(arg):
            return Tensor(x.storage, x.layout, self.graph.constant(0, x.dtype, x.shape))
        return x

    # Instructions

    def _whole_storage_copies(self) -> Iterator[int]:
        """Some ops copy their operand's whole storage, where ours copy only its elements. PyTorch must run
        them if that is not the same, and a later op looks at the storage."""
        first, instructions = len(self.inputs), self.listing.instructions
        for number, instruction in enumerate(instructions, first):
            if instruction.target not in _SEES_STORAGE:
                continue
            copies = []
            while number >= first:
                target, args, *_ = instructions[number - first]
                if target in _COPIES_STORAGE:
                    copies.append(number)
                elif not getattr(target, "is_view", False):
                    break
                number = args[0].number
            root = self.values[number] if number < first else None
            if type(root) is Tensor and (self._offset_of(number) or not views.is_gapless(root.layout)):
                yield from copies

    def _offset_of(self, slot: int) -> int:
        return self.extents.assume(lambda inputs: int(inputs[slot].storage_offset()))

    def _execute(self, instruction: Instruction, may_generate: bool) -> Any:
        target, result = instruction.target, instruction.result
        if type(result) is Known:
            return self._operand(result)
        operand = self._joined if self._skipped and target in unused.JOINS else self._operand
        args, kwargs = map_nested(operand, (instruction.args, instruction.kwargs))
        if target is operator.getitem and type(args[0]) is list:
            return args[0][args[1]]
        if target is relayout:
            pieces = args[0]
            return (
                list(map(self._computed, result, pieces))
                if type(result) is list
                else self._computed(result, pieces)
            )
        if target is constant:
            return self._constant(args[0], result)
        if _mutates(target) and self._is_input(args[0]):
            self._mutations.append((instruction, args, kwargs))
            return args[0]
        if any(map(_is_on_host, result if type(result) is list else [result])):
            return self._on_host(target, args, kwargs, result)
        try:
            if random.is_checkpointed(target):
                return self._checkpointed(instruction, args, kwargs)
            if may_generate and (rule := rule_for(target)):
                return self._apply(rule, result, bind(target, args, kwargs))
        except Unsupported as refusal:
            return self._call(target, args, kwargs, result, why=str(refusal))
        return self._call(target, args, kwargs, result)

    def _constant(self, value: Any, kind: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value

        def make() -> Node:
            return library.call(self.graph, constant, [value])[0]

        if type(kind) is Meta and value.numel() <= 1:
            known = self.graph.constant(value.item() if value.numel() else 0, DTYPES[kind.dtype], kind.shape)
            return self._host_scalar(kind, make, known) if kind.on_host else self._computed(kind, known)
        return self._given(kind, make(), trusted=False)

    def _on_host(self, target: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """An op that gives a host scalar. If it also takes only those, kernels can redo it for themselves."""
        call, rule = functools.partial(self._call, target, args, kwargs, result, True), rule_for(target)
        tensors = [arg for arg in leaves((args, kwargs)) if type(arg) is Tensor]
        reinterprets = target is aten.view.dtype or "as_strided" in str(target)
        redoable = type(result) is Meta and not reinterprets and not library.is_impure(target)
        if rule and redoable and all(type(tensor.storage) is HostScalar for tensor in tensors):
            with contextlib.suppress(Unsupported):
                number = self._apply(rule, result, bind(target, args, kwargs)).carried
                return self._host_scalar(result, lambda: call().memory(), number)
        return call()

    def _is_input(self, value: Any) -> bool:
        first = value[0] if type(value) is list and value else value
        if type(first) is Tensor:
            return first.storage.slot is not None
        return type(first) is Opaque and first.memory.op == "argument"

    def _apply(self, rule: Rule, result: Any, args: list[Any]) -> Any:
        metas = result if type(result) is list else [result]
        if rule.takes_numbers:
            args = [self._as_tensor(arg) for arg in args]
        kinds = set(map(type, metas))
        if Meta not in kinds or Unknown in kinds or Opaque in map(type, leaves(args)):
            raise Unsupported
        if rule.is_view:
            tensors = self._views(rule, metas, *args)
        else:
            layouts = [self.extents.layout(meta) if type(meta) is Meta else None for meta in metas]
            if any(layout and layout.may_overlap for layout in layouts):
                raise Unsupported
            values = rule.lower(Site(self.graph, layouts, self.listing.device, self.products), *args)
            tensors = list(map(self._computed, metas, values if type(result) is list else [values]))
        return tensors if type(result) is list else tensors[0]

    def _as_tensor(self, value: Any) -> Any:
        if type(value) is not Opaque or value.kind is Unknown.OBJECT:
            return value
        dtype = _NUMBER_DTYPES[value.kind]
        (memory,) = library.call(self.graph, _number_as_tensor, (value.memory, dtype))
        return self._given(Meta(dtype, (), (), 0, self.listing.device != HOST), memory, trusted=True)

    def _views(self, rule: Rule, metas: list[Meta], base: Tensor, *args: Any) -> list[Any]:
        storage = base.storage
        layouts = [self.extents.layout(meta, storage) for meta in metas]
        if rule.lower is views.as_strided:
            return [views.as_strided(storage, self._absolute(layouts[0], storage, args[-1]))]
        if storage.value is None:
            return [Tensor(storage, layout) for layout in layouts]
        nodes = rule.lower(Site(self.graph, layouts, self.listing.device, self.products), base.carried, *args)
        pairs = zip(layouts, nodes if type(nodes) is list else [nodes], strict=True)
        return [Tensor(storage, layout, self._fitted(node, layout)) for layout, node in pairs]

    def _absolute(self, layout: Layout, storage: Storage, offset: int | None) -> Layout:
        """An explicit offset counts from the start of the real storage, wherever the input lies in it."""
        if offset is None or storage.value:
            return layout
        if storage.slot is None:
            raise Unsupported
        return replace(layout, offset=(offset - self._offset_of(storage.slot)) * layout.dtype.size)

    def _checkpointed(self, instruction: Instruction, args: Any, kwargs: Any) -> Any:
        """A random op under checkpointing: forward saves the generator, and backward replays it."""
        replays = random.replays(instruction.target)
        op, *operands = args[replays:]
        rule, result = rule_for(op), instruction.result
        saves_ours = op is aten.native_dropout.default and self.listing.device == HOST
        if not saves_ours or not rule or type(operands[0]) is not Tensor:
            return self._call(instruction.target, args, kwargs, result)
        if replays:
            seed = random.draw_seed(self.graph, HOST, self._memory(args[0]))
        else:
            (state,) = library.call(self.graph, torch.get_rng_state, (), impure=True)
            seed = random.draw_seed(self.graph, HOST)
        metas = result if replays else result[1]
        tensors = self._apply(rule, metas, [*bind(op, operands, kwargs), seed])
        return tensors if replays else [Opaque(state), tensors]

    def _call(
        self, target: Any, args: Any, kwargs: Any, result: Any, deliberate: bool = False, why: str = ""
    ) -> Any:
        borrows = not library.may_alias(target)
        args, kwargs = map_nested(lambda value: self._memory(value, borrows), (args, kwargs))
        many, trusted = type(result) is list, library.keeps_its_layout(target)
        count = len(result) if many else None
        memories = library.call(self.graph, target, args, kwargs, count, deliberate=deliberate, why=why)
        if many:
            return [self._given(kind, memory, trusted) for kind, memory in zip(result, memories, strict=True)]
        return self._given(result, memories[0], trusted)

    @staticmethod
    def _memory(value: Any, borrowed: bool = False) -> Any:
        if type(value) is not Tensor:
            return value.memory if type(value) is Opaque else value
        value.storage.escaped |= not borrowed
        return value.borrowed_memory() if borrowed else value.memory()

    # The end of the graph

    def _export(self, outputs: list[Any]) -> list[Node]:
        sharers = Counter(x.storage for x in set(filter(lambda x: type(x) is Tensor, outputs)))
        exported: dict[int, Node] = {}
        whole: set[Node] = set()
        for position, value in enumerate(outputs):
            if id(value) in exported:
                continue
            order = self.listing.orders.get(position)
            if type(value) is not Tensor:
                memory = self._memory(value) if type(value) is Opaque else self._object(value)
            elif order and value.storage.value and sharers[value.storage] == 1:
                memory = self.graph.buffer(value.node, Layout.dense(value.dtype, value.shape, order))
            elif (memory := value.memory()) in whole:  # Two outputs are two objects.
                memory = value.alias()
            whole.add(memory)
            exported[id(value)] = memory
        return [exported[id(value)] for value in outputs]

    def _object(self, value: Any) -> Node:
        if not sizes.is_static(value):
            return self.graph.size(value)
        return library.call(self.graph, constant, [map_nested(self._memory, value)])[0]

    def _mutate(self) -> None:
        """A functional graph changes its inputs last. Kernels do what they can, and then PyTorch the rest."""
        calls = []
        for instruction, args, kwargs in self._mutations:
            self.graph.origin = instruction.origin
            if instruction.target is aten.copy_.default and _can_write(*args[:2]):
                self._write(*args[:2])
            else:
                calls.append((instruction, map_nested(self._memory, args), map_nested(self._memory, kwargs)))
        if calls:
            self.graph.end_epoch()
        for instruction, args, kwargs in calls:
            self.graph.origin = instruction.origin
            on_host = _is_on_host(instruction.result)
            library.call(self.graph, instruction.target, args, kwargs, deliberate=on_host)

    def _write(self, target: Tensor, source: Tensor) -> None:
        graph = self.graph
        layout, value = target.layout, graph.broadcast(graph.cast(source.node, target.dtype), target.shape)
        while value.op == "place" and value.args[0] is graph.read(target.storage.memory(), layout):
            layout, value = views.box_of(layout, value), value.args[1]  # Only the box has changed.
        graph.write(target.storage.memory(), layout, value)

    def _note_overlap(self) -> None:
        """Writes wait for all reads if the inputs overlap, so a plan serves only calls that agree on that."""
        written = {node.args[1] for node in self.graph.effects if node.op == "write"}
        if not written or self.listing.disjoint:
            return
        spans: dict[int, int | None] = {}
        for slot, kind in enumerate(self.listing.inputs):
            if type(kind) is Meta and not kind.on_host:
                static = all(type(n) is int for n in kind.shape + kind.strides)
                spans[slot] = self.extents.layout(kind).span if static else None
        if len(spans) > 1 and self.extents.assume(overlap.overlap_test(spans, {x.attr for x in written})):
            self.graph.tangled |= written


def _is_on_host(kind: Any) -> bool:
    return type(kind) is Meta and kind.on_host


def _mutates(target: Any) -> bool:
    return type(target) is OpOverload and target._schema.is_mutable


def _can_write(target: Any, source: Any) -> bool:
    both = type(target) is Tensor and type(source) is Tensor
    return both and not target.storage.escaped and not target.layout.may_overlap


def _number_as_tensor(number: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")
