"""The whole pass order.

    trace      a call of the function    ->  a graph                              frontend
    fuse       the graph                 ->  groups of loop nests, and calls      fusion
    schedule   each group                ->  a loop tree free of sizes            schedule
    lower      each new loop tree        ->  kernel IR                            lower
    emit       kernel IR                 ->  LLVM text, then machine code         codegen
    link       launches and calls        ->  one callable                         runtime

A new size repeats the first three and the last, and finds its kernels already loaded. If the graph's
sizes are symbolic, it repeats none.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from stridewise import reproducer, targets
from stridewise.errors import StridewiseError
from stridewise.exclusive import exclusive
from stridewise.frontend.capture.session import Trace
from stridewise.fusion.plan import Plan, fuse
from stridewise.ir.graph import Graph, Node
from stridewise.options import Options
from stridewise.runtime.arrays import NDARRAYS, Arrays
from stridewise.runtime.native import CheckFailed
from stridewise.runtime.placement import Placement
from stridewise.runtime.probe import Probe
from stridewise.schedule.launch import Launch
from stridewise.schedule.templates import schedule


@dataclass(frozen=True)
class Compilation:
    graph: Graph
    outputs: Sequence[Node]
    plan: Plan
    steps: list[Launch | Node]  # One for each step of the plan.
    placement: Placement
    tma: str

    @property
    def target(self) -> targets.Target:
        return self.placement.target

    @exclusive
    def link(self, inputs: int, boxed: bool = False, probe: Probe | None = None) -> Callable[..., Any]:
        """Lower, emit and load the kernels that no cache holds, and join them up."""
        linker = self.placement.linker(self.graph)
        with self.reproducing():
            return linker.link(self.steps, self.outputs, inputs, boxed, probe)

    def reproducing(self) -> AbstractContextManager[None]:
        """A context for the later passes, in which an internal error saves a reproducer."""
        return _reproducing(self.graph, self.outputs, self.placement, self.tma)

    @property
    def failures(self) -> Callable[[CheckFailed], Exception]:
        """A function that gives what a failed check says to raise. It does not keep the graph alive."""
        checks = {node.id + 1: (node.attr, node.origin) for node in self.graph.effects if node.op == "check"}
        is_late = self.placement.is_asynchronous

        def failure(failed: CheckFailed) -> Exception:
            (kind, message), origin = checks[failed.args[0]]
            error: Exception = kind(f"{origin}: {message}" if origin else message)
            if is_late:
                error.add_note("A GPU reports this late: an earlier call may have caused it.")
            return error

        return failure


@exclusive
def compile_graph(
    graph: Graph, outputs: Sequence[Node], options: Options, arrays: Arrays = NDARRAYS
) -> Compilation:
    placement = Placement.choose(options, arrays)
    for call in graph.effects:
        if options.strict and call.op == "call" and not call.attr.deliberate:
            raise StridewiseError(
                f"{call.origin or 'the graph'}: strict=True expects every op to compile, but "
                f"{call.attr.name} would run in its own library. Use supported ops, or leave strict out."
            )
    with _reproducing(graph, outputs, placement, options.tma):
        return plan_graph(graph, outputs, placement, options.tma)


def plan_graph(graph: Graph, outputs: Sequence[Node], placement: Placement, tma: str) -> Compilation:
    target = placement.target
    plan = fuse(graph, outputs, on_cpu=not target.gpu)
    steps = [
        step.work
        if isinstance(step.work, Node)
        else schedule(plan.terms, step.work, plan.escaping, target, tma)
        for step in plan.steps
    ]
    return Compilation(graph, outputs, plan, steps, placement, tma)


def _reproducing(
    graph: Graph, outputs: Sequence[Node], placement: Placement, tma: str
) -> AbstractContextManager[None]:
    return reproducer.reproducing(
        lambda: reproducer.of_graph(graph, outputs, placement.target, tma, placement.arrays)
    )


@dataclass(frozen=True)
class TracedCompilation(Compilation):
    """Of one call of a jitted function. `runner` links it into a function of the trace's inputs."""

    trace: Trace
    runner: Callable[[], Callable[..., Any]]
    is_direct: bool = True  # Whether the graph is the whole call, with no wrapper of PyTorch's around it.


def compile_trace(trace: Trace, options: Options, arrays: Arrays = NDARRAYS) -> TracedCompilation:
    compilation = compile_graph(trace.graph, [output.memory for output in trace.outputs], options, arrays)
    runner = functools.partial(compilation.link, len(trace.script.inputs))
    return TracedCompilation(**vars(compilation), trace=trace, runner=runner)
