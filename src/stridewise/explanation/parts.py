"""The kernels and library calls of a compilation, in the user's terms."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from stridewise.fusion.cuts import MEMORY
from stridewise.fusion.nest import Buffer, TaskAxis
from stridewise.fusion.plan import Step
from stridewise.ir.graph import Node, Origin
from stridewise.ir.ops import OPS
from stridewise.ir.sizes import hint
from stridewise.pipeline import Compilation
from stridewise.runtime.segments import Key, key_of
from stridewise.schedule.launch import Launch
from stridewise.schedule.tree import Walk

_SCALAR_WALKS = {Walk.FIXED, Walk.STRIDED, Walk.INDEXED}
_FOLD_NAMES = {"add": "sum", "mul": "product", "min": "min", "max": "max"}
_PROMINENCE = {
    "contract": 1000,
    "reduce": 20,
    "scan": 20,
    "scatter": 20,
    "gather": 10,
    "check": 5,
    "place": 2,
}
_MOST_NAMED_OPS, _LONG_NAME = 3, 32
_DECORATION = re.compile(
    r"^_*(native_|foreach_|scaled_dot_product_flash_)?|(_data|_no_training|_functional|_legit|_for_cpu|_)+$"
)


@dataclass(frozen=True)
class Kernel:
    """One generated kernel. `loads` maps each argument it reads to "tma", "buffer", "vector" or "scalar"."""

    name: str
    template: str
    loads: dict[str, str]
    ops: tuple[str, ...]
    lines: tuple[Origin, ...]
    traffic: int  # The bytes that it must move at least.


@dataclass(frozen=True, eq=False)
class Part:
    """One step of a program. Those that repeat the same work, as layers do, have the same `likeness`."""

    name: str
    step: Step
    work: Launch | Node
    nodes: list[Node]  # What it computes, operands first.
    lines: tuple[Origin, ...]
    likeness: Hashable

    @property
    def kind(self) -> str:
        if isinstance(self.work, Launch):
            return "kernel"
        return "library" if self.work.attr.deliberate else "fallback"


@dataclass(eq=False)
class Explanation:
    """`labels` names the program's inputs."""

    name: str
    compilation: Compilation
    labels: Sequence[str]

    @functools.cached_property
    def parts(self) -> list[Part]:
        parts, names, taken = [], dict[Hashable, str](), Counter[str]()
        kept = {nest.node for step in self.compilation.plan.steps for nest in step.nests}
        for step, work in zip(self.compilation.plan.steps, self.compilation.steps, strict=True):
            nodes = [work] if isinstance(work, Node) else self._fused_nodes(step, kept)
            telling = list(filter(prominence, nodes)) or nodes  # A view may be shared with a far line.
            lines = tuple(sorted({Origin(*node.origin[:2]) for node in telling if node.origin}))
            likeness: Hashable
            if isinstance(work, Node):
                name = work.attr.name.removesuffix(".default")
                likeness = name, work.attr.why, lines
            else:
                stem = _name_for(nodes)
                likeness = stem, lines, work.schedule.key, hint(work.traffic)
                if likeness not in names:
                    taken[stem] += 1
                    names[likeness] = f"{stem}_{taken[stem]}" if taken[stem] > 1 else stem
                name = names[likeness]
            parts.append(Part(name, step, work, nodes, lines, likeness))
        return parts

    @property
    def kernels(self) -> list[Kernel]:
        return [
            Kernel(part.name, work.template, self._loads(work), ops_of(part), part.lines, hint(work.traffic))
            for part in self.parts
            if isinstance(work := part.work, Launch)
        ]

    @property
    def planned_sizes(self) -> list[int]:
        """What its symbolic sizes were in the call that it was planned for."""
        symbols = self.compilation.graph.symbols
        return [symbols.hints[name] for name in symbols.slots] if symbols else []

    @functools.cached_property
    def _makers(self) -> dict[Key, Part]:
        """The part of each call, and the last that stores to each array or temporary."""
        makers: dict[Key, Part] = {}
        for part in self.parts:
            stored = [key_of(n.target.buffer) for n in part.step.nests if n.target and not n.writes_argument]
            makers |= dict.fromkeys([part.work] if isinstance(part.work, Node) else stored, part)
        return makers

    def label(self, buffer: Buffer) -> str:
        """What to call an argument, or whatever a part has made."""
        key = _root(key_of(buffer))
        if isinstance(key, Node) and key.op == "argument":
            return str(self.labels[key.attr])
        return f"{self._makers[key].name}'s result" if key in self._makers else "a new array"

    def sources(self, part: Part) -> list[Part]:
        """The parts whose results it reads."""
        keys = part.work.args if isinstance(part.work, Node) else map(key_of, part.work.loads)
        return [maker for key in keys if (maker := self._makers.get(_root(key))) and maker is not part]

    def mechanism(self, launch: Launch, buffer: Buffer) -> str:
        walks, gpu = launch.loads[buffer], self.compilation.target.gpu
        if gpu and gpu.has_buffers:
            return "buffer"
        return "tma" if Walk.BULK in walks else "scalar" if set(walks) <= _SCALAR_WALKS else "vector"

    def _loads(self, launch: Launch) -> dict[str, str]:
        return {
            self.label(buffer): self.mechanism(launch, buffer)
            for buffer in launch.loads
            if buffer.node.op == "argument"
        }

    @staticmethod
    def _fused_nodes(step: Step, kept: set[Node]) -> list[Node]:
        nodes = {nest.node for nest in step.nests}
        # A nest that only combines the shares of a reduction computes none of its operand.
        pending = [n.node for n in step.nests if not any(isinstance(axis, TaskAxis) for axis in n.axes)]
        while pending:
            for arg in pending.pop().args:
                if arg not in nodes and arg not in kept and arg.op not in ("read", "argument"):
                    nodes.add(arg)
                    pending.append(arg)
        working = [node for node in nodes if node.op not in ("buffer", "write", "constant", "scalar")]
        return sorted(working or nodes, key=lambda node: node.id)


def _root(key: Key) -> Key:
    """The argument, array or call behind views and checks of layouts."""
    while isinstance(key, Node) and key.op in ("alias", "result"):
        source = key.args[0]
        if key.op == "result" and source.attr.name in ("conform", "conform_all"):
            source = [arg for arg in source.args if arg.op in MEMORY][key.attr]
        key = source
    return key


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def ops_of(part: Part) -> tuple[str, ...]:
    """What a kernel fuses, in order."""
    return tuple(dict.fromkeys(op_name(node) for node in part.nodes if prominence(node))) or ("copy",)


def op_name(node: Node) -> str:
    """As the user's library calls it, if that is known."""
    if node.origin and node.origin.op and node.op != "check":
        return re.sub("[^a-zA-Z0-9]+", "_", _DECORATION.sub("", node.origin.op))  # It may come from a file.
    if node.op in ("reduce", "scan"):
        return "cum" * (node.op == "scan") + _FOLD_NAMES[node.attr[0]]
    return "matmul" if node.op == "contract" else node.op


def prominence(node: Node) -> int:
    """How much a node says of its kernel. Zero if it only moves or makes up elements."""
    return OPS[node.op].cost if node.op in OPS else _PROMINENCE.get(node.op, int(node.op == "cast"))


def _name_for(nodes: Iterable[Node]) -> str:
    """The most prominent ops, in the order that they run. It is also the kernel's symbol."""
    weights = Counter[str]()
    for node in filter(prominence, nodes):
        weights[op_name(node)] = max(weights[op_name(node)], prominence(node))
    chosen = [name for name, _ in weights.most_common(_MOST_NAMED_OPS)]
    while len(chosen) > 1 and len("_".join(chosen)) > _LONG_NAME:
        chosen.pop()
    return "_".join(name for name in weights if name in chosen) or "copy"
