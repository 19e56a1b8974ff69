"""Turns each kept node into loop nests. A tensor is a function of its index, so fusion is composition."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from stridewise.fusion.cuts import FOLDS, Cut, Cuts, covers, disjoint, scatters_in_place
from stridewise.fusion.nest import (
    Access,
    Buffer,
    Kind,
    Nest,
    TaskAxis,
    Terms,
    axes_of,
    is_plain_load,
    split,
    split_at,
)
from stridewise.fusion.order import folds_columns_in_groups, memory_order, should_split
from stridewise.ir.dtypes import BOOL
from stridewise.ir.graph import Node, box_coordinates
from stridewise.ir.index import Axis, Index, Lookup, Quotient, compose
from stridewise.ir.layout import Layout, Shape
from stridewise.ir.sizes import hint, is_static

Indices = tuple[Index, ...]


class Home(NamedTuple):
    """Where a tensor's elements lie."""

    buffer: Buffer
    layout: Layout

    def at(self, index: Sequence[Index]) -> Access:
        return Access(self.buffer, self.layout.address(index), self.layout.dtype, self.layout.swapped)


class Expansion:
    """`steps` holds the nests and the call nodes, in program order. The nests in `ordered` overwrite
    part of what the nest before them stored."""

    def __init__(self, nodes: Sequence[Node], cuts: Cuts, cache_bytes: int) -> None:
        self._cache_bytes = cache_bytes
        self.terms = Terms()
        self.steps: list[Nest | Node] = []
        self.ordered: set[Nest] = set()
        self.buffers = {node: Buffer(node) for node in nodes if node.op in ("argument", "result", "buffer")}
        self._cuts = cuts
        self.homes: dict[Node, Home] = {}
        self._known: dict[tuple[Node, Indices, Node], Node] = {}
        self._destinations: dict[Node, Home] = {}
        for node in nodes:
            if node.op == "buffer":
                self._offer_destination(node)
            elif node.op in ("read", "write") and node.args[-1].op != "buffer" and 0 not in node.shape:
                self.buffers[node.args[-1]].layouts += (node.attr,)
        for node in nodes:
            self._expand(node)

    def _offer_destination(self, array: Node) -> None:
        """Let a kept node be computed straight into the array that is to hold it, or a reshape of it."""
        value, layout = array.args[0], array.attr
        self.buffers[array].size = layout.span
        if value.op == "view" and value not in self._cuts.kept and value.args[0].op == "place":
            value, layout = value.args[0], _operand_layout(value, layout)
        if layout and self._cuts.kept.get(value) not in (None, Cut.SNAPSHOT):
            self._destinations.setdefault(value, Home(self.buffers[array], layout))

    def _expand(self, node: Node) -> None:
        if node in self._cuts.kept and not (node.op == "strided" and self._lies_strided(node)):
            self.homes[node] = self._keep(node, self._destinations.get(node))
        elif node.op == "call":
            self.steps.append(node)
        elif node.op == "check":
            index = _fresh_index(node.shape)
            self._add(Nest(node, Kind.CHECK, _axes(index), self._element(node.args[0], index), None))
        elif scatters_in_place(node) and node.args[0] not in self._cuts.kept:
            self._store_piece(node, node.args[0], Home(self.buffers[node.args[1]], node.attr))
        elif node.op == "write":
            self._copy(node, node.args[0], Home(self.buffers[node.args[1]], node.attr))
        elif node.op == "buffer" and node.size and node.args[0].op != "undefined":
            buffer, sources = self.buffers[node], (node.args[0], *node.args[0].args[:1])
            if not any(source in self.homes and self.homes[source].buffer is buffer for source in sources):
                self._copy(node, node.args[0], Home(buffer, node.attr))

    def _keep(self, node: Node, home: Home | None) -> Home:
        if node in self._cuts.piecewise:
            return self._assemble(node, home)
        if node.op == "strided":
            order = sorted(range(len(node.shape)), key=lambda axis: axis == node.attr[0])
            return self._copy(node, node.args[0], None if node.attr[0] is None else _dense(node, order))
        if node.op not in FOLDS:
            return self._copy(node, node, home)
        combiner, numbers = node.attr
        index = _fresh_index(node.args[0].shape)
        folded = frozenset(_axes([index[number] for number in numbers]))
        kind = Kind.SCAN if node.op == "scan" else Kind.REDUCE
        value, *factor = (self._element(operand, index) for operand in node.args)
        value = self.terms.apply("mul", value, *factor) if factor else value
        nest = Nest(node, kind, _axes(index), value, None, combiner, folded)
        if kind is Kind.REDUCE:
            index = tuple(i for number, i in enumerate(index) if number not in numbers)
        home = home or (_dense(node) if factor else _temporary(node, nest, index))
        nest = self._arrange(replace(nest, target=home.at(index)))
        self.steps += self._divide(nest) if node.op == "reduce" else [nest]
        return home

    def _divide(self, nest: Nest) -> list[Nest]:
        """A reduction as the nests that do it best."""
        if folds_columns_in_groups(nest.axes, nest.folded):
            members = nest.axes[-1]
            columns, groups = self._in_two_steps(nest, nest.folded - {members})
            return [*self._divide(columns), groups]
        if not should_split(nest.axes, nest.folded, self._cache_bytes // nest.widest):
            return [nest]
        # Each task folds its share into a row of its own, and then the rows are folded.
        (shares, finish), tasks = self._in_two_steps(nest, nest.folded), TaskAxis()
        row = finish.value.attr
        value = self.terms.load(row._replace(address=row.address + Index({tasks: row.buffer.size})))
        finish = replace(finish, axes=(tasks, *finish.axes), value=value, folded=frozenset({tasks}))
        return [replace(shares, kind=Kind.PARTIAL, tasks=tasks), finish]

    def _in_two_steps(self, nest: Nest, first: frozenset[Axis]) -> tuple[Nest, Nest]:
        """A nest that folds the `first` axes into a temporary, and one that folds the rest of that."""
        left = tuple(axis for axis in nest.axes if axis not in first)
        layout = Layout.dense(nest.value.dtype, tuple(axis.extent for axis in left))
        between = Home(Buffer(nest.node, layout.span, True), layout).at(list(map(Index.of, left)))
        second = replace(nest, axes=left, value=self.terms.load(between), folded=nest.folded - first)
        return replace(nest, target=between, folded=first), second

    def _lies_strided(self, node: Node) -> bool:
        """Whether a `strided` node's operand can be read where it is."""
        index, (contiguous, widens) = _fresh_index(node.shape), node.attr
        term = self._element(node.args[0], index)
        if widens and term.op == "cast" and not term.dtype.is_half:
            (source,) = term.args
            term = source if source.dtype is not BOOL and source.dtype.size <= term.dtype.size else term
        if self._cuts.kept[node] is Cut.SNAPSHOT or not is_plain_load(term, _axes(index[-2:])):
            return False
        axes = () if contiguous is None else _axes([index[contiguous]])
        return all(term.attr.address.terms.get(axis) == term.dtype.size for axis in axes)

    def _copy(self, owner: Node, value: Node, home: Home | None) -> Home:
        index = _fresh_index(value.shape)
        nest = Nest(owner, Kind.STORE, _axes(index), self._element(value, index), None)
        home = home or _temporary(owner, nest, index)
        self._add(replace(nest, target=home.at(index)))
        return home

    def _assemble(self, node: Node, home: Home | None) -> Home:
        """Store a base, and then each piece over it."""
        chain = [node]
        while (base := chain[-1].args[0]) in self._cuts.piecewise and base not in self._cuts.kept:
            chain.append(base)
        # Gaps in an undefined base get zeros, so that no later copy reads memory that nothing wrote.
        gaps = sum(hint(link.args[1].size) for link in chain) < hint(node.size)
        needs_base = gaps if base.op == "undefined" else not covers(chain)
        if needs_base:
            home = self._copy(node, base, home)
        elif home is None:
            home = _dense(node)
        overlapping = needs_base or not disjoint(chain)
        for link in reversed(chain):
            nest = self._store_piece(node, link, home)
            if overlapping:
                self.ordered.add(nest)
        return home

    def _store_piece(self, owner: Node, link: Node, home: Home) -> Nest:
        index = _fresh_index(link.args[1].shape)
        value = self._element(link.args[1], index)
        if link.op == "scatter":
            where = self._looked_up(link.args[2:], link.shape, index, self.terms.true)
            # Along an axis that is one of the destination's own, no two addresses are the same.
            folded = frozenset(_axes(index)).difference(*(i.terms for i in where if len(i.terms) == 1))
            nest = Nest(owner, Kind.SCATTER, _axes(index), value, home.at(where), link.attr, folded)
            return self._add(nest)
        where = tuple(i * step + start for i, start, step in zip(index, *link.attr, strict=True))
        return self._add(Nest(owner, Kind.STORE, _axes(index), value, home.at(where)))

    def _add(self, nest: Nest) -> Nest:
        nest = self._arrange(nest)
        self.steps.append(nest)
        return nest

    def _arrange(self, nest: Nest) -> Nest:
        """Split axes until reshapes are affine, and order them as memory is."""
        while replacement := next(filter(nest.scanned.isdisjoint, _useful_splits(nest)), None):
            nest = nest.substitute(self.terms, replacement)
        if nest.kind is Kind.SCATTER:
            return nest
        accesses = nest.target, *(load.attr for load in nest.loads)
        order = memory_order(nest.axes, [access.address for access in accesses if access])
        return nest if order == nest.axes else replace(nest, axes=order)

    # From tensors to terms

    def _element(self, node: Node, index: Indices, mask: Node | None = None) -> Node:
        """The term for one element. Where `mask` is false, the index may be out of range."""
        key = (node, index, mask or self.terms.true)
        if node in self.homes:
            return self.terms.load(self.homes[node].at(index), key[2])
        if key not in self._known:
            self._known[key] = self._compute(*key)
        return self._known[key]

    def _compute(self, node: Node, index: Indices, mask: Node) -> Node:
        terms, op = self.terms, node.op
        if op == "read":
            return terms.load(Home(self.buffers[node.args[0]], node.attr).at(index), mask)
        if op == "strided":
            return self._element(node.args[0], index, mask)
        if op == "view":
            return self._element(node.args[0], compose(node.attr, node.shape, index), mask)
        if op == "iota":
            return terms.index(*compose([node.attr], node.shape, index))
        if op == "undefined":
            return terms.constant(0, node.dtype)
        if op == "gather":
            table = node.args[0]
            return self._element(table, self._looked_up(node.args[1:], table.shape, index, mask), mask)
        if op == "place":
            return self._placed(node, index, mask)
        args = tuple([self._element(arg, index, mask) for arg in node.args])
        return terms.node(op, node.dtype, (), args, node.attr)

    def _looked_up(self, indices: Sequence[Node], shape: Shape, at: Indices, mask: Node) -> Indices:
        elements = [self._element(node, at, mask) for node in indices]
        return tuple(
            Index({}) + term.attr if term.op in ("index", "constant") else Index.of(Lookup(term, extent - 1))
            for term, extent in zip(elements, shape, strict=True)
        )

    def _placed(self, node: Node, index: Indices, mask: Node) -> Node:
        terms, (base, piece) = self.terms, node.args
        inner, margins = box_coordinates(node, index)
        inside = terms.true
        for margin in margins:
            inside = terms.apply("and", inside, terms.inside(margin))
        if inside.op == "constant" and not inside.attr:
            return self._element(base, index, mask)
        value = self._element(piece, inner, terms.apply("and", mask, inside))
        if inside is terms.true or base.op == "undefined":
            return value
        return terms.apply("select", inside, value, self._element(base, index, mask))


def _fresh_index(shape: Shape) -> Indices:
    return tuple(Index.of(Axis(extent)) for extent in shape)


def _axes(index: Sequence[Index]) -> tuple[Axis, ...]:
    return tuple(axis for i in index for axis in axes_of(i))


def _temporary(node: Node, nest: Nest, index: Indices) -> Home:
    """A dense temporary, laid out in the order of what the nest reads."""
    order = memory_order(nest.axes, [load.attr.address for load in nest.loads])
    rank = [order.index(axes_of(i)[0]) if i.terms else 0 for i in index]
    return _dense(node, sorted(range(len(index)), key=rank.__getitem__))


def _dense(node: Node, order: Sequence[int] | None = None) -> Home:
    layout = Layout.dense(node.dtype, node.shape, order)
    return Home(Buffer(node, layout.span, True), layout)


def _operand_layout(view: Node, layout: Layout) -> Layout | None:
    """The layout of its operand that gives a reshape or transpose `layout`, if there is one."""
    operand, wanted = view.args[0], layout.address()
    strides = [max((abs(hint(wanted.terms.get(atom, 0))) for atom in i.terms), default=0) for i in view.attr]
    for order in (None, sorted(range(len(strides)), key=lambda axis: -strides[axis])):
        candidate = replace(Layout.dense(view.dtype, operand.shape, order), swapped=layout.swapped)
        if operand.size == view.size and candidate.address(view.attr) == wanted:
            return candidate
    return None


def _useful_splits(nest: Nest) -> Iterator[dict[Axis, Index]]:
    """Splits that remove a quotient, or that turn a mask into a choice between two halves."""
    atoms = (atom for index in nest.indices() if not index.is_affine for atom in index.atoms())
    for quotient in (atom for atom in atoms if isinstance(atom, Quotient)):
        for axis, step in quotient.numerator.terms.items():
            if isinstance(axis, Axis) and (runs := split_at(axis, abs(step), quotient.divisor)):
                yield runs
    for margin in (term.attr for term in nest.terms if term.op == "inside" and len(term.attr.terms) == 1):
        ((axis, step),) = margin.terms.items()
        if isinstance(axis, Axis) and is_static(axis.extent):
            half, odd = divmod(axis.extent, 2)
            if half > 1 and not odd and (step, margin.constant) in ((1, -half), (-1, half - 1)):
                yield split(axis, half)
