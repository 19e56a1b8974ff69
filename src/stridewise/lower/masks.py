"""How a masked access is lowered. The rules exclude each other, so their order does not matter.

A mask is uniform when it is one scalar condition. The builder tracks that through every spelling
(see `Value.scalar`), so the one test here recognises them all.

A buffer is memory with `Bounds`, which reads as zero past its end, so a load from it needs no branch. But
its bounds are checked a word at a time: of seven float16 values, the last shares a word with the end.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from stridewise.ir.dtypes import I64, U64, DType
from stridewise.ir.kernel import ANY_MEMORY, Memory, Value, Variable
from stridewise.targets import BUFFER_WORD


class Lowering(enum.Enum):
    SELECT = "a plain load, then a select"
    GUARDED = "a plain load, then a select, unless one of its words straddles the buffer's end"
    BRANCH = "one branch around a plain access"
    MASKED = "a masked access"


class MaskedAccess(NamedTuple):
    stores: bool
    uniform: bool
    buffer: bool = False


_FACTS = (  # What each field of an access says, when false and when true.
    ("it is a load", "it is a store"),
    ("the mask differs between lanes", "the mask is one condition"),
    ("the memory is not a buffer", "the memory is a buffer"),
)


class Rule(NamedTuple):
    """It applies to the accesses that agree with each of its fields that is not None."""

    lowering: Lowering
    stores: bool
    uniform: bool
    buffer: bool | None = None

    def declines(self, access: MaskedAccess) -> str | None:
        """Why it does not apply, if it does not."""
        facts = zip(self[1:], access, _FACTS, strict=True)
        return " and ".join(says[found] for wanted, found, says in facts if wanted == (not found)) or None


RULES = (
    Rule(Lowering.SELECT, stores=False, uniform=True, buffer=True),
    Rule(Lowering.GUARDED, stores=False, uniform=False, buffer=True),
    Rule(Lowering.BRANCH, stores=False, uniform=True, buffer=False),
    Rule(Lowering.BRANCH, stores=True, uniform=True),
    Rule(Lowering.MASKED, stores=False, uniform=False, buffer=False),
    Rule(Lowering.MASKED, stores=True, uniform=False),
)


def choose(stores: bool, mask: Value, memory: Memory) -> Lowering:
    access = MaskedAccess(stores, mask.scalar is not None, memory.bounds is not None)
    (lowering,) = [rule.lowering for rule in RULES if rule.declines(access) is None]
    return lowering


def load(
    dtype: DType, base: Value, offset: Value, lanes: int, mask: Value | None, memory: Memory = ANY_MEMORY
) -> Value:
    """Like `Builder.load`, for any mask. Consecutive lanes of which any is live start inside their buffer."""
    builder = base.builder

    def read(mask: Value | None = None) -> Value:
        return builder.load(dtype, base, offset, lanes, mask, memory)

    if mask is None or (lowering := choose(False, mask, memory)) is Lowering.MASKED:
        return read(mask)
    if lowering is Lowering.BRANCH:
        result = Variable(builder.value(0, dtype, lanes))
        with builder.when(mask.any()):
            result.set(read())
        return result.get()
    straddles = _straddles(dtype, base, offset, lanes, memory) if lowering is Lowering.GUARDED else None
    if straddles is None:
        return mask.select(read(), 0)
    result = Variable(builder.value(0, dtype, lanes))
    with builder.when(straddles):
        result.set(read(mask))
    with builder.otherwise():
        result.set(mask.select(read(), 0))
    return result.get()


def _straddles(dtype: DType, base: Value, offset: Value, lanes: int, memory: Memory) -> Value | None:
    """Whether the buffer ends inside a word of a load. None if its elements are checked one by one."""
    if offset.lanes > 1 or min(memory.alignment, BUFFER_WORD) <= dtype.size:
        return None
    assert memory.bounds
    start, size = (base.builder.emit("parameter", (), I64, 1, number) for number in memory.bounds[:2])
    left = (start + size - base - offset).bitcast(U64)
    return (left < lanes * dtype.size) & (left & BUFFER_WORD - 1).ne(0)


def store(value: Value, base: Value, offset: Value, mask: Value | None, memory: Memory = ANY_MEMORY) -> None:
    """Like `Builder.store`, for any mask."""
    builder = base.builder
    if mask is None or choose(True, mask, memory) is Lowering.MASKED:
        return builder.store(value, base, offset, mask, memory)
    with builder.when(mask.any()):
        builder.store(value, base, offset, None, memory)
