"""The graph: pure tensor primitives, interned and folded as they are built.

Tensor nodes have a dtype and a shape, and no place in memory:

    constant, undefined, scalar, iota     leaves
    read                                  the elements of a memory node, through a layout
    cast, bitcast and the rows of OPS     pointwise; operands have the result's shape
    strided                               the operand, held in memory
    view, gather                          the operand at other indices
    place, scatter                        the first operand with some elements replaced
    reduce, contract, scan                folds

Memory nodes are the arrays that exist at run time: `argument`, `buffer`, `result` and `alias`.
Effects are `call`, `check` and `write`. Writes take place together, at the end of their epoch: a
read sees the writes of earlier epochs only.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from stridewise.errors import Untraceable
from stridewise.ir.dtypes import BOOL, F32, I32, I64, U8, DType, Number
from stridewise.ir.index import Index, compose, divisions, dot, positions
from stridewise.ir.layout import Layout, Shape, dense_strides
from stridewise.ir.ops import COMBINERS, OPS, identity
from stridewise.ir.sizes import Symbols, hint, is_static

_FORWARDING_DEPTH, _PICKING_DEPTH = 64, 4
_CHEAP = frozenset({"add", "sub", "mul", "div", "neg"})
_MAX_DIVISIONS = 24  # Views that would compose into more stay apart.


class Origin(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    op: str = ""  # What the user's library calls the op, where that is known.

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Node:
    """One primitive. `id` is its position in the graph, so operands always have lower ids."""

    __slots__ = ("args", "attr", "dtype", "epoch", "id", "op", "origin", "shape")

    def __init__(
        self, graph: Graph, op: str, dtype: DType, shape: Shape, args: tuple[Node, ...], attr: Any
    ) -> None:
        self.op, self.dtype, self.shape, self.args, self.attr = op, dtype, shape, args, attr
        self.id, self.epoch, self.origin = len(graph.nodes), graph.epoch, graph.origin

    def __repr__(self) -> str:
        operands = [f"%{arg.id}" for arg in self.args] + ([] if self.attr is None else [repr(self.attr)])
        return f"%{self.id}: {self.dtype}{list(self.shape)} = {self.op}({', '.join(operands)})"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Callee:
    """A pure function of another library, called between kernels.

    It takes an array for each memory operand and a number for each scalar one, changes none of them,
    and returns a sequence of arrays laid out as they were when traced, or raises `Deviation`.
    """

    name: str
    function: Callable[..., Sequence[Any]]
    deliberate: bool  # The library is the right tool (matmul, sort), so this is no fallback.
    why: str = ""  # Why no kernel does it, where one might have.


class Alias(NamedTuple):
    """An array object over other memory. Unlike a Layout, it may have any NumPy dtype."""

    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    offset: int
    writeable: bool


class Box(NamedTuple):
    """Where `place` puts its value: element i of each axis goes to `start + i * step`, step >= 1."""

    starts: Shape
    steps: Shape


class Failure(NamedTuple):
    """What a failed check raises."""

    error: type[Exception]
    message: str


class Graph:
    """Builds nodes, and holds them in order. Each method checks its operands' types."""

    limit: float = math.inf  # Of nodes. Only a trace has one: any later refusal would come too late.

    def __init__(self, symbols: Symbols | None = None) -> None:
        self.symbols = symbols  # Of the sizes that are symbolic.
        self.nodes: list[Node] = []
        self.effects: list[Node] = []
        self.tangled: set[Node] = set()  # Written arguments that may share memory with other arguments.
        self.epoch = 0
        self.origin: Origin | None = None  # Stamped on new nodes.
        self.before_fallible: Callable[[], None] | None = None  # Told before each call or check is added.
        self._interned: dict[tuple[Any, ...], Node] = {}

    def node(
        self, op: str, dtype: DType, shape: Shape, args: tuple[Node, ...] = (), attr: Any = None
    ) -> Node:
        """The one node with these fields. Nothing is checked or folded."""
        # repr tells 0.0 from -0.0, and makes NaN equal to itself.
        spelling = (repr(attr), math.copysign(1, attr)) if type(attr) is float else attr
        key = (op, dtype, shape, args, spelling, self.epoch if op in ("read", "call") else 0)
        return self._interned.get(key) or self._interned.setdefault(
            key, self._new(op, dtype, shape, args, attr)
        )

    def _new(self, op: str, dtype: DType, shape: Shape, args: tuple[Node, ...], attr: Any) -> Node:
        if len(self.nodes) >= self.limit:
            raise Untraceable(f"it unrolls to more than {self.limit:,} operations")
        self.nodes.append(Node(self, op, dtype, shape, args, attr))
        return self.nodes[-1]

    # Leaves

    def constant(self, value: Number, dtype: DType, shape: Shape = ()) -> Node:
        if not is_static(value):
            return self.cast(self.node("iota", I64, shape, (), Index.of(cast(int, value))), dtype)
        return self.node("constant", dtype, shape, (), dtype.represent(value))

    def size(self, value: int) -> Node:
        """An int, maybe symbolic, that kernels can compute with, and calls and outputs take as a number."""
        return self.constant(value, I64)

    def undefined(self, dtype: DType, shape: Shape) -> Node:
        """A tensor whose elements may be anything."""
        return self.node("undefined", dtype, shape)

    def scalar(self, slot: int, dtype: DType) -> Node:
        """The program's input `slot`: a Python number, passed as float64, int64 or uint64."""
        assert dtype.size == 8, dtype
        return self.node("scalar", dtype, (), (), slot)

    def iota(self, shape: Shape, index: Index) -> Node:
        """An int64 tensor whose elements are `index`, a function of `positions(shape)`."""
        return (
            self.node("iota", I64, shape, (), index) if index.terms else self.constant(index.low, I64, shape)
        )

    # Pointwise

    def apply(self, name: str, *args: Node) -> Node:
        op, last = OPS[name], args[-1]
        dtype = args[0].dtype if name == "ldexp" else last.dtype
        expected = {"select": (BOOL, dtype, dtype), "ldexp": (dtype, I32)}.get(name, (dtype,) * op.arity)
        assert dtype.kind in op.kinds and tuple(arg.dtype for arg in args) == expected, (name, args)
        assert all(arg.shape == last.shape for arg in args), (name, args)
        result = BOOL if op.compares else dtype
        if all(arg.op == "constant" for arg in args):
            values = [np.array(arg.attr, arg.dtype.numpy) for arg in args]
            return self.constant(evaluate_pointwise(name, result, values).item(), result, last.shape)
        return _simplify(name, args) or self.node(name, result, last.shape, args)

    def cast(self, x: Node, dtype: DType) -> Node:
        """Convert as NumPy's `astype` does."""
        if x.dtype is dtype:
            return x
        if x.op == "constant":
            value = evaluate_pointwise("cast", dtype, [np.array(x.attr, x.dtype.numpy)])
            return self.constant(value.item(), dtype, x.shape)
        return self.node("cast", dtype, x.shape, (x,))

    def bitcast(self, x: Node, dtype: DType) -> Node:
        assert x.dtype.size == dtype.size and BOOL not in (x.dtype, dtype), (x, dtype)
        return x if x.dtype is dtype else self.node("bitcast", dtype, x.shape, (x,))

    # Index maps

    def view(self, x: Node, shape: Shape, index: Sequence[Index]) -> Node:
        """`result[i] = x[index(i)]`, where `index` is written over `positions(shape)` and stays in range."""
        index = tuple(index)
        assert len(index) == len(x.shape), (x, index)
        if 0 in shape:
            return self.undefined(x.dtype, shape)
        for _ in range(_FORWARDING_DEPTH):
            if x.op == "view" and divisions(composed := compose(x.attr, x.shape, index)) <= _MAX_DIVISIONS:
                x, index = x.args[0], composed
            elif x.op == "place" and (source := _placed_source(x, index)):
                x, index = source
            else:
                break
        if shape == x.shape and index == positions(shape):
            return x
        if x.op in _CHEAP and _picks_piece(x, index, _PICKING_DEPTH):
            return self.apply(x.op, *(self.view(arg, shape, index) for arg in x.args))
        if x.op in ("constant", "undefined"):
            return self.node(x.op, x.dtype, shape, (), x.attr)
        if x.op == "iota" and divisions(composed := compose([x.attr], x.shape, index)) <= _MAX_DIVISIONS:
            return self.iota(shape, *composed)
        return self.node("view", x.dtype, shape, (x,), index)

    def broadcast(self, x: Node, shape: Shape) -> Node:
        """Broadcast by NumPy's rule."""
        if x.shape == shape:
            return x
        trailing = positions(shape)[len(shape) - len(x.shape) :]
        return self.view(x, shape, [i * (n != 1) for i, n in zip(trailing, x.shape, strict=True)])

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        shape = tuple(x.shape[axis] for axis in order)
        return self.view(x, shape, [positions(shape)[order.index(axis)] for axis in range(len(order))])

    def reshape(self, x: Node, shape: Shape) -> Node:
        """Reshape in C order."""
        # Sizes may be equal by a front end's guard.
        assert hint(math.prod(shape)) == hint(x.size), (x, shape)
        flat = dot(positions(shape), dense_strides(shape))
        return x if shape == x.shape else self.view(x, shape, Layout.dense(U8, x.shape).locate(flat))

    def gather(self, x: Node, indices: Sequence[Node]) -> Node:
        """`result[i] = x[indices[0][i], indices[1][i], ...]`. The int64 indices must be in range."""
        shape = self._index_shape(x, indices)
        if 0 in shape or 0 in x.shape:
            return self.undefined(x.dtype, shape)
        return self.node("gather", x.dtype, shape, (x, *indices))

    def place(self, base: Node, value: Node, starts: Shape, steps: Shape) -> Node:
        """`base` with `value`, of the same rank, in the box that `starts` and `steps` describe."""
        assert base.dtype is value.dtype and len(base.shape) == len(value.shape), (base, value)
        if 0 in value.shape:
            return base
        if value.shape == base.shape:
            return value
        steps = tuple(step if extent != 1 else 1 for step, extent in zip(steps, value.shape, strict=True))
        assert all(
            step > 0 and start >= 0 and start + (count - 1) * step < extent
            for start, step, count, extent in zip(starts, steps, value.shape, base.shape, strict=True)
        ), (base, value, starts, steps)
        box = Box(tuple(starts), steps)
        if base.op == "place" and base.attr == box and base.args[1].shape == value.shape:
            base = base.args[0]
        return self.node("place", base.dtype, base.shape, (base, value), box)

    def scatter(self, base: Node, value: Node, indices: Sequence[Node], combiner: str | None = None) -> Node:
        """`base` with each `value[i]`, in C order, stored at or combined into `indices[i]` (see `gather`)."""
        assert base.dtype is value.dtype and self._index_shape(base, indices) == value.shape, (base, value)
        if 0 in value.shape or 0 in base.shape:
            return base
        return self.node("scatter", base.dtype, base.shape, (base, value, *indices), combiner)

    @staticmethod
    def _index_shape(x: Node, indices: Sequence[Node]) -> Shape:
        assert len(indices) == len(x.shape) > 0, (x, indices)
        assert all(index.dtype is I64 and index.shape == indices[0].shape for index in indices), indices
        return indices[0].shape

    # Folds

    def reduce(self, combiner: str, x: Node, axes: Iterable[int]) -> Node:
        """Fold `axes` away, in any order, starting from the identity. Cast 16-bit floats first."""
        axes = tuple(sorted(axes))
        assert combiner in COMBINERS and x.dtype.kind in OPS[combiner].kinds and not x.dtype.is_half, x
        shape = tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes)
        start = self.constant(identity(combiner, x.dtype), x.dtype, shape)
        if 0 in x.shape:
            return start
        if math.prod(shape) == x.size:
            lone = self.reshape(x, shape)
            return self.apply("add", lone, start) if combiner == "add" else lone  # A sum of -0.0 is 0.0.
        return self.node("reduce", x.dtype, shape, (x,), (combiner, axes))

    def strided(self, x: Node, contiguous: int | None = None, widens: bool = False) -> Node:
        """`x`, with its last two axes read from memory through plain strides, and unit stride along the
        axis `contiguous`. It is copied only if it does not lie so already; if it `widens`, in any type."""
        return self.node("strided", x.dtype, x.shape, (x,), (contiguous, widens))

    def contract(self, a: Node, b: Node, axis: int) -> Node:
        """The sum of `a * b` along an axis, as a matrix product forms it: with fused multiply-adds."""
        assert (a.dtype, a.shape) == (b.dtype, b.shape) and a.dtype is not BOOL and 0 not in a.shape, (a, b)
        return self.node(
            "contract", a.dtype, (*a.shape[:axis], *a.shape[axis + 1 :]), (a, b), ("add", (axis,))
        )

    def scan(self, combiner: str, x: Node, axis: int) -> Node:
        """The running fold along `axis`, in order, rounding to the dtype at each step."""
        assert combiner in COMBINERS and x.dtype.kind in OPS[combiner].kinds, x
        if 0 in x.shape or x.shape[axis] == 1:
            return x
        return self.node("scan", x.dtype, x.shape, (x,), (combiner, (axis,)))

    # Memory

    def argument(self, slot: int) -> Node:
        """The program's input `slot`: an array."""
        return self.node("argument", U8, (), (), slot)

    def read(self, memory: Node, layout: Layout) -> Node:
        if 0 in layout.shape:
            return self.undefined(layout.dtype, layout.shape)
        assert memory.op in ("argument", "result"), memory
        return self.node("read", layout.dtype, layout.shape, (memory,), layout)

    def buffer(self, value: Node, layout: Layout) -> Node:
        """A new array that holds `value` and owns its memory. Each call makes another."""
        assert (value.dtype, value.shape) == (layout.dtype, layout.shape), (value, layout)
        assert not layout.may_overlap and not layout.offset and layout.address().low == 0, layout
        if 0 in value.shape:
            value = self.undefined(value.dtype, value.shape)
        return self._new("buffer", value.dtype, value.shape, (value,), layout)

    def alias(self, memory: Node, alias: Alias) -> Node:
        """A new array object that views `memory`."""
        return self._new("alias", U8, (), (memory,), alias)

    # Effects

    def call(
        self, callee: Callee, operands: Sequence[Node], results: int, impure: bool = False
    ) -> list[Node]:
        """Call a library on memory and scalar nodes; returns a memory node for each of its results.
        Calls keep their order, and an impure one is never merged with its twin."""
        if self.before_fallible:
            self.before_fallible()
        call = self._effect((self._new if impure else self.node)("call", U8, (), tuple(operands), callee))
        return [self.node("result", U8, (), (call,), number) for number in range(results)]

    def check(self, valid: Node, failure: Failure) -> None:
        """Fail the call unless every element of `valid` is true."""
        assert valid.dtype is BOOL, valid
        if 0 not in valid.shape and not (valid.op == "constant" and valid.attr):
            if self.before_fallible:
                self.before_fallible()
            self._effect(self.node("check", BOOL, valid.shape, (valid,), failure))

    def write(self, argument: Node, layout: Layout, value: Node) -> None:
        """Store into an argument at the end of this epoch. Writes that overlap must agree."""
        assert argument.op == "argument" and not layout.may_overlap, (argument, layout)
        assert (value.dtype, value.shape) == (layout.dtype, layout.shape), (value, layout)
        if 0 not in value.shape:
            self._effect(self._new("write", value.dtype, value.shape, (value, argument), layout))

    def end_epoch(self) -> None:
        """Let later reads and calls see the writes so far."""
        self.epoch += 1

    def _effect(self, node: Node) -> Node:
        if not self.effects or node.id > self.effects[-1].id:
            self.effects.append(node)
        return node


def evaluate_pointwise(name: str, result: DType, operands: Sequence[Any]) -> Any:
    """The reference meaning of a pointwise node, on arrays."""
    with np.errstate(all="ignore"):
        if name == "bitcast":
            return operands[0].view(result.numpy)
        if name == "cast":
            return operands[0].astype(result.numpy)
        if result.is_half and name not in ("select", "nextafter"):
            operands = [x.astype(F32.numpy) if x.dtype == result.numpy else x for x in operands]
        return np.asarray(OPS[name].reference(*operands)).astype(result.numpy, copy=False)


def _simplify(name: str, args: tuple[Node, ...]) -> Node | None:
    """An operand that equals the result in every bit, if there is one."""
    if name == "select":
        condition, yes, no = args
        if condition.op == "constant":
            return yes if condition.attr else no
        return yes if yes is no or no.op == "undefined" else None
    if name in ("add", "mul", "and", "or") and not args[0].dtype.is_float:
        for known, other in (args, args[::-1]):
            if known.op == "constant" and known.attr == 0:
                return other if name in ("add", "or") else known
            if known.op == "constant" and known.attr == 1 and (name == "mul" or known.dtype is BOOL):
                return known if name == "or" else other
    return None


def box_coordinates(place: Node, index: Sequence[Index]) -> tuple[tuple[Index, ...], list[Index]]:
    """For an index into a `place`: the index into its value, and margins that are all >= 0 exactly
    where the element lies in the box."""
    inner, margins = [], []
    for i, start, step, count in zip(index, *place.attr, place.args[1].shape, strict=True):
        i -= start
        inner.append(i // step)
        margins += [i, i * -1 + (count - 1) * step, (i % step) * -1]
    return tuple(inner), margins


def _placed_source(place: Node, index: tuple[Index, ...]) -> tuple[Node, tuple[Index, ...]] | None:
    """The one operand of a `place` that a view reads, with its index; None if it may read both."""
    inner, margins = box_coordinates(place, index)
    if any(margin.high < 0 for margin in margins):
        return place.args[0], index
    return (place.args[1], inner) if all(margin.low >= 0 for margin in margins) else None


def _picks_piece(x: Node, index: tuple[Index, ...], depth: int) -> bool:
    """Whether a view takes one component of a little arithmetic on stacked ones. Done on that component
    alone, the arithmetic needs no stack, and small vectors stay in registers from step to step."""
    if x.op == "place":
        return any(not i.terms for i in index) and _placed_source(x, index) is not None
    return x.op in _CHEAP and depth > 0 and any(_picks_piece(arg, index, depth - 1) for arg in x.args)


def reachable(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they depend on, operands first."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        for arg in pending.pop().args:
            if arg not in seen:
                seen.add(arg)
                pending.append(arg)
    return sorted(seen, key=lambda node: node.id)
