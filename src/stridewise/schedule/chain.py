"""The template for a chain of matrix products on a CPU (see `fusion.products`).

A task takes a band of rows through the chain's phases. Each phase multiplies the band, and then runs the
ordinary rows schedule over it. What a later phase needs waits in scratch.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Access, Buffer, Nest, Terms, axes_of, is_plain_load, stride_of, volume
from stridewise.fusion.products import columns_of
from stridewise.ir import sizes
from stridewise.ir.graph import Node
from stridewise.ir.index import Atom, Axis, Index
from stridewise.ir.layout import dense_strides
from stridewise.ir.sizes import hint, round_up
from stridewise.schedule.blocking import choose_bands, choose_method
from stridewise.schedule.factors import Factors, as_tile, factors_in
from stridewise.schedule.launch import Launch
from stridewise.schedule.product import ProductAssembler, TiledOutline, batch_tiles
from stridewise.schedule.tree import LINE, Statement
from stridewise.targets import Target


class _Link(NamedTuple):
    """A product, and the load that stands for it."""

    tile: Node
    factors: Factors
    column: Axis


class _Phase(NamedTuple):
    """Products whose factors are ready, and the nests that follow them."""

    links: list[_Link]
    nests: list[Nest]


def assemble_chain(terms: Terms, group: Group, escaping: Collection[Buffer], target: Target) -> Launch | None:
    """None if the group is no chain, or one whose products must be ordinary reductions."""
    factors = factors_in(group)
    if not factors or any(len(columns_of(nest, group.outer)) != 1 for nest in factors):
        return None
    row = _choose_row(group, factors.values())
    outer = sorted((axis for axis in group.largest.axes if axis in group.outer), key=lambda axis: axis is row)
    phases: list[_Phase] = []
    for nest in group.nests:
        starts = nest in factors and group.stores(factors[nest].left.attr.buffer)
        if starts or not phases:
            phases.append(_Phase([], []))
        if nest in factors:
            (column,), copy = columns_of(nest, group.outer), as_tile(terms, nest)
            if not all(is_plain_load(load, [column]) for load in factors[nest][:2]):
                return None
            phases[-1].links.append(_Link(copy.value, factors[nest], column))
            nest = copy
        phases[-1].nests.append(replace(nest, axes=(*outer, *(a for a in nest.axes if a not in group.outer))))
    return _ChainAssembler(terms, phases, outer, row, escaping, target).launch()


def _choose_row(group: Group, products: Collection[Factors]) -> Axis | None:
    """The longest outer axis along which every left factor moves, and no right one."""

    def fits(axis: Axis, factors: Factors) -> bool:
        moves = stride_of(factors.left, axis) and is_plain_load(factors.left, [axis])
        return bool(moves) and axis not in axes_of(factors.right.attr.address)

    rows = [axis for axis in group.axes if axis in group.outer and all(fits(axis, f) for f in products)]
    return max(rows, key=lambda axis: hint(axis.extent), default=None)


class _BandOutline(TiledOutline):
    def _outer_lane(self) -> None:
        """None, even in a phase that has only one value for each row."""


class _ChainAssembler(ProductAssembler):
    def __init__(
        self,
        terms: Terms,
        phases: list[_Phase],
        outer: list[Axis],
        row: Axis | None,
        escaping: Collection[Buffer],
        target: Target,
    ) -> None:
        self.terms, self.phases, self.escaping = terms, phases, escaping
        links = [link for phase in phases for link in phase.links]
        batch = [axis for axis in outer if axis is not row]
        row_bytes = sum(link.column.extent * link.tile.dtype.size for link in links)
        cost = sum(link.column.extent * link.factors.depth.extent for link in links)
        matrices, rows = sizes.call(choose_bands, volume(batch), row.extent if row else 1, row_bytes, cost)
        self.tiles = batch_tiles(batch, matrices) | ({row: rows} if row else {})
        whole = Group(tuple(nest for phase in phases for nest in phase.nests), frozenset(outer))
        super().__init__(_BandOutline(whole, escaping, self.tiles, target), row, target)

    def _body(self) -> list[Statement]:
        whole, body = self.outline, list[Statement]()
        for number, phase in enumerate(self.phases):
            body += self._phase(phase, self.phases[number + 1 :])
        self.outline = self.task.outline = whole
        return self._loops([axis for axis in whole.outer if axis is not self.row], None, body)

    def _phase(self, phase: _Phase, later: list[_Phase]) -> list[Statement]:
        incoming, body = self.staging.incoming, list[Statement]()
        for tile, factors, column in phase.links:
            if waiting := incoming.get(factors.left.attr):
                factors = factors._replace(left=self.terms.load(waiting))
            method = choose_method(factors, self.row, column, tile.dtype, self.target)
            body.append(self.multiply(tile, factors, column, method))
        nests, leaving = self._sort_results(phase, later)
        if nests:
            self.staging.outgoing, self.handed_over, self.spilled = leaving, dict(incoming.items()), {}
            stored = {*self.escaping, *(access.buffer for access in leaving)}
            group = Group(tuple(nests), self.outline.group.outer)
            self.outline = self.task.outline = _BandOutline(group, stored, self.tiles, self.target)
            stages = [statement for stage in self.outline.stages for statement in self._stage(stage)]
            body += self._loops([self.row] if self.row else [], None, stages)
        incoming |= leaving
        return body

    def _sort_results(self, phase: _Phase, later: list[_Phase]) -> tuple[list[Nest], dict[Access, Access]]:
        """The nests that must run, and where they leave what later phases need. A product that only the
        chain reads stays in its tile."""
        needed = {load.attr for other in later for nest in other.nests for load in nest.loads}
        needed |= {link.factors.left.attr for other in later for link in other.links}
        nests, leaving = [], {}
        for nest in phase.nests:
            assert nest.target
            private = nest.target.buffer.temporary and nest.target.buffer not in self.escaping
            if private and any(nest.value is link.tile for link in phase.links):
                self.staging.incoming[nest.target] = self.staging.incoming[nest.value.attr]
                continue
            if private and nest.target in needed:
                leaving[nest.target] = self._band(nest)
            nests.append(nest)
        return nests, leaving

    def _band(self, nest: Nest) -> Access:
        """Scratch for a nest's values over the whole band."""
        assert nest.target
        kept = [axis for axis in nest.axes if axis not in self.tiles and axis in nest.target.address.terms]
        size, row = nest.value.dtype.size, self.row
        if not (row or kept):  # A load whose address names no loop would be hoisted above its store.
            row = next(reversed(self.tiles), None)
        strides: dict[Atom, int] = dict(zip(kept, dense_strides([a.extent for a in kept], size), strict=True))
        pitch = round_up(volume(kept) * size, LINE) + LINE if kept else size
        height = self.tiles[row] if row else 1
        buffer = self.task.reserve(height * pitch, self.task.origins([row] if row else []), nest.node)
        return Access(buffer, Index(strides | {row: pitch} if row else strides), nest.value.dtype)
