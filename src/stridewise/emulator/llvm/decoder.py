"""Turns parsed functions into the machine's programs: operands, control flow, and the tables.

Other modules fill the tables with `decodes` and `intrinsic`. A pattern must match the whole instruction,
so that a flag that nobody implemented is reported instead of ignored.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from stridewise.emulator.faults import Array, EmulatorError, Kind
from stridewise.emulator.llvm import syntax
from stridewise.emulator.llvm.syntax import NAME, Function, Instruction, Type, Unit
from stridewise.emulator.llvm.values import CLEAN, Value, Variable, by_lane, in_full, shadow_for
from stridewise.emulator.machine.builder import Builder, Reader, once_each
from stridewise.emulator.machine.core import Group
from stridewise.emulator.machine.program import Block, Program, Register

_F = TypeVar("_F", bound=Callable[..., Any])
_Table = list[tuple[re.Pattern[str], Callable[..., None]]]
_INSTRUCTIONS: dict[str, _Table] = defaultdict(list)
_INTRINSICS: _Table = []


def decodes(opcodes: str, rest: str) -> Callable[[_F], _F]:
    """Register a function of a decoder and the groups of the pattern that follows any of the opcodes."""

    def register(function: _F) -> _F:
        for opcode in opcodes.split():
            _INSTRUCTIONS[opcode].append((re.compile(rest), function))
        return function

    return register


def intrinsic(pattern: str) -> Callable[[_F], _F]:
    """Register a function of a decoder, the result's type, the operands, and the groups of the name."""

    def register(function: _F) -> _F:
        _INTRINSICS.append((re.compile(pattern), function))
        return function

    return register


class Kernel:
    """An entry and the functions that it calls. None may recurse, so each name needs only one register."""

    def __init__(self, unit: Unit, entry: Function, buffer_flags: int) -> None:
        self.unit, self.buffer_flags = unit, buffer_flags
        # Above zero, so that a null address faults; and it gets no more alignment than it declares.
        self.shared_origin = 1024 + max(unit.shared.values(), default=16)
        self.decode = once_each(functools.partial(Decoder, self))
        self.program = self.decode(entry).program


class Decoder(Builder):
    """Decodes one function. Apart from phis, instructions must follow those whose results they use."""

    def __init__(self, kernel: Kernel, function: Function) -> None:
        super().__init__()
        self.kernel, self.function = kernel, function
        self.parameters = {p.name: Variable(p.type) for p in function.parameters if not function.is_kernel}
        self.returned = Variable(function.result) if function.result else None
        self._variables = dict(self.parameters)
        self._symbols = {table.name for table in kernel.unit.tables} | {p.name for p in function.parameters}
        self._starts = {label: Block() for label in function.blocks}
        self._phis: dict[str, list[tuple[Instruction, Variable, dict[str, str]]]] = defaultdict(list)
        self._edges: list[tuple[str, str, Block]] = []
        for label, instructions in function.blocks.items():
            self._label, self._block, self.neighbours = label, self._starts[label], instructions
            for position, instruction in enumerate(instructions):
                self.position = position
                self._attempt(instruction, self._decode)
        for source, target, block in self._edges:
            self._block = block
            if self._phis[target]:
                self._attempt(self._phis[target][0][0], functools.partial(self._feed_phis, source, target))
        self.program = Program(next(iter(self._starts.values())))

    def _attempt(self, instruction: Instruction, decode: Callable[[], None]) -> None:
        self.instruction, (result, text, line) = instruction, instruction
        self.opcode = text.partition(" ")[0]
        self._begin(f"line {line} of {self.function.name}: {f'{result} = ' if result else ''}{text}")
        try:
            decode()
        except (ValueError, IndexError, KeyError) as error:
            raise EmulatorError(Kind.MALFORMED, f"{error}\n  at {self._source}") from None

    def _decode(self) -> None:
        self._dispatch(_INSTRUCTIONS[self.opcode], self.instruction.text.partition(" ")[2], self.opcode)

    def call_intrinsic(self, name: str, result: Type | None, arguments: Sequence[Value]) -> None:
        self._dispatch(_INTRINSICS, name, f"llvm.{name}", result, arguments)

    def _dispatch(self, table: _Table, text: str, name: str, *arguments: Any) -> None:
        for pattern, handler in table:
            if match := pattern.fullmatch(text):
                return handler(self, *arguments, *match.groups(""))
        raise EmulatorError(Kind.UNKNOWN_OPCODE, f"{name}, in this form\n  at {self._source}")

    @functools.cached_property
    def users(self) -> dict[str, list[Instruction]]:
        found = defaultdict(list)
        for block in self.function.blocks.values():
            for instruction in block:
                for name in re.findall(f"%{NAME}", instruction.text):
                    found[name].append(instruction)
        return found

    # Operands and results

    def value(self, type_: Type, text: str) -> Value:
        if variable := self._variables.get(text):
            if variable.value.type != type_:
                raise ValueError(f"{text} has another type")
            self._reads += variable.registers
            return variable.value
        if text in self.kernel.unit.shared:
            text = str(self.kernel.shared_origin)
        if text[0] in "%@":
            if text not in self._symbols:
                raise ValueError(f"{text} is not defined")
            return Value(type_, lambda g: np.array([[g.machine.launch.symbols[text]]], np.uint64), _clean)
        row, undefined = syntax.constant(text, type_)
        shadow = shadow_for(undefined[..., None] * self.instruction.line, type_)
        return Value(type_, lambda g: row, lambda g: shadow)

    def operands(self, text: str) -> list[Value]:
        return [self.value(syntax.type_of(type_), value) for type_, _, value in syntax.operands(text)]

    def result(self, type_: Type) -> Variable:
        variable = self._variables[self.instruction.result or ""] = Variable(type_)
        self._writes += variable.registers
        return variable

    def compute(
        self,
        type_: Type,
        function: Callable[..., Array],
        operands: Sequence[Value],
        poisons: Callable[..., Array] | None = None,
    ) -> None:
        """An operation on each lane, which is poison where an operand is, or where `poisons` says."""
        result, line = self.result(type_), self.instruction.line

        def run(g: Group) -> None:
            arrays = [x.read(g) for x in operands]
            shadows = [by_lane(shadow) for x in operands if (shadow := x.shadow(g)) is not CLEAN]
            if poisons and (lanes := poisons(*arrays)).any():
                shadows.append(lanes[..., None] * line)
            shadow = shadow_for(functools.reduce(np.maximum, shadows), type_) if shadows else CLEAN
            result.write(g, function(*arrays), shadow)

        self.step(run)

    def rearrange(self, type_: Type, function: Callable[..., Array], operands: Sequence[Value]) -> None:
        """An operation that only moves lanes about, and so does the same to their shadows."""
        result = self.result(type_)

        def run(g: Group) -> None:
            shadow = CLEAN
            if any(x.shadow(g) is not CLEAN for x in operands):
                shadow = shadow_for(function(*(in_full(x.shadow(g), x.type) for x in operands)), type_)
            result.write(g, function(*(x.read(g) for x in operands)), shadow)

        self.step(run)

    # Control flow

    def jump(self, label: str) -> None:
        self._block.targets = (self._starts[label],)
        self._edges.append((self._label, label, self._block))

    def branch(self, condition: Reader, yes: str, no: str) -> None:
        fork, register = self._block, Register(np.dtype(bool))
        self._writes.append(register)
        self.step(lambda g: g.__setitem__(register, condition(g)))
        fork.targets, fork.condition = (Block(), Block()), register
        for edge, label in zip(fork.targets, (no, yes), strict=True):
            self._block = edge  # Where the target's phis get their values.
            self.jump(label)

    def phi(self, type_: Type, incoming: dict[str, str]) -> None:
        self._phis[self._label].append((self.instruction, self.result(type_), incoming))

    def _feed_phis(self, source: str, target: str) -> None:
        moves = [
            (phi, self.value(phi.value.type, incoming[source])) for _, phi, incoming in self._phis[target]
        ]
        self._writes += [register for phi, _ in moves for register in phi.registers]

        def run(g: Group) -> None:
            for phi, data, shadow in [(phi, x.read(g), x.shadow(g)) for phi, x in moves]:  # All at once.
                phi.write(g, data, shadow)

        self.step(run)


def _clean(group: Group) -> Array:
    return CLEAN
