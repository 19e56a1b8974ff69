"""The terms of a schedule, which name no size: extents, strides, offsets and most constants are run-time
parameters."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.fusion.nest import Buffer, length_of
from stridewise.ir.dtypes import BOOL, I64, DType, Number
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index import Axis
from stridewise.ir.kernel import Bounds, Space
from stridewise.ir.layout import Layout
from stridewise.ir.sizes import maximum, minimum
from stridewise.targets import MAX_BUFFER_BYTES, Target


class Region(enum.Enum):
    """Memory that the launcher provides."""

    SCRATCH = enum.auto()
    SCRATCH_PITCH = enum.auto()  # Not memory, but the distance between the scratch of two threads.
    STATUS = enum.auto()


class Parameter(NamedTuple):
    """A 64-bit word: a number, plus an address or the value of a scalar node."""

    number: int
    base: Buffer | Region | Node | None = None


def reach(layouts: Sequence[Layout]) -> tuple[int, int]:
    """The offsets of the lowest byte of any of the layouts, and of the byte after the highest."""
    starts = [layout.address().low for layout in layouts]
    ends = [start + layout.span for start, layout in zip(starts, layouts, strict=True)]
    return functools.reduce(minimum, starts), functools.reduce(maximum, ends)


class Operands:
    """The terms and parameters of one schedule."""

    def __init__(
        self,
        spaces: Callable[[Buffer], Space] | None = None,
        bounded: bool = False,
        permuting: Target | None = None,
    ) -> None:
        self.permuting = permuting  # A target that may load a window of memory, and permute it.
        self.spaces = spaces  # Where a buffer lies, on a target whose accesses must know that.
        self.bounded = bounded  # Whether accesses to global memory must know its bounds too.
        self.graph = Graph()
        self.parameters: list[Parameter] = []
        self.axes: dict[Axis, int] = {}
        self.starts: dict[Hashable, list[int]] = {}  # For each walk of a buffer, the offsets with a pointer.
        self._by_key: dict[Hashable, Node] = {}
        self.true = self.graph.constant(True, BOOL)

    def term(self, op: str, *args: Node, dtype: DType = I64, attr: object = None) -> Node:
        return self.graph.node(op, dtype, (), args, attr)

    def integer(self, value: int) -> Node:
        return self.term("constant", attr=value)

    def parameter(self, key: Hashable, parameter: Parameter | int, dtype: DType = I64) -> Node:
        """The parameter for `key`. Keys name roles, so that sizes that happen to agree change nothing.
        The first value given for a key stands, so a key must hold all that its value depends on."""
        if key not in self._by_key:
            self._by_key[key] = self.term("parameter", dtype=dtype, attr=len(self.parameters))
            self.parameters.append(parameter if isinstance(parameter, Parameter) else Parameter(parameter))
        return self._by_key[key]

    def number(self, axis: Axis) -> int:
        return self.axes.setdefault(axis, len(self.axes))

    def counter(self, axis: Axis) -> Node:
        return self.term("counter", attr=self.number(axis))

    def extent(self, axis: Axis) -> Node:
        return self.parameter(axis, length_of(axis))

    def add(self, a: Node, b: Node) -> Node:
        return b if a.op == "constant" and not a.attr else self.term("add", a, b)

    def sub(self, a: Node, b: Node) -> Node:
        return self.term("sub", a, b)

    def mul(self, a: Node, b: Node) -> Node:
        return self.term("mul", a, b)

    def quotient(self, numerator: Node, divisor: Node, non_negative: bool = True) -> Node:
        return self.term("quotient", numerator, divisor, attr=non_negative)

    def divmod(self, numerator: Node, divisor: Node) -> tuple[Node, Node]:
        quotient = self.quotient(numerator, divisor)
        return quotient, self.sub(numerator, self.mul(quotient, divisor))

    def bounds(self, buffer: Buffer) -> Bounds:
        low, high = reach(buffer.layouts) if buffer.layouts else (0, buffer.size)
        start = self.parameter((buffer, "start"), Parameter(low, buffer))
        size = self.parameter((buffer, "size"), high - low)
        return Bounds(start.attr, size.attr, high - low > MAX_BUFFER_BYTES)

    def constant(self, key: Hashable, value: Number, dtype: DType) -> Node:
        """Constants that may come from a shape, such as a mean's divisor, are parameters."""
        if not math.isfinite(value) or value in (0, 1, -1, 2, 0.5):
            return self.term("constant", dtype=dtype, attr=value)
        return self.parameter(key, int.from_bytes(np.array(value, dtype.numpy).tobytes(), "little"), dtype)


class Window(NamedTuple):
    """Memory that belongs to one task or thread. Its indices count from `origins`; None drops the axis."""

    base: Node
    origins: Mapping[Axis, Node | None]
    on_chip: bool = True
