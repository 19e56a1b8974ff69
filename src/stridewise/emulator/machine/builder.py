"""What every decoder does: append steps and gates to blocks, and make threads meet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from stridewise.emulator.faults import Array, Fault
from stridewise.emulator.machine.barriers import Barriers
from stridewise.emulator.machine.core import Group
from stridewise.emulator.machine.program import Block, Gate, Register, Step

Reader = Callable[[Group], Array]
_Function = TypeVar("_Function")
_Decoded = TypeVar("_Decoded")


def once_each(decode: Callable[[_Function], _Decoded]) -> Callable[[_Function], _Decoded]:
    """Decode each function when it is first called, and refuse one that comes to call itself."""
    known: dict[_Function, _Decoded | None] = {}

    def lookup(function: _Function) -> _Decoded:
        if function not in known:
            known[function] = None
            known[function] = decode(function)
        if (decoded := known[function]) is None:
            raise ValueError("recursion is not emulated")
        return decoded

    return lookup


def _all_lanes(group: Group) -> Array:
    return group.machine.warps.all_lanes


class Builder:
    """Builds one function. A subclass notes the registers that each instruction uses."""

    def __init__(self) -> None:
        self._block = Block()
        self._begin("")

    def _begin(self, source: str) -> None:
        self._source, self._reads, self._writes = source, list[Register](), list[Register]()

    def _continue_in(self, block: Block) -> None:
        self._block.targets, self._block = (block,), block

    def step(
        self, run: Callable[[Group], None], in_flight: Sequence[Register] = (), is_move: bool = False
    ) -> None:
        """Append a step that uses all of the instruction's registers so far."""
        reads, writes = tuple(self._reads), tuple(self._writes)
        self._block.steps.append(Step(run, self._source, reads, writes, in_flight, is_move))

    def gate(self, is_open: Reader, diagnose: Callable[[Group], Fault]) -> None:
        self._continue_in(Block(Gate(is_open, diagnose, self._source, tuple(self._reads))))

    def converge(self, masks: Reader = _all_lanes, excuse_exited: bool = True) -> None:
        """Hold each thread until the lanes of its mask have arrived."""
        self.gate(
            lambda g: g.machine.warps.absent(g.threads, masks(g), excuse_exited) == 0,
            lambda g: g.machine.warps.diagnose(g.threads, masks(g), excuse_exited),
        )

    def wait_at(self, barriers: Callable[[Group], Barriers]) -> None:
        """Hold each thread until the barrier that it last arrived at is complete."""
        self.gate(lambda g: barriers(g).is_open(g.threads), lambda g: barriers(g).diagnose(g.threads))
        self.step(lambda g: barriers(g).leave(g.threads))
