"""Matrices in registers: their sums, and their loads from and stores to tiles of shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stridewise.ir.dtypes import F32, I32, I64, DType
from stridewise.ir.kernel import Builder, Value, Variable
from stridewise.schedule.matmul.tilings import Tiling
from stridewise.targets.fragments import WARP, RowMap


class Thread(NamedTuple):
    """A thread's place among those that work together, as int32."""

    number: Value
    lane: Value
    warp: Value

    @staticmethod
    def current(builder: Builder) -> Thread:
        """In its whole block."""
        number = builder.emit("special", (), I64, 1, "thread").cast(I32)
        return Thread(number, number & WARP - 1, number >> 5)


def _registers(op: str, args: Sequence[Value], dtype: DType, count: int, attr: object) -> list[Value]:
    """The results of an instruction that has several."""
    builder = args[0].builder
    results = builder.emit(op, tuple(args), dtype, count, attr)
    return [builder.emit("register", (results,), dtype, 1, k) for k in range(count)]


def zero_sums(builder: Builder, tiling: Tiling) -> list[Variable]:
    """A thread's share of one product, in the order of the tiling's layout."""
    return [Variable(builder.value(0, F32)) for _ in range(tiling.sums)]


def update(sums: Sequence[Variable], op: str, *operands: Value, attr: object = None) -> None:
    """Pass sums through an instruction, after its other operands."""
    updated = _registers(op, [*operands, *(each.get() for each in sums)], F32, len(sums), attr)
    for each, value in zip(sums, updated, strict=True):
        each.set(value)


def _row_address(rows: RowMap, part: int, thread: Thread) -> Value:
    return thread.lane.builder.emit(
        "row_address", (thread.lane, thread.warp), I32, 1, rows._replace(part=part)
    )


def load_matrices(tile: Value, rows: RowMap, thread: Thread, parts: range) -> list[Value]:
    """Parts of a fragment, with one statement for each, as words of two elements."""
    return [
        word
        for part in parts
        for word in _registers(
            "load_matrices", (tile, _row_address(rows, part, thread)), I32, rows.matrices, rows.transposed
        )
    ]


def store_matrices(words: Sequence[Value], tile: Value, rows: RowMap, thread: Thread) -> None:
    """The mirror of `load_matrices`, for all the parts."""
    for part, first in enumerate(range(0, len(words), rows.matrices)):
        address = _row_address(rows, part, thread)
        tile.builder.effect(
            "store_matrices", (tile, address, *words[first : first + rows.matrices]), rows.transposed
        )
