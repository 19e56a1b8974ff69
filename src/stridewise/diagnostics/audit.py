"""Probes that set each kernel beside the graph's own meaning, evaluated on that very kernel's operands."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from stridewise.diagnostics import memory
from stridewise.diagnostics.differences import Difference, first_difference
from stridewise.diagnostics.rounding import Noisy
from stridewise.diagnostics.work import binding
from stridewise.dispatch.libraries import is_tensor
from stridewise.explanation.parts import Explanation, Part
from stridewise.ir.dtypes import F64
from stridewise.ir.graph import Node
from stridewise.ir.interpret import Array
from stridewise.ir.layout import Layout
from stridewise.ir.resize import substituted
from stridewise.ir.sizes import Binding, hint
from stridewise.runtime.probe import Probe
from stridewise.runtime.segments import Key, key_of
from stridewise.schedule.launch import Launch

_FEWEST_DRAWS, _MOST_DRAWS, _WORK_FOR_DRAWS = 24, 300, 10**10


def draws_for(parts: Iterable[Part]) -> range:
    """As many as are affordable, since noise picks a given winner of a many-way tie only now and then."""
    work = sum(hint(part.work.work) for part in parts if isinstance(part.work, Launch))
    return range(min(max(_WORK_FOR_DRAWS // (work + 1), _FEWEST_DRAWS), _MOST_DRAWS))


@dataclass
class Findings:
    """What the audits of one call share."""

    programs: dict[Explanation, None] = field(default_factory=dict)
    kernels: int = 0
    fault: tuple[Explanation, list[Part], Difference] | None = None  # The parts made one value together.
    draw: int | None = None  # If set, kernels are not checked: noisy values replace their results.


class Audit(Probe):
    def __init__(self, explanation: Explanation, findings: Findings) -> None:
        self._explanation, self._findings = explanation, findings
        self._graph, self._plan = explanation.compilation.graph, explanation.compilation.plan
        self._makers: dict[Node, list[Part]] = {}
        for part in explanation.parts:
            for node in _stored_by(part):
                self._makers.setdefault(node, []).append(part)
        self._writes = any(part.step.writes for part in explanation.parts)

    def begin(self, *inputs: Any) -> None:
        self._findings.programs[self._explanation] = None
        self._inputs, self._epoch = inputs, -1
        self._known: dict[Node, Any] = {}  # What earlier steps really gave.
        self._sizes = binding(self._graph.symbols, inputs)

    def step(self, number: int) -> AbstractContextManager[Any]:
        """An epoch's reads see the arguments as they are before any of its kernels."""
        epoch = self._explanation.parts[number].step.epoch
        if self._writes and epoch > self._epoch:
            reference = self._reference()
            for node in self._graph.nodes:
                if node.op == "read" and node.args[0].op == "argument" and self._epoch < node.epoch <= epoch:
                    self._known[node] = reference.value(node)
            self._epoch = epoch
        return super().step(number)

    def saw(self, number: int, values: dict[Key, Any]) -> None:
        part, findings = self._explanation.parts[number], self._findings
        self._known |= {key: x for key, x in values.items() if isinstance(key, Node) and key.op == "result"}
        if part.kind == "kernel" and not findings.fault:
            homes = {
                node: (values[key], layout) for node, key, layout in self._finished(part) if key in values
            }
            draw = findings.draw
            self._known |= self._check(part, homes) if draw is None else self._shake(part, homes, draw)
        if part is self._explanation.parts[-1]:
            self._inputs, self._known = (), {}

    def _finished(self, part: Part) -> Iterator[tuple[Node, Key, Layout]]:
        """The values that are whole once a kernel has run, and where they lie if they reach memory."""
        for node in _stored_by(part):
            if self._makers[node][-1] is part:
                key: Key
                if node.op in ("buffer", "write"):
                    key, layout = node.args[1] if node.op == "write" else node, node.attr
                else:
                    buffer, layout = self._plan.homes[node]
                    key = key_of(buffer)
                yield node, key, substituted(layout, self._sizes)

    def _check(self, part: Part, homes: dict[Node, tuple[Any, Layout]]) -> dict[Node, Array]:
        reference, findings = self._reference(), self._findings
        found = {node: memory.read(*home) for node, home in homes.items()}
        expected = reference.stored(homes)

        def draws() -> Iterator[dict[Node, Array]]:
            for draw in draws_for([part]):
                reference.shake(draw, 0)
                yield reference.stored(homes)

        findings.kernels += 1
        if difference := first_difference(found, expected, expected, draws()):
            findings.fault = self._explanation, self._makers[difference.key], difference
        return found

    def _shake(self, part: Part, homes: dict[Node, tuple[Any, Layout]], draw: int) -> dict[Node, Array]:
        """PyTorch rounds after each op, where a kernel carries 16-bit floats in float32."""
        floats = [x.dtype for node in part.nodes for x in (node, *node.args) if x.dtype.is_float]
        each_op = min(floats, key=lambda dtype: (dtype.size, dtype.name), default=F64)
        reference = self._reference(
            naive=True, each_op=each_op if any(map(is_tensor, self._inputs)) else None
        )
        reference.shake(draw, part.step.first)
        noisy = reference.stored(homes)
        for node, home in homes.items():
            memory.write(*home, noisy[node])
        return noisy

    def _reference(self, **errors: Any) -> _Reference:
        reference = _Reference(self._inputs, **errors)
        reference.values |= self._known
        reference.sizes = self._sizes
        return reference


def _stored_by(part: Part) -> Iterable[Node]:
    return dict.fromkeys(nest.node for nest in part.step.nests if nest.target)


class _Reference(Noisy):
    """It reads the program's real arrays, at the sizes of one call."""

    sizes: Binding

    def stored(self, homes: Iterable[Node]) -> dict[Node, Array]:
        return {node: self.value(node.args[0] if node.op in ("buffer", "write") else node) for node in homes}

    def concrete(self, node: Node) -> Node:
        node = copy.copy(node)
        node.shape, node.attr = substituted((node.shape, node.attr), self.sizes)
        return node

    def _evaluate(self, node: Node, *args: Any) -> Any:
        if node.op == "read":
            return memory.read(args[0], substituted(node.attr, self.sizes))
        return super()._evaluate(node, *args)
