"""Loop nests: a scalar expression, evaluated over some axes and stored.

Expressions are graph nodes of shape (), called terms, with three leaves of their own:

    load      an element of a buffer, or zero where its first operand (the mask) is false
    index     the value of an Index
    inside    whether an Index is >= 0

The operands of a leaf also include the terms that its Index looks up.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from stridewise.ir.dtypes import BOOL, I64, DType
from stridewise.ir.graph import Graph, Node, reachable
from stridewise.ir.index import Axis, Index, Lookup, Quotient
from stridewise.ir.layout import Layout
from stridewise.ir.ops import OPS
from stridewise.ir.sizes import hint, is_static

TINY = 12
"""An inner axis this short is unrolled, and vectors run along a longer one."""
Margins = Mapping[Index, Index] | None
"""What `inside` terms become, where a substitution of axes would not say."""


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory: an array of the program's (`node` is its memory node), or a temporary that holds `node`."""

    node: Node
    size: int = 0
    temporary: bool = False
    layouts: tuple[Layout, ...] = ()  # How an array that the program did not make is read and written.


class Access(NamedTuple):
    buffer: Buffer
    address: Index  # In bytes.
    dtype: DType
    swapped: bool = False


class TaskAxis(Axis):
    """Runs over the partial results of a split reduction, whose number the producer's schedule sets."""

    __slots__ = ("count",)

    def __init__(self) -> None:
        super().__init__(64)
        self.count = 0


def length_of(axis: Axis) -> int:
    """How many times its loop runs."""
    return axis.count if isinstance(axis, TaskAxis) else axis.extent


class Kind(enum.Enum):
    STORE = enum.auto()
    REDUCE = enum.auto()  # One task folds the whole of each result.
    PARTIAL = enum.auto()  # Each task folds its share; a later nest folds the shares.
    SCAN = enum.auto()
    SCATTER = enum.auto()  # Addresses may repeat, so order matters.
    CHECK = enum.auto()


class Terms(Graph):
    """Builds terms, folding what the ranges of their indices decide."""

    def __init__(self) -> None:
        super().__init__()
        self.true = self.constant(True, BOOL)

    def load(self, access: Access, mask: Node | None = None) -> Node:
        mask = mask or self.true
        if mask.op == "constant" and not mask.attr:
            return self.constant(0, access.dtype)
        return self.node("load", access.dtype, (), (mask, *lookups(access.address)), access)

    def index(self, index: Index) -> Node:
        if index.terms or not is_static(index.constant):
            return self.node("index", I64, (), lookups(index), index)
        return self.constant(index.constant, I64)

    def inside(self, margin: Index) -> Node:
        if margin.low >= 0 or margin.high < 0:
            return self.constant(margin.low >= 0, BOOL)
        coarse = margin // abs(max(margin.terms.values(), key=lambda factor: abs(hint(factor))))
        if coarse.is_affine and coarse != margin:  # 32*h + j - 32 >= 0, with j < 32, says only that h >= 1.
            return self.inside(coarse)
        return self.node("inside", BOOL, (), lookups(margin), margin)

    def rebuild(self, term: Node, args: tuple[Node, ...]) -> Node:
        """The same pointwise op on other operands."""
        if args == term.args:
            return term
        if term.op in ("select", "and", "or", "not"):
            return self.apply(term.op, *args)
        return self.node(term.op, term.dtype, (), args, term.attr)


def lookups(index: Index) -> tuple[Node, ...]:
    if index.is_affine:
        return ()
    return tuple(cast(Node, atom.value) for atom in index.atoms() if isinstance(atom, Lookup))


def lookup_axes(index: Index) -> set[Axis]:
    """The axes that an index depends on through the values that it looks up."""
    indices = filter(None, map(index_of, reachable(lookups(index))))
    return {axis for inner in indices for axis in axes_of(inner)}


def is_masked(load: Node) -> bool:
    return load.args[0].op != "constant"


def mask_of(load: Node) -> Node | None:
    return load.args[0] if is_masked(load) else None


def stride_of(load: Node, axis: Axis | None) -> int:
    stride: int = load.attr.address.terms.get(axis, 0)
    return stride


def is_plain_load(term: Node, axes: Iterable[Axis]) -> bool:
    """Whether a term is an unmasked load that takes fixed steps along some axes, and looks nothing up."""
    if term.op != "load" or term.attr.swapped or len(term.args) > 1 or is_masked(term):
        return False
    divided = [atom.numerator for atom in term.attr.address.terms if isinstance(atom, Quotient)]
    return {axis for numerator in divided for axis in axes_of(numerator)}.isdisjoint(axes)


def index_of(term: Node) -> Index | None:
    """The Index of a leaf that has one."""
    index = term.attr.address if term.op == "load" else term.attr
    return index if term.op in ("load", "index", "inside") else None


@dataclass(frozen=True, eq=False)
class Nest:
    node: Node  # What it computes, in the graph.
    kind: Kind
    axes: tuple[Axis, ...]  # Slowest in memory first. None has extent 1.
    value: Node
    target: Access | None
    combiner: str | None = None
    folded: frozenset[Axis] = frozenset()
    tasks: TaskAxis | None = None  # Of a PARTIAL: the axis of the nest that finishes it.

    @functools.cached_property
    def terms(self) -> list[Node]:
        return reachable([self.value, *(lookups(self.target.address) if self.target else ())])

    @functools.cached_property
    def loads(self) -> list[Node]:
        return [term for term in self.terms if term.op == "load"]

    @functools.cached_property
    def cost(self) -> int:
        return cost_of(self.terms) + 1

    @property
    def widest(self) -> int:
        """The bytes of the widest type that it is likely to have vectors of."""
        uniform = ("constant", "scalar", "index")
        return widest_of([self.value, *(term for term in self.terms if term.op not in uniform)])

    @property
    def size(self) -> int:
        return estimate(self.axes)

    @property
    def sequential(self) -> frozenset[Axis]:
        """The axes that one task must run from end to end."""
        return frozenset() if self.kind is Kind.PARTIAL else self.folded

    @property
    def scanned(self) -> frozenset[Axis]:
        """A scan's one folded axis. It is never split, since the running total goes along a single loop."""
        return self.folded if self.kind is Kind.SCAN else frozenset()

    @property
    def is_product(self) -> bool:
        return self.node.op == "contract" and self.kind is Kind.REDUCE

    @property
    def writes_argument(self) -> bool:
        return self.node.op == "write"

    def indices(self) -> Iterator[Index]:
        if self.target:
            yield self.target.address
        yield from filter(None, map(index_of, self.terms))

    def substitute(self, terms: Terms, replacements: Mapping[Axis, Index], margins: Margins = None) -> Nest:
        """The nest with some axes renamed, split, merged or fixed."""
        if replacements.keys().isdisjoint(self.axes):
            return self
        rewriter = Rewriter(terms, replacements, margins)
        for term in self.terms:
            rewriter.visit(term)
        return replace(
            self,
            axes=substitute_axes(self.axes, replacements),
            folded=frozenset(substitute_axes(self.folded, replacements)),
            value=rewriter.done[self.value],
            target=self.target and rewriter.access(self.target),
        )


class Rewriter:
    """Substitutes axes in terms, which must be visited operands first."""

    def __init__(self, terms: Terms, replacements: Mapping[Axis, Index], margins: Margins) -> None:
        self.terms, self.margins = terms, margins or {}
        self.replacements: dict[Any, Index] = dict(replacements.items())
        self.done: dict[Node, Node] = {}

    def index(self, index: Index) -> Index:
        if not index.is_affine:
            for atom in index.atoms():
                if isinstance(atom, Lookup):
                    self.replacements[atom] = Index.of(replace(atom, value=self.done[cast(Node, atom.value)]))
        return index.substitute(self.replacements)

    def access(self, access: Access) -> Access:
        return Access(access.buffer, self.index(access.address), access.dtype, access.swapped)

    def visit(self, term: Node) -> None:
        if term.op == "load":
            new = self.terms.load(self.access(term.attr), self.done[term.args[0]])
        elif term.op == "inside" and term.attr in self.margins:
            new = self.terms.inside(self.margins[term.attr])
        elif term.op in ("index", "inside"):
            new = getattr(self.terms, term.op)(self.index(term.attr))
        else:
            new = self.terms.rebuild(term, tuple([self.done[arg] for arg in term.args]))
        self.done[term] = new


def substitute_axes(axes: Iterable[Axis], replacements: Mapping[Axis, Index]) -> tuple[Axis, ...]:
    parts = (axes_of(replacements[old]) if old in replacements else (old,) for old in axes)
    return tuple(dict.fromkeys(new for part in parts for new in part))


def split(axis: Axis, inner: int) -> dict[Axis, Index]:
    """The substitution that splits an axis into runs of `inner`."""
    return {axis: Index({Axis(axis.extent // inner): inner, Axis(inner): 1})}


def split_at(axis: Axis, stride: int, boundary: int) -> dict[Axis, Index] | None:
    """The split of an axis that steps by `stride` into runs that each span `boundary`, if there is one."""
    run, left = divmod(boundary, stride)
    return split(axis, run) if not left and 1 < run < axis.extent and axis.extent % run == 0 else None


def volume(axes: Iterable[Axis]) -> int:
    return math.prod([axis.extent for axis in axes])


def estimate(axes: Iterable[Axis]) -> int:
    """The volume in the call being compiled, for choices that affect only speed."""
    return math.prod([hint(axis.extent) for axis in axes])


def is_tiny(axis: Axis) -> bool:
    return is_static(axis.extent) and axis.extent <= TINY


def axes_of(index: Index) -> list[Axis]:
    return [atom for atom in index.atoms() if isinstance(atom, Axis)]


def widest_of(terms: Iterable[Node]) -> int:
    """The bytes of their widest type, given that 16-bit floats are computed in 32 bits."""
    return max((4 if term.dtype.is_half else term.dtype.size for term in terms), default=8)


def cost_of(terms: Iterable[Node]) -> int:
    """Roughly, vector instructions."""
    return sum(OPS[t.op].cost if t.op in OPS else t.op not in ("constant", "scalar") for t in terms)
