"""The kernel IR: structured control flow over typed vectors, and the builder that writes it.

A value has a dtype and a number of lanes; one lane is a scalar, and scalars and Python numbers
broadcast against vectors. Values are immutable. A `Variable` carries state across branches and loops.
Addresses are int64 values, and every access states its own.

Instructions have the machine's meaning, not NumPy's. Division, remainder and shifts are undefined
for a zero divisor, an overflow or an oversized count; `//` and `%` truncate; a float outside an
integer's range casts to an arbitrary value; and `min(a, b)` is `a if a < b else b`, so a NaN yields `b`.

    def softsign(x: Value) -> Value:
        return x / (1 + abs(x))
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from stridewise.ir.dtypes import BOOL, I64, SIGNED, DType, Number

_COMPARISONS = frozenset({"eq", "ne", "lt", "le"})


class Capabilities(Protocol):
    """What routines may ask of the target that they are built for."""

    @property
    def has_scalb(self) -> bool: ...
    @property
    def has_logb(self) -> bool: ...
    @property
    def rounds_bfloat16(self) -> bool: ...
    @property
    def permute_bytes(self) -> int: ...
    @property
    def vector_bytes(self) -> int: ...


class Space(enum.Enum):
    ANY = enum.auto()
    GLOBAL = enum.auto()
    READ_ONLY = enum.auto()  # Global memory that nothing writes while the kernel runs.
    SHARED = enum.auto()


class Bounds(NamedTuple):
    """Makes memory a buffer, outside which loads give zero and stores do nothing."""

    start: int  # The number of the kernel's parameter that holds its lowest address,
    size: int  # and of the one that holds its size in bytes.
    huge: bool = False  # One descriptor can't cover it.


class Memory(NamedTuple):
    """What an access may assume. A streaming store bypasses the cache."""

    space: Space = Space.ANY
    alignment: int = 1
    stream: bool = False
    bounds: Bounds | None = None


ANY_MEMORY = Memory()


def _binary(op: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    if reflected:
        return lambda self, other: self.builder.op(op, other, self)
    return lambda self, other: self.builder.op(op, self, other)


class Value:
    """The result of an instruction, a parameter, or a literal (one number, or a tuple of one per lane)."""

    __slots__ = ("builder", "dtype", "lanes", "literal", "repeats")

    def __init__(self, builder: Builder, dtype: DType, lanes: int = 1, literal: Any = None) -> None:
        self.builder, self.dtype, self.lanes, self.literal = builder, dtype, lanes, literal
        self.repeats: Value | None = None

    @property
    def scalar(self) -> Value | None:
        """The one value that all lanes are known to hold, however the vector was put together."""
        if self.lanes > 1 and self.literal is not None and not isinstance(self.literal, tuple):
            return Value(self.builder, self.dtype, 1, self.literal)
        return self if self.lanes == 1 else self.repeats

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__, __mod__ = _binary("div"), _binary("rem")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt"), _binary("lt", True)
    __le__, __ge__ = _binary("le"), _binary("le", True)
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> Value:
        return self.builder.op("neg", self) if self.dtype.is_float else 0 - self

    def __abs__(self) -> Value:
        return self.builder.op("abs", self)

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is not known while building; use Builder.when or Value.select")

    def select(self, yes: Operand, no: Operand) -> Value:
        """`yes` where this mask is set, else `no`. One of the two must be a Value."""
        builder = self.builder
        yes, no = builder.unify(yes, no, lanes=self.lanes)
        condition = self if self.lanes == 1 else self.splat(yes.lanes)
        return builder.lanewise("select", (condition, yes, no), yes.dtype)

    def cast(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else self.builder.lanewise("cast", (self,), dtype)

    def bitcast(self, dtype: DType) -> Value:
        assert dtype.size == self.dtype.size, (dtype, self.dtype)
        return self if dtype is self.dtype else self.builder.lanewise("bitcast", (self,), dtype)

    def bits(self) -> Value:
        """The same bits, as a signed integer."""
        return self.bitcast(SIGNED[self.dtype.size])

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, (self.lanes, lanes)
        if self.literal is not None:
            return Value(self.builder, self.dtype, lanes, self.literal)
        vector = self.builder.emit("splat", (self,), self.dtype, lanes)
        vector.repeats = self
        return vector

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The chosen lanes of this vector followed by `other`. A pick of -1 is any value."""
        if self.scalar is not None and (other is None or other.scalar is self.scalar):
            return self.scalar.splat(len(picks))
        if len(picks) > 1 and min(picks) == max(picks) >= 0:
            return self.shuffle(picks[:1], other).splat(len(picks))
        operands = (self,) if other is None else (self, other)
        return self.builder.emit("shuffle", operands, self.dtype, len(picks), tuple(picks))

    def any(self) -> Value:
        """Whether any lane of this mask is set."""
        return self.builder.emit("any", (self,), BOOL) if self.scalar is None else self.scalar


Operand = Value | Number


class Instruction(NamedTuple):
    op: str
    args: tuple[Value, ...]
    result: Value | None
    attr: Any


@dataclass(slots=True)
class Branch:
    condition: Value
    then: Block = field(default_factory=list)
    otherwise: Block = field(default_factory=list)


@dataclass(slots=True)
class Loop:
    """Repeats its body, which holds one `stay` instruction at its own level: the loop's only exit."""

    body: Block = field(default_factory=list)
    counted: bool = False  # How often does not depend on data or addresses.


Block = list[Instruction | Branch | Loop]


def interleaved(copies: Sequence[Block]) -> Block:
    """Independent copies of the same code, an instruction of each in turn. Their counted loops become one."""
    block: Block = []
    for statements in zip(*copies, strict=True):
        first = statements[0]
        if isinstance(first, Loop) and first.counted:
            block.append(Loop(interleaved([loop.body for loop in statements if isinstance(loop, Loop)])))
        else:
            block += [first] if isinstance(first, Instruction) and first.op == "stay" else statements
    return block


@dataclass(eq=False, slots=True)
class Function:
    name: str
    parameters: tuple[Value, ...]
    body: Block
    result: DType | None = None
    cold: bool = False  # Seldom run, so compile it quickly rather than well.
    words: int = 0  # A GPU kernel takes this many 64-bit parameters by value, and then its tensor maps.
    tensor_maps: int = 0
    registers: int = 128  # For each thread. A multiprocessor has this many for the widest team, of 512.


class Variable:
    """A mutable value of a fixed type."""

    __slots__ = ("builder", "dtype", "lanes")

    def __init__(self, initial: Value) -> None:
        self.builder, self.dtype, self.lanes = initial.builder, initial.dtype, initial.lanes
        self.set(initial)

    def get(self) -> Value:
        return self.builder.emit("get", (), self.dtype, self.lanes, self)

    def set(self, value: Operand) -> None:
        value = self.builder.value(value, self.dtype).splat(self.lanes)
        assert value.dtype is self.dtype, (value.dtype, self.dtype)
        self.builder.effect("set", (value,), self)


class Builder:
    """Appends instructions to one function."""

    def __init__(self, name: str, parameters: Sequence[DType], target: Capabilities) -> None:
        self.target = target
        self.parameters = tuple(Value(self, dtype) for dtype in parameters)
        self.function = Function(name, self.parameters, [])
        self.block = self.function.body
        self._outlined: dict[tuple[Any, ...], Function] = {}

    def emit(self, op: str, args: tuple[Value, ...], dtype: DType, lanes: int = 1, attr: Any = None) -> Value:
        result = Value(self, dtype, lanes)
        self.block.append(Instruction(op, args, result, attr))
        return result

    def lanewise(self, op: str, args: tuple[Value, ...], dtype: DType) -> Value:
        """An instruction on each lane. Where no operand's lanes differ, it is done once and repeated."""
        lanes = args[-1].lanes
        if lanes > 1 and all(arg.scalar is not None for arg in args):
            scalars = tuple(arg.scalar for arg in args if arg.scalar is not None)
            return self.emit(op, scalars, dtype).splat(lanes)
        return self.emit(op, args, dtype, lanes)

    def effect(self, op: str, args: tuple[Value, ...] = (), attr: Any = None) -> None:
        self.block.append(Instruction(op, args, None, attr))

    # Values

    def value(self, operand: Operand, dtype: DType = I64, lanes: int = 1) -> Value:
        """A number as a literal of `dtype`; a Value as it is."""
        return operand if isinstance(operand, Value) else Value(self, dtype, lanes, dtype.represent(operand))

    def vector(self, numbers: Sequence[Number], dtype: DType) -> Value:
        literal = tuple(map(dtype.represent, numbers))
        repeats = len(literal) == 1 or (dtype is BOOL and len(set(literal)) == 1)
        return Value(self, dtype, len(literal), literal[0] if repeats else literal)

    def variable(self, initial: Operand) -> Variable:
        return Variable(self.value(initial))

    def unify(self, *operands: Operand, lanes: int = 1) -> tuple[Value, ...]:
        """The operands with one dtype and one number of lanes."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        dtype = values[0].dtype
        for value in values:
            assert value.dtype is dtype, (value.dtype, dtype)
            lanes = max(lanes, value.lanes)
        return tuple(self.value(operand, dtype).splat(lanes) for operand in operands)

    def op(self, name: str, *operands: Operand) -> Value:
        """A lane-wise instruction on operands of one dtype.

        Besides the operators of Value there are: min, max, and for floats sqrt, fma, floor, ceil, trunc,
        rint, copysign and scalb (`a * 2**floor(b)`, where the target has it); for integers popcount,
        clz, ctz, bswap and mulhi (the upper half of the product). A target that has logb
        (`floor(log2(abs(a)))`) also has significand: `a` scaled into [0.75, 1.5), 1 for 0 or infinity,
        and NaN below 0.
        """
        args = self.unify(*operands)
        return self.lanewise(name, args, BOOL if name in _COMPARISONS else args[0].dtype)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        return self.op("fma", a, b, c)

    def opaque(self, integer: Value) -> Value:
        """The same scalar, which LLVM can't see through. Addresses are already hoisted, so hiding a
        loop's counter saves the time of strength reduction, and the registers that it would spill."""
        return self.emit("opaque", (integer,), integer.dtype)

    def lookup(self, table: Sequence[Number], dtype: DType, index: Value) -> Value:
        """`table[index]`, for an index in range. Up to `target.permute_bytes` of table stay in registers."""
        return self.emit("lookup", (index,), dtype, index.lanes, tuple(map(dtype.represent, table)))

    def permute(self, picks: Value, low: Value, high: Value | None = None) -> Value:
        """Lanes of one or two whole registers, of one of `target.permuted_sizes`. Picks wrap around."""
        return self.emit("permute", (picks, low, *([] if high is None else [high])), low.dtype, picks.lanes)

    # Memory

    def table(self, numbers: Sequence[Number], dtype: DType) -> Value:
        """The address of some constants, on a CPU."""
        return self.emit("table", (), I64, 1, (tuple(map(dtype.represent, numbers)), dtype))

    def load(
        self,
        dtype: DType,
        base: Value,
        offset: Operand = 0,
        lanes: int = 1,
        mask: Value | None = None,
        memory: Memory = ANY_MEMORY,
    ) -> Value:
        """Consecutive elements, or one for each lane of a vector `offset`. Masked-off lanes are zero."""
        offset = self.value(offset)
        masks = () if mask is None else (mask,)
        return self.emit("load", (base, offset, *masks), dtype, max(lanes, offset.lanes), memory)

    def store(
        self,
        value: Operand,
        base: Value,
        offset: Operand = 0,
        mask: Value | None = None,
        memory: Memory = ANY_MEMORY,
    ) -> None:
        """The mirror of `load`."""
        masks = () if mask is None else (mask,)
        self.effect("store", (base, self.value(offset), self.value(value), *masks), memory)

    def atomic(self, op: str, address: Value, *operands: Operand) -> Value:
        """A sequentially consistent load, add, and, xchg or cmpxchg of an int64; returns the old value."""
        return self.emit("atomic", (address, *map(self.value, operands)), I64, 1, op)

    def stack(self, size: Operand) -> Value:
        """The address of `size` bytes that last until the function returns."""
        return self.emit("stack", (self.value(size),), I64)

    def symbol(self, name: str | Function) -> Value:
        """The address of a function of this module, or of something that the loader supplies."""
        return self.emit("symbol", (), I64, 1, name)

    # Control flow

    def call(self, callee: Function | Value | str, *operands: Operand, result: DType = I64) -> Value:
        """Call a function of this module, an address or a symbol. Numbers are passed as int64."""
        args = tuple(map(self.value, operands))
        if isinstance(callee, Function):
            return self.emit("call", args, callee.result or I64, 1, callee)
        address = self.symbol(callee) if isinstance(callee, str) else callee
        return self.emit("call", (address, *args), result)

    def leave(self, result: Operand = 0) -> None:
        """Return from the function."""
        value = self.value(result)
        self.function.result = value.dtype
        self.effect("return", (value,))

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Append to another block. A statement joins its parent only when it closes, so appending
        to an enclosing block hoists code to just before the open statement."""
        outer, self.block = self.block, block
        yield
        self.block = outer

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        assert condition.dtype is BOOL and condition.lanes == 1
        branch = Branch(condition)
        with self.inside(branch.then):
            yield
        self.block.append(branch)

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other arm of the `when` that has just closed."""
        branch = self.block.pop()
        assert isinstance(branch, Branch)
        with self.inside(branch.otherwise):
            yield
        self.block.append(branch)

    @contextmanager
    def loop(self, counted: bool = False) -> Iterator[None]:
        """Repeat until the condition given to `stay` is false."""
        loop = Loop(counted=counted)
        with self.inside(loop.body):
            yield
        self.block.append(loop)

    def stay(self, condition: Value) -> None:
        self.effect("stay", (condition,))

    @contextmanager
    def count(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Loop over `range(start, stop, step)`, for a positive step."""
        counter = self.variable(start)
        with self.loop():
            current = counter.get()
            self.stay(current < stop)
            yield current
            counter.set(current + step)

    def rarely(self, needed: Value, usual: Value, routine: Callable[..., Value], *args: Value) -> Value:
        """`usual`, except in the lanes where `needed` is set: those get `routine(*args)`.

        The routine is built once for each kernel, on scalars and out of line, so that an exact slow
        path costs little compile time and, while no lane needs it, one branch.
        """
        key = (routine, *(arg.dtype for arg in args))
        if key not in self._outlined:
            inner = Builder(routine.__name__.strip("_"), [arg.dtype for arg in args], self.target)
            inner._outlined, inner.function.cold = self._outlined, True
            inner.leave(routine(*inner.parameters))
            self._outlined[key] = inner.function
        lanes = max(value.lanes for value in (needed, usual, *args))
        result = Variable(usual.splat(lanes))
        with self.when(needed.any()):
            operands = tuple(value.splat(lanes) for value in (needed, usual, *args))
            result.set(self.emit("patch", operands, usual.dtype, lanes, self._outlined[key]))
        return result.get()
