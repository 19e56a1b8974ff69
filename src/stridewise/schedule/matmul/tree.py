"""The schedule of a product on tensor cores. Its body is the epilogue of one element.

Besides the terms of `schedule.tree` there is `fragment`: a value that the template has in registers, at the
counters of the row and the column. It is a product's sum, or an operand that came through shared memory.
"""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.ir.dtypes import DType
from stridewise.ir.graph import Node
from stridewise.ir.kernel import Memory
from stridewise.schedule.matmul.tilings import Demands, Tiling
from stridewise.schedule.tree import Schedule
from stridewise.targets.fragments import Tile


class Copying(enum.Enum):
    BULK = enum.auto()  # By TMA.
    PIECES = enum.auto()  # By each thread, 16 bytes at a time, asynchronously.
    ELEMENTS = enum.auto()  # By each thread, through registers, whatever the strides.


class Matrix(NamedTuple):
    """An array that moves to or from shared memory a tile at a time.

    A bulk copy needs only its tensor map. For the others, `corner` is the address of the task's first
    element, and `strides` are those along the tile's slow and fast axes.
    """

    dtype: DType
    tile: Tile
    copying: Copying
    map: int = 0
    corner: Node | None = None
    strides: tuple[Node, ...] = ()
    memory: Memory = Memory()


class Pass(NamedTuple):
    """Products that share a left factor, and so one sweep along their depth."""

    depth: Node
    left: Matrix
    rights: tuple[Matrix, ...]
    results: tuple[Node, ...]

    @property
    def factors(self) -> tuple[Matrix, ...]:
        return self.left, *self.rights


class Staged(NamedTuple):
    """An operand or a result of the epilogue that goes through shared memory, and its term."""

    matrix: Matrix
    term: Node


class Range(NamedTuple):
    """The part of loop `axis` that a task covers."""

    axis: int
    start: Node
    stop: Node


class Matmul(NamedTuple):
    tiling: Tiling
    demands: Demands
    tasks: Node
    batch: tuple[Range, ...]  # Each has one index.
    rows: Range
    columns: Range
    passes: tuple[Pass, ...]
    inputs: tuple[Staged, ...]
    outputs: tuple[Staged, ...]
    lanes: int  # The neighbouring columns that the epilogue takes at once: 1 or 2.

    @property
    def matrices(self) -> list[Matrix]:
        factors = [factor for each in self.passes for factor in each.factors]
        return factors + [staged.matrix for staged in (*self.inputs, *self.outputs)]


@dataclass(frozen=True, eq=False, kw_only=True)
class MatmulSchedule(Schedule):
    matmul: Matmul

    @functools.cached_property
    def key(self) -> str:
        return repr((self.terms, self.body, self.matmul))
