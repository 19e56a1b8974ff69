"""Says what a compilation did: what fused, how each operand is loaded, and why."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from stridewise.fusion.nest import Buffer, Kind
from stridewise.fusion.plan import Step
from stridewise.ir.graph import Node, Origin
from stridewise.ir.ops import OPS
from stridewise.pipeline import TracedCompilation
from stridewise.schedule.build import Launch
from stridewise.schedule.tree import Walk

_SCALAR_WALKS = (Walk.FIXED, Walk.STRIDED, Walk.INDEXED)
_FOLD_NAMES = {"add": "sum", "mul": "product", "min": "min", "max": "max"}
_TEMPLATES = {
    "tile": "one pass over tiles",
    "rows": "row by row, each kept on chip between its passes",
    "columns": "in strips of columns, each kept on chip between its passes",
    "matmul": "a matrix product, which streams its weights as they lie",
    "split": "each task reduces its share, and a later kernel combines the shares",
}


class Report(str):
    """Text that shows as itself in a terminal or a notebook."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Kernel:
    """One generated kernel. `loads` maps each argument that it reads to "tma", "vector" or "scalar"."""

    name: str
    template: str
    loads: dict[str, str]
    ops: tuple[str, ...]
    lines: tuple[Origin, ...]
    traffic: int  # The bytes that it must move at least.


def kernels(compilation: TracedCompilation) -> dict[Step, Kernel]:
    records: dict[Step, Kernel] = {}
    for step, launch in zip(compilation.plan.steps, compilation.steps, strict=True):
        if isinstance(launch, Launch):
            loads = {
                _label(compilation, buffer): _mechanism(walks)
                for buffer, walks in launch.loads.items()
                if buffer.node.op == "argument"
            }
            lines = tuple(sorted({node.origin for node in _fused_nodes(compilation, step) if node.origin}))
            records[step] = Kernel(
                f"kernel{len(records)}", launch.template, loads, _ops(step), lines, launch.traffic
            )
    return records


def _mechanism(walks: Collection[Walk]) -> str:
    return "tma" if Walk.BULK in walks else "scalar" if all(w in _SCALAR_WALKS for w in walks) else "vector"


def _fused_nodes(compilation: TracedCompilation, step: Step) -> set[Node]:
    pending = [nest.node for nest in step.nests]
    nodes = set(pending)
    while pending:
        for arg in pending.pop().args:
            if arg not in nodes and arg not in compilation.plan.cuts and arg.op not in ("read", "argument"):
                nodes.add(arg)
                pending.append(arg)
    return {node for node in nodes if node.op not in ("buffer", "write", "constant")}


def _ops(step: Step) -> tuple[str, ...]:
    names: list[str] = []
    for nest in step.nests:
        names += [t.op for t in nest.terms if (t.op in OPS or t.op == "cast") and not nest.is_product]
        if nest.is_product:
            names.append("matmul")
        elif nest.kind is not Kind.STORE:
            fold = _FOLD_NAMES.get(nest.combiner or "", "")
            names.append(
                fold
                if nest.kind in (Kind.REDUCE, Kind.PARTIAL)
                else f"{fold} {nest.kind.name.lower()}".strip()
            )
    return tuple(dict.fromkeys(names)) or ("copy",)


def _label(compilation: TracedCompilation, buffer: Buffer) -> str:
    node = buffer.node
    if node.op == "argument":
        return str(compilation.trace.script.inputs[node.attr].label)
    source = node.args[0] if node.op in ("result", "buffer") else node
    name = (
        source.attr.name
        if source.op == "call"
        else _FOLD_NAMES[source.attr[0]]
        if source.op == "reduce"
        else source.op
    )
    return f"the {name} of {_places([source.origin])}"


def _places(origins: Iterable[Origin | None]) -> str:
    lines: dict[str, list[str]] = {}
    for origin in filter(None, origins):
        lines.setdefault(os.path.basename(origin.file), []).append(str(origin.line))
    return "; ".join(f"{file}:{','.join(numbers)}" for file, numbers in lines.items()) or "the result"


def explain(name: str, compilation: TracedCompilation) -> Report:
    records, target = kernels(compilation), compilation.target
    calls = len(compilation.steps) - len(records)
    heading = f"{name}: {_count(len(records), 'kernel')}, {_count(calls, 'library call')}"
    lines = [f"{heading}, for {target.cpu} with {8 * target.vector_bytes}-bit vectors"]
    for step, launch in zip(compilation.plan.steps, compilation.steps, strict=True):
        if isinstance(launch, Node):
            why = (
                launch.attr.why or "the library is the right tool"
                if launch.attr.deliberate
                else "a fallback, as no kernel can do it"
            )
            lines += ["", f"{launch.attr.name} ({_places([launch.origin])}) runs in its library: {why}"]
        else:
            lines += ["", *_describe(compilation, step, launch, records)]
    return Report("\n".join(lines))


def _describe(
    compilation: TracedCompilation, step: Step, launch: Launch, records: dict[Step, Kernel]
) -> Iterator[str]:
    kernel = records[step]
    yield f"{kernel.name} ({_places(kernel.lines)}) fuses {', '.join(kernel.ops)}"
    yield f"  schedule: {_TEMPLATES[kernel.template]}"
    yield f"  work: {_count(launch.tasks, 'task')}, moving {kernel.traffic:,} bytes"
    for buffer, walks in launch.loads.items():
        ways = [walk.value for walk in walks]
        ways += [f"no TMA, as {launch.bulk_refusals[buffer]}"] if buffer in launch.bulk_refusals else []
        yield f"  reads {_label(compilation, buffer)}: {'; '.join(ways)}"
    if launch.block:
        threads, shared, cluster = launch.block
        yield f"  blocks: {threads} threads, {shared:,} shared bytes" + f", in clusters of {cluster}" * (
            cluster > 1
        )
    needed = set(map(Step.current, step.after))
    for other, reason in {other.current(): reason for other, reason in step.refusals.items()}.items():
        if other in needed and other is not step:
            yield f"  not fused with {records[other].name}: {reason}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
