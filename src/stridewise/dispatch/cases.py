"""Runs a trace that was made on blanks: at any sizes that pass its guards, on any library's arrays.

Nothing here needs the traced function. The graph is planned once for each class of sizes, since what is
fast for 7 rows is not for a million. A plan is symbolic, and has guards of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stridewise.dispatch.arguments import Sizes, lies_as
from stridewise.dispatch.entry import MAX_LAYOUTS, PLAIN, Entry, planned_entry, recovery
from stridewise.dispatch.hosts import NUMPY, Host, host_of
from stridewise.dispatch.libraries import foreign_signature, is_foreign, is_plain_array, layout_of
from stridewise.errors import DeviceError, StridewiseError, Untraceable
from stridewise.exclusive import exclusive
from stridewise.explanation import text, watch
from stridewise.explanation.parts import Explanation
from stridewise.frontend.capture.session import Trace
from stridewise.fusion.nest import TINY
from stridewise.ir.graph import Alias
from stridewise.ir.resize import resized
from stridewise.ir.sizes import Binding, Symbols, hint
from stridewise.options import Options
from stridewise.pipeline import compile_graph
from stridewise.runtime.arrays import GpuArrays
from stridewise.runtime.native import CheckFailed, runtime
from stridewise.runtime.probe import Probe

MAX_PLANS = 64
_BITS_PER_CLASS = 3  # Sizes within a factor of 8 share a plan.


class Plan(NamedTuple):
    run: Callable[..., Any]
    recover: Callable[[Exception], object]
    overlaps: Callable[..., Any]
    serves: Callable[[Sizes], bool]


class Case:
    """`entry` takes a call's arguments. With a way to `fall_back`, it may ask for a plain run."""

    def __init__(
        self,
        name: str,
        trace: Trace,
        arity: int,
        options: Options,
        fall_back: Callable[[str], None] | None = None,
        probe: Callable[[Explanation], Probe] | None = None,
    ) -> None:
        self.trace, self._name, self._options = trace, name, options
        self._arity, self._fall_back, self._probe = arity, fall_back, probe
        self._symbols = trace.graph.symbols or Symbols()
        self._fits = self._symbols.tester()
        inputs, constants = trace.script.inputs, trace.script.constants
        self._given = [slot for slot in trace.layouts if inputs[slot].variable not in constants]
        self._written = [*{node.args[1].attr: None for node in trace.graph.effects if node.op == "write"}]
        self._rows = {  # The extents along which some array's elements are adjacent.
            repr(n)
            for x in trace.layouts.values()
            if len(x.shape) > 1
            for n, stride in zip(x.shape, hint(x.strides), strict=True)
            if abs(stride) == x.dtype.itemsize
        }
        self._by_layouts: dict[Any, Plan | bool] = {}  # True where no plan does.
        self._plans: dict[Any, list[Plan]] = {}
        self._placed: dict[Host, dict[int, Any]] = {}
        self.entry: Entry = planned_entry(
            trace, arity, self._given, self._by_layouts, self._find, bool(fall_back)
        )

    def watched_entry(self) -> Entry:
        """The entry that `explain`, `profile` or `check` wants, if one of them is watching."""
        if not (watcher := watch.current()):
            return self.entry
        if not watcher.probe and self._fall_back:
            return lambda args, kwargs: PLAIN
        if not watcher.probe:
            watcher.notes[f"{self._name} was loaded from a file, so it has no plain function"] = None
            return self.entry
        same = self._name, self.trace, self._arity, self._options, self._fall_back
        return watcher.double(self, lambda: Case(*same, watcher.probe)).entry

    def explanation(self, sizes: Sequence[int], host: Host) -> Explanation:
        """Plan for these sizes, without linking."""
        trace = self.trace
        has_products = any(node.op == "contract" for node in trace.graph.nodes)
        if has_products and isinstance(host.arrays, GpuArrays) and not self._options.target:
            raise DeviceError(
                f"{self._name} multiplies matrices on a CPU, but got arrays on a GPU. Compile it with "
                "that target."
            )
        memories = [output.memory for output in trace.outputs]
        graph, outputs = resized(trace.graph, memories, sizes, host.callee, self._symbolic(sizes))
        try:
            compilation = compile_graph(graph, outputs, self._options, host.arrays)
        except Untraceable as error:
            raise StridewiseError(f"{self._name} can't be compiled, as {error}") from None
        return Explanation(self._name, compilation, trace.script.labels)

    def _symbolic(self, sizes: Sequence[int]) -> list[int]:
        """The sizes that a plan leaves open: not an axis that vanishes, nor a row that is worth unrolling."""
        return [
            k for name, k in self._symbols.slots.items() if sizes[k] > (TINY if name in self._rows else 1)
        ]

    def _find(self, sizes: Sizes, *arrays: Any) -> Plan | bool:
        key = runtime().signature(*arrays)
        if key is None or not all(map(is_plain_array, arrays)):
            return True
        if any(map(is_foreign, arrays)):  # The native signature has only their types.
            key = tuple(map(foreign_signature, arrays))
        if not (plan := self._by_layouts.get(key)):
            plan = not self._accepts(sizes, arrays) or self._plan(sizes, host_of(arrays, self.trace.place))
            if len(self._by_layouts) >= MAX_LAYOUTS:
                self._by_layouts.clear()
            self._by_layouts[key] = plan
        return plan

    def _accepts(self, sizes: Sizes, arrays: Sequence[Any]) -> bool:
        if not self._fits(sizes):
            return False
        bound = Binding(self._symbols, {name: sizes[slot] for name, slot in self._symbols.slots.items()})
        found = dict(zip(self._given, map(layout_of, arrays), strict=True))
        if not all(lies_as(found[slot], Alias(*bound(tuple(self.trace.layouts[slot])))) for slot in found):
            return False
        for slot in self._written:
            if not found[slot].writeable:
                raise ValueError(
                    f"assignment destination is read-only: {self.trace.script.inputs[slot].label}"
                )
        return True

    @exclusive
    def _plan(self, sizes: Sizes, host: Host) -> Plan:
        symbolic = self._symbolic(sizes)
        # A size's class is negative, so that it is not mistaken for a size that the plan fixes.
        classes = (~(n.bit_length() // _BITS_PER_CLASS) if k in symbolic else n for k, n in enumerate(sizes))
        kind = host, *classes
        for plan in self._plans.get(kind, ()):
            if plan.serves(sizes):
                return plan
        text.log(explanation := self.explanation(sizes, host))
        compilation, probe = explanation.compilation, self._probe(explanation) if self._probe else None
        run = compilation.link(len(self.trace.script.inputs), probe=probe)
        serves = (compilation.graph.symbols or Symbols()).tester()  # Linking may have added guards.
        graph, checks = self.trace.graph, sum(node.op == "check" for node in compilation.graph.effects)
        if checks > 1 and not (self._fall_back or graph.epoch or compilation.placement.is_asynchronous):
            run = self._failing_in_order(run, host)
        run = run if host is NUMPY else host.wrapped(self._with_constants(run, host), self._written)
        plan = Plan(run, recovery(compilation, self._deviated, bool(self._fall_back)), host.overlaps, serves)
        if sum(map(len, list(self._plans.values()))) >= MAX_PLANS:
            self._plans.clear()
        self._plans.setdefault(kind, []).append(plan)
        return plan

    def _deviated(self) -> None:
        if self._fall_back:
            self._fall_back("the shape of a library call's result is not as it was traced")

    def _failing_in_order(self, run: Callable[..., Any], host: Host) -> Callable[..., Any]:
        """Kernels report any one of the checks that fail, where the function would have stopped at the first.
        Nothing has been written, so the earlier checks can run again, by themselves, until they all pass."""

        def ordered(*inputs: Any) -> Any:
            try:
                return run(*inputs)
            except CheckFailed as failed:
                error: Exception = failed
            graph, _ = resized(self.trace.graph, [], inputs, host.callee)
            graph.effects = [node for node in graph.effects if node.op != "write"]
            while True:
                compilation = compile_graph(graph, [], self._options, host.arrays)
                try:
                    compilation.link(len(inputs))(*inputs)
                except CheckFailed as failed:
                    error = compilation.failures(failed)
                    graph.effects = [node for node in graph.effects if node.id + 1 < failed.args[0]]
                else:
                    raise error

        return ordered

    def _with_constants(self, run: Callable[..., Any], host: Host) -> Callable[..., Any]:
        """The same function, but with the program's own arrays where the arguments are."""
        script, own = self.trace.script, [slot for slot in self.trace.layouts if slot not in self._given]
        if host not in self._placed:
            self._placed[host] = {k: host.placed(script.constants[script.inputs[k].variable]) for k in own}
        placed = self._placed[host].get
        return (lambda *inputs: run(*map(placed, range(len(inputs)), inputs))) if own else run
