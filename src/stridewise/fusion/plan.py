"""From a graph to an ordered list of kernels-to-be and library calls."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from stridewise.fusion.cuts import Cut, Cuts, scatters_in_place
from stridewise.fusion.expand import Expansion, Home
from stridewise.fusion.groups import Group, merge
from stridewise.fusion.nest import Buffer, Kind, Nest, Terms, axes_of
from stridewise.fusion.order import CORE_CACHE
from stridewise.ir.graph import Graph, Node, reachable
from stridewise.ir.sizes import hint

_SMALL_GRAPH, _WORTH_REPLANNING = 500, 4 << 20  # A large graph is planned again only to spare many bytes.
_SIBLINGS = 4  # How many recent users of a buffer a new nest tries to join.
_MAX_SEARCH = 1024  # Edges to follow before a dependence is assumed.
_FUSED, _LAST, _STAGED = range(3)  # A write may join any kernel; only other writes; and only copy a snapshot.


@dataclass(eq=False)
class Step:
    """A group, or a call node. `refusals` says why a group did not join those that it reads from."""

    work: Group | Node
    first: int
    last: int
    after: dict[Step, bool] = field(default_factory=dict)  # True where the two may not merge.
    refusals: dict[Step, str] = field(default_factory=dict)
    merged_into: Step | None = None
    users: list[Step] = field(default_factory=list, repr=False)
    level: int = 0  # Above that of every step that it comes after.

    def current(self) -> Step:
        step = self
        while step.merged_into:
            step = step.merged_into
        return step

    def follow(self, others: Iterable[Step], apart: bool) -> None:
        for other in others:
            self.after[other] = apart
            other.current().users.append(self)
            self.level = max(self.level, other.current().level + 1)

    def absorb(self, other: Step) -> None:
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)
        for earlier, apart in other.after.items():
            self.after[earlier] = apart or self.after.get(earlier, False)
        self.refusals |= other.refusals
        self.users += other.users
        other.merged_into = self
        self.level = max(
            [self.level, *(s.level + 1 for s in map(Step.current, other.after) if s is not self)]
        )
        raised = [(0, 0, self)]  # By former level, so that a step is passed on after all that raise it.
        while raised:
            step = heapq.heappop(raised)[-1]
            for user in map(Step.current, step.users):
                if user is not step and user.level <= step.level:
                    heapq.heappush(raised, (user.level, user.first, user))
                    user.level = step.level + 1

    @property
    def nests(self) -> tuple[Nest, ...]:
        return self.work.nests if isinstance(self.work, Group) else ()

    @property
    def epoch(self) -> int:
        return (self.work if isinstance(self.work, Node) else self.nests[0].node).epoch

    @property
    def writes(self) -> list[Nest]:
        return [nest for nest in self.nests if nest.writes_argument]


@dataclass
class Plan:
    steps: list[Step]
    terms: Terms
    buffers: dict[Node, Buffer]
    escaping: set[Buffer]  # Temporaries that a step other than their producer reads.
    cuts: dict[Node, Cut]
    homes: dict[Node, Home]  # Of the kept nodes.


def fuse(graph: Graph, outputs: Sequence[Node], on_cpu: bool = False) -> Plan:
    """Plan hopefully, and again wherever that would read an overwritten argument or spill a cheap value."""
    nodes = reachable([*outputs, *graph.effects])
    writes = dict.fromkeys((node for node in graph.effects if node.op == "write"), _FUSED)
    recomputed: set[Node] = set()
    small = len(nodes) < _SMALL_GRAPH
    for attempt in range(3):
        plan = _attempt(nodes, writes, recomputed, on_cpu)
        spilled = {
            buffer.node
            for buffer in plan.escaping
            if plan.cuts.get(buffer.node) is Cut.SHARED and (small or hint(buffer.size) > _WORTH_REPLANNING)
        }
        unsafe = dict(_unsafe_writes(plan, graph))
        if not unsafe and (attempt or not spilled):
            return plan
        recomputed |= spilled
        writes |= {write: max(level, writes[write]) for write, level in unsafe.items()}
    return _attempt(nodes, dict.fromkeys(writes, _STAGED), recomputed, on_cpu)


def _attempt(nodes: Sequence[Node], writes: dict[Node, int], recomputed: set[Node], on_cpu: bool) -> Plan:
    snapshots: set[Node] = set()
    for write in (write for write, level in writes.items() if level == _STAGED):
        value = write.args[0]
        operands = value.args[1:] if scatters_in_place(write) else (value,)
        snapshots.update(node for node in operands if node.op not in ("constant", "iota"))
    cuts = Cuts(nodes, snapshots, recomputed)
    expansion = Expansion(nodes, cuts, 2 * CORE_CACHE if on_cpu else 0)
    steps = _Grouping(
        expansion, {write for write, level in writes.items() if level > _FUSED}, chains=on_cpu
    ).in_order()
    touched = Counter(b for step in steps if isinstance(step.work, Group) for b in step.work.accesses)
    escaping = {buffer for buffer, count in touched.items() if buffer.temporary and count > 1}
    return Plan(steps, expansion.terms, expansion.buffers, escaping, cuts.kept, expansion.homes)


class _Grouping:
    """Takes nests in program order, and merges each with its producers and with readers of its operands."""

    def __init__(self, expansion: Expansion, last_writes: set[Node], chains: bool) -> None:
        self.expansion, self.last_writes, self.chains = expansion, last_writes, chains
        self.steps: list[Step] = []
        self.calls: list[Step] = []
        self.producers: dict[Node, list[Step]] = defaultdict(list)
        self.sharers: dict[Buffer, list[Step]] = defaultdict(list)
        for number, work in enumerate(expansion.steps):
            self.steps.append(Step(work if isinstance(work, Node) else Group.of(work), number, number))
            if isinstance(work, Node):
                self._add_call(self.steps[-1], work)
            else:
                self._add_nest(self.steps[-1], work)

    def _producers_of(self, memory: Node) -> list[Step]:
        while memory.op in ("alias", "result"):
            memory = memory.args[0]
        return self.producers[memory]

    def _add_call(self, step: Step, call: Node) -> None:
        step.follow([other for operand in call.args for other in self._producers_of(operand)], apart=True)
        step.follow(self.calls[-1:], apart=True)
        self.producers[call].append(step)
        self.calls.append(step)

    def _add_nest(self, step: Step, nest: Nest) -> None:
        accesses = [load.attr for load in nest.loads]
        for access in accesses:
            step.follow(self._producers_of(access.buffer.node), apart=False)
        if nest.target and not nest.writes_argument:
            producers = self.producers[nest.target.buffer.node]
            if nest in self.expansion.ordered and producers:
                step.follow([producers.pop()], apart=True)
            producers.append(step)
        full = [a.buffer for a in (*accesses, nest.target) if a and set(axes_of(a.address)) >= set(nest.axes)]
        siblings = [other for buffer in full for other in reversed(self.sharers[buffer][-_SIBLINGS:])]
        for buffer in dict.fromkeys(full):
            self.sharers[buffer].append(step)
        tried: set[Step] = set()
        for other in [*sorted(step.after, key=lambda other: -other.current().last), *siblings]:
            if other.current() not in tried and other.current() is not step.current():
                tried.add(other.current())
                self._try_merge(other.current(), step.current())

    def _try_merge(self, first: Step, second: Step) -> None:
        if _may_depend([first], second):
            first, second = second, first
        if isinstance(first.work, Node) or isinstance(second.work, Node):
            return
        merged = self._order_refusal(first, second) or merge(
            self.expansion.terms, first.work, second.work, self.chains
        )
        if isinstance(merged, str):
            second.refusals[first] = merged
            return
        first.work = merged
        first.absorb(second)

    def _order_refusal(self, first: Step, second: Step) -> str | None:
        if first.epoch != second.epoch:
            return "an argument is overwritten between them"
        nests = first.nests + second.nests
        if any(nest.node in self.last_writes for nest in nests) and not all(n.writes_argument for n in nests):
            return "an argument may be overwritten only after its last use"
        if any(apart and other.current() is first for other, apart in second.after.items()):
            return "one overwrites part of what the other stores"
        between = [other for other in map(Step.current, second.after) if other not in (first, second)]
        return "another step must run between them" if _may_depend(between, first) else None

    def in_order(self) -> list[Step]:
        """Program order, with each epoch's writes as late as their users allow."""
        ordered: dict[Step, None] = {}
        live = [step for step in self.steps if not step.merged_into]
        pending = sorted(live, key=lambda step: (step.epoch, bool(step.writes), step.first), reverse=True)
        while pending:
            step = pending[-1]
            if waiting := [s for s in map(Step.current, step.after) if s is not step and s not in ordered]:
                pending += reversed(waiting)
            else:
                ordered[pending.pop()] = None
        return list(ordered)


def _may_depend(steps: list[Step], on: Step) -> bool:
    pending = [step for step in dict.fromkeys(steps) if step.level > on.level]
    seen, followed = set(pending), 0
    while pending and (followed := followed + len(pending[-1].after)) <= _MAX_SEARCH:
        for other in map(Step.current, pending.pop().after):
            if other is on:
                return True
            if other.level > on.level and other not in seen:
                seen.add(other)
                pending.append(other)
    return bool(pending)


def _unsafe_writes(plan: Plan, graph: Graph) -> Iterator[tuple[Node, int]]:
    """The writes that precede a read of the old contents or a possible failure, and how to delay them."""
    later: dict[Node, list[tuple[Step, Nest, Node]]] = defaultdict(list)  # Loads, by argument.
    may_fail, epoch = False, None
    for step in reversed(plan.steps) if any(step.writes for step in plan.steps) else ():
        if step.epoch != epoch:
            later, may_fail, epoch = defaultdict(list), False, step.epoch
        may_fail |= isinstance(step.work, Node) or any(nest.kind is Kind.CHECK for nest in step.nests)
        for nest in step.nests:
            for load in nest.loads:
                if load.attr.buffer.node.op == "argument":
                    later[load.attr.buffer.node].append((step, nest, load))
        for write in step.writes:
            argument = write.node.args[1]
            aliases = list(later) if argument in graph.tangled else [argument]
            clashes = [
                (s, n) for alias in aliases for s, n, load in later[alias] if _clash(write, step, s, n, load)
            ]
            if any(nest.writes_argument for _, nest in clashes):
                yield write.node, _STAGED
                yield from ((nest.node, _STAGED) for _, nest in clashes if nest.writes_argument)
            elif clashes or may_fail:
                yield write.node, _LAST


def _clash(write: Nest, step: Step, reader_step: Step, reader: Nest, load: Node) -> bool:
    """Whether a load, in the write's step or a later one, might see the write."""
    assert write.target
    stored, loaded = write.target.address, load.attr.address
    if write.target.buffer is not load.attr.buffer:
        return True
    if stored.high + write.value.dtype.size <= loaded.low or loaded.high + load.dtype.size <= stored.low:
        return False
    # A kernel loads an element before it stores it, and its writes come last, together.
    together = not reader.writes_argument or set(reader.axes) == set(write.axes)
    same_element = stored == loaded and load.dtype.size <= write.value.dtype.size
    return not (reader_step is step and write.kind is Kind.STORE and same_element and together)
