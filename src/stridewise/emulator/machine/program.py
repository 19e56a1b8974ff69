"""What a decoder hands to the machine: basic blocks of steps, which are functions of a group of threads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stridewise.emulator.faults import Array, Fault

if TYPE_CHECKING:
    from stridewise.emulator.machine.core import Group, Machine


@dataclass(eq=False, slots=True)
class Register:
    """Its values never change in place. They have an entry or a row for each thread, or one for all."""

    dtype: np.dtype[Any]
    initial: Callable[[Machine], Array | int] | None = None


class Step(NamedTuple):
    run: Callable[[Group], None]
    source: str  # Where it came from, for messages.
    reads: Sequence[Register]
    writes: Sequence[Register]
    in_flight: Sequence[Register] = ()  # Those that it goes on using until a wait.
    is_move: bool = False  # From one register to another.


class Gate(NamedTuple):
    """Holds threads at the start of a block."""

    is_open: Callable[[Group], Array]
    diagnose: Callable[[Group], Fault]  # Why it stays shut, once no thread can run.
    source: str
    reads: Sequence[Register]


@dataclass(eq=False, slots=True)
class Block:
    """Threads leave for the second target if `condition` holds, else for the first; with none, they end."""

    gate: Gate | None = None
    steps: list[Step] = field(default_factory=list)
    targets: Sequence[Block] = ()
    condition: Register | None = None
    # Filled in by Program:
    priority: int = 0
    exports: set[Register] = field(default_factory=set)  # What it writes that outlives it.
    expired: list[list[Register]] = field(default_factory=list)  # The temporaries that each step uses last.


class Program:
    """One function's blocks, in the order that lets divergent threads meet again soonest."""

    def __init__(self, entry: Block) -> None:
        self.blocks = _loops_first(_reverse_postorder(entry))
        lasting = {register for block in self.blocks for register in _imports(block)}
        self.lasting_registers = len(lasting)
        watched = _watched([step for block in self.blocks for step in block.steps])
        for priority, block in enumerate(self.blocks):
            if watched:
                block.steps = [_watching(step, watched) for step in block.steps]
            last_use = {r: k for k, step in enumerate(block.steps) for r in (*step.reads, *step.writes)}
            block.priority = priority
            block.exports = {register for step in block.steps for register in step.writes} & lasting
            block.expired = [[] for _ in block.steps]
            for register, position in last_use.items():
                if register not in lasting and register is not block.condition:
                    block.expired[position].append(register)


def _watched(steps: Sequence[Step]) -> set[Register]:
    """The registers that may be in flight, under any of the names that moves give them."""
    found = {register for step in steps for register in step.in_flight}
    moves = [{*step.reads, *step.writes} for step in steps if step.is_move]
    while linked := [move for move in moves if len(move & found) == 1 < len(move)]:
        found.update(*linked)
    return found


def _watching(step: Step, watched: Set[Register]) -> Step:
    """The step, made to report its use of watched registers."""
    used = {*step.reads, *step.writes}.intersection(watched).difference(step.in_flight)

    def run(group: Group) -> None:
        if step.is_move:
            group.machine.warpgroups.rename(group.threads, step.reads[0], step.writes[0])
        else:
            for register in used:
                group.machine.warpgroups.touch(group.threads, register)
        step.run(group)

    return step._replace(run=run) if used else step


def _imports(block: Block) -> set[Register]:
    """The registers that a block reads before it writes them."""
    needed = {block.condition} if block.condition else set()
    for step in reversed(block.steps):
        needed.difference_update(step.writes)
        needed.update(step.reads)
    return needed.union(block.gate.reads if block.gate else ())


def _reverse_postorder(entry: Block) -> list[Block]:
    order, seen, path = [], {entry}, [entry]
    while path:
        unseen = next((target for target in path[-1].targets if target not in seen), None)
        if unseen is None:
            order.append(path.pop())
        else:
            seen.add(unseen)
            path.append(unseen)
    return order[::-1]


def _loops_first(order: Sequence[Block]) -> list[Block]:
    """Move each loop's body up to its header, so that threads that leave early wait for the rest."""
    position = {block: k for k, block in enumerate(order)}
    sources = defaultdict(list)
    for block in order:
        for target in block.targets:
            sources[target].append(block)
    headers: dict[Block, list[int]] = {block: [] for block in order}
    for start, header in enumerate(order):
        body, frontier = {header}, [header]
        while frontier:
            for source in sources[frontier.pop()]:
                if source not in body and position[source] > start:
                    body.add(source)
                    frontier.append(source)
        for block in body:
            headers[block].append(start)
    return sorted(order, key=headers.__getitem__)
