"""Turns parsed functions into the machine's programs: operands, control flow, and the opcode table.

Other modules fill the table with `decodes` and `computes`. A pattern must match the whole opcode,
so that a modifier that nobody implemented is reported instead of ignored.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from stridewise.emulator.arithmetic import round_up
from stridewise.emulator.faults import Array, EmulatorError, Kind
from stridewise.emulator.machine.builder import Builder, Reader, once_each
from stridewise.emulator.machine.core import Group, Machine
from stridewise.emulator.machine.program import Block, Program, Register
from stridewise.emulator.ptx.syntax import TYPES, Function, Label, Scope, Statement, Unit, Variable, literal

Writer = Callable[[Group, Array], None]
Handler = Callable[["Decoder"], None]
_F = TypeVar("_F", bound=Callable[..., Any])

_SPECIAL_REGISTERS: dict[str, Callable[[Machine], Array | int]] = {
    "%tid.x": lambda m: m.batch.index,
    "%ntid.x": lambda m: m.launch.block,
    "%ctaid.x": lambda m: m.batch.first_block + m.batch.block,
    "%nctaid.x": lambda m: m.launch.grid,
    "%laneid": lambda m: m.batch.lane,
    "%warpid": lambda m: m.batch.index // m.launch.warp,
    "%clusterid.x": lambda m: (m.batch.first_block + m.batch.block) // m.launch.cluster,
    "%nclusterid.x": lambda m: m.launch.grid // m.launch.cluster,
    **dict.fromkeys(("%cluster_ctarank", "%cluster_ctaid.x"), lambda m: m.batch.rank),
    **dict.fromkeys(("%cluster_nctarank", "%cluster_nctaid.x"), lambda m: m.launch.cluster),
    "WARP_SZ": lambda m: m.launch.warp,
    # Launches have one dimension.
    **{f"%{name}.{axis}": lambda m: 0 for name in ("tid", "ctaid", "clusterid") for axis in "yz"},
    **{f"%{name}.{axis}": lambda m: 1 for name in ("ntid", "nctaid", "nclusterid") for axis in "yz"},
}


class Operation(NamedTuple):
    """An instruction that only computes. With several results, `function` returns a tuple."""

    function: Callable[..., Any]
    result: str
    operands: Sequence[str]


_TABLE: list[tuple[str, Callable[..., Handler]]] = []


def decodes(pattern: str) -> Callable[[_F], _F]:
    """Register a function of a decoder and the pattern's groups."""

    def register(function: _F) -> _F:
        _TABLE.append((pattern, lambda *groups: lambda decoder: function(decoder, *groups)))
        return function

    return register


def computes(pattern: str) -> Callable[[_F], _F]:
    """Register a function from the pattern's groups to an Operation."""

    def register(function: _F) -> _F:
        _TABLE.append(
            (pattern, lambda *groups: functools.partial(Decoder.compute, operation=function(*groups)))
        )
        return function

    return register


@functools.cache
def _handler(opcode: str) -> Handler | None:
    return next(
        (make(*m.groups("")) for pattern, make in _TABLE if (m := re.fullmatch(pattern, opcode))), None
    )


@functools.lru_cache(4096)
def _constant(text: str, type_: str) -> Reader:
    value = np.frombuffer(literal(text, TYPES[type_]), TYPES[type_])
    return lambda group: value


class Kernel:
    """An entry and the functions that it calls. None may recurse, so each variable has a fixed address."""

    # Above zero, so that a null address faults; and variables get no more alignment than they declare.
    _SHARED_ORIGIN = 1024 + 16

    def __init__(self, unit: Unit, entry: Function) -> None:
        self.unit, self.entry = unit, entry
        self.local_bytes = 0
        self._static_shared = range(self._SHARED_ORIGIN, self._SHARED_ORIGIN)
        self._dynamic_alignment = 16
        self._addresses: dict[Variable, int] = {}
        self.decode = once_each(self._decode)
        self.program = self.decode(entry)

    def _decode(self, function: Function) -> Program:
        return Decoder(self, function).program()

    def shared(self, dynamic_bytes: int) -> range:
        """The addresses of a block's shared memory, in which the dynamic part comes last."""
        start = round_up(self._static_shared.stop, self._dynamic_alignment)
        if not self._static_shared:
            return range(start, start + dynamic_bytes)
        stop = start + dynamic_bytes if dynamic_bytes else self._static_shared.stop
        return range(self._static_shared.start, stop)

    def is_private(self, variable: Variable) -> bool:
        """Whether it lives in local memory, as the parameters of calls do here."""
        if variable.space == "param":
            return variable not in self.entry.parameters
        return variable.space == "local"

    def address(self, variable: Variable) -> Callable[[Machine], int]:
        if self.is_private(variable) or (variable.space == "shared" and variable.size):
            address = self.allocate(variable)
            return lambda machine: address
        if variable.space == "shared":
            self._dynamic_alignment = max(self._dynamic_alignment, variable.alignment)
            return lambda machine: round_up(self._static_shared.stop, self._dynamic_alignment)
        return lambda machine: machine.launch.symbols[variable.name]

    def allocate(self, variable: Variable) -> int:
        if variable not in self._addresses:
            if variable.space == "shared":
                used = self._static_shared
                start = round_up(used.stop, variable.alignment)
                self._static_shared = range(used.start if used else start, start + variable.size)
            else:
                start = round_up(self.local_bytes, variable.alignment)
                self.local_bytes = start + variable.size
            self._addresses[variable] = start
        return self._addresses[variable]


class Decoder(Builder):
    """Decodes one function. A handler reads `operands`, and appends steps and gates."""

    statement: Statement

    def __init__(self, kernel: Kernel, function: Function) -> None:
        super().__init__()
        self.kernel, self.function = kernel, function
        self._starts = {label.position: Block() for label in function.labels}
        self._end = Block()
        self._registers: dict[tuple[Scope | None, str], Register] = {}

    @property
    def operands(self) -> list[str]:
        return self.statement.operands

    def program(self) -> Program:
        entry = self._block
        for position, statement in enumerate(self.function.statements):
            self.statement = statement
            if position in self._starts:
                self._continue_in(self._starts[position])
            handler = _handler(self.statement.opcode)
            if handler is None:
                raise EmulatorError(
                    Kind.UNKNOWN_OPCODE, f"{self.statement.opcode}\n  at {self.statement.source}"
                )
            try:
                self._decode(handler)
            except (ValueError, IndexError) as error:
                raise EmulatorError(Kind.MALFORMED, f"{error}\n  at {self.statement.source}") from None
        return Program(entry)

    def _decode(self, handler: Handler) -> None:
        self._begin(self.statement.source)
        guard = self.statement.guard
        if guard is None:
            return handler(self)
        # A guard is a branch around its instruction, so no step needs a mask.
        fork, skipped = self._block, Block()
        self._block = taken = Block()
        handler(self)
        self._continue_in(skipped)
        if not taken.steps and len(taken.targets) == 1:
            taken = taken.targets[0]
        fork.condition = self.register(guard.lstrip("!"))
        fork.targets = (taken, skipped) if guard.startswith("!") else (skipped, taken)

    # Control flow

    def jump(self, label: str | None) -> None:
        """Leave for a label, or for the function's end."""
        target = self.symbol(label) if label else None
        if label and not isinstance(target, Label):
            raise ValueError(f"{label} is not a label")
        self._block.targets = (self._starts[target.position] if isinstance(target, Label) else self._end,)
        self._block = Block()

    def compute(self, operation: Operation) -> None:
        function, (results, *operands) = operation.function, self.operands
        if len(operands) != len(operation.operands):
            raise ValueError(f"expected {len(operation.operands)} source operands")
        readers = list(map(self.reader, operands, operation.operands))
        write, *others = [self.writer(result.strip(), operation.result) for result in results.split("|")]
        if others:
            self.step(lambda g: _write_all(g, [write, *others], function(*[read(g) for read in readers])))
        elif len(readers) == 2:
            a, b = readers
            self.step(lambda g: write(g, function(a(g), b(g))))
        else:
            self.step(lambda g: write(g, function(*[read(g) for read in readers])))

    # Operands

    def symbol(self, name: str) -> Variable | Label | None:
        scope: Scope | None = self.statement.scope
        while scope and name not in scope.symbols:
            scope = scope.parent
        return scope.symbols[name] if scope else None

    def register(self, name: str) -> Register:
        """A declared or special register, or one that holds a variable's address."""
        scope: Scope | None = self.statement.scope
        while scope:
            if register := self._registers.get((scope, name)):
                return register
            dtype = scope.registers.get(name, scope.registers.get(name.rstrip("0123456789") + "<"))
            if dtype is not None:
                return self._registers.setdefault((scope, name), Register(dtype))
            if isinstance(variable := scope.symbols.get(name), Variable):
                register = Register(TYPES["u64"], self.kernel.address(variable))
                return self._registers.setdefault((scope, name), register)
            scope = scope.parent
        if name not in _SPECIAL_REGISTERS:
            raise ValueError(f"{name} is not declared")
        return self._registers.setdefault((None, name), Register(TYPES["u32"], _SPECIAL_REGISTERS[name]))

    def reader(self, operand: str, type_: str) -> Reader:
        """A register wider than the type gives its low bits."""
        if operand[0] in "-0123456789":
            return _constant(operand, type_)
        if operand[0] == "!":
            predicate = self.reader(operand[1:], type_)
            return lambda group: ~predicate(group)
        register, dtype = self._fitting(operand, type_)
        self._reads.append(register)
        if register.dtype.itemsize == dtype.itemsize:
            return lambda group: group[register].view(dtype)
        whole, low = f"u{register.dtype.itemsize}", f"u{dtype.itemsize}"
        return lambda group: group[register].view(whole).astype(low).view(dtype)

    def writer(self, operand: str, type_: str) -> Writer:
        """A register wider than the type is extended, by the type's sign."""
        if operand == "_":
            return lambda group, value: None
        register, dtype = self._fitting(operand, type_)
        self._writes.append(register)
        if register.dtype.itemsize == dtype.itemsize:
            return lambda group, value: group.__setitem__(register, value)
        low, whole = (f"{'i' if dtype.kind == 'i' else 'u'}{d.itemsize}" for d in (dtype, register.dtype))
        return lambda group, value: group.__setitem__(register, value.view(low).astype(whole))

    def address(self, operand: str) -> Reader:
        """`[base+offset]`, or a bare register or variable, as int64."""
        base, _, offset = operand.strip("[]").replace(" ", "").partition("+")
        narrow = not base[0].isdigit() and self.register(base).dtype.itemsize == 4
        read, displacement = self.reader(base, "u32" if narrow else "s64"), int(offset or "0", 0)
        if narrow:
            return lambda group: (read(group) + np.uint32(displacement % 2**32)).astype(np.int64)
        return (lambda group: read(group) + displacement) if displacement else read

    def _fitting(self, name: str, type_: str) -> tuple[Register, np.dtype[Any]]:
        register, dtype = self.register(name), TYPES[type_]
        if register.dtype.itemsize < dtype.itemsize or (register.dtype.kind == "b") != (dtype.kind == "b"):
            raise ValueError(f"{name} can't hold a .{type_}")
        return register, dtype


def _write_all(group: Group, writers: Sequence[Writer], values: Sequence[Array]) -> None:
    for write, value in zip(writers, values, strict=True):
        write(group, value)
