"""Reads a group as matrix products and their epilogue, for every target's product template."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Access, Buffer, Kind, Nest, Terms, axes_of, is_plain_load, stride_of
from stridewise.fusion.products import epilogue_refusal, multiplied
from stridewise.ir.graph import Node
from stridewise.ir.index import Axis
from stridewise.ir.sizes import hint


class Factors(NamedTuple):
    """Two loads, whose addresses are affine along `depth` and the group's row and column."""

    left: Node
    right: Node
    depth: Axis

    def transposed(self) -> Factors:
        return Factors(self.right, self.left, self.depth)


class ProductGroup(NamedTuple):
    """In `epilogue` each product is a load, a key of `products`, from a buffer that the template stands in
    for. Only left factors move along `row`, and only right ones along `column`; a lone row or column has
    no axis. The two are the last axes of every nest, after those of the batch."""

    epilogue: Group
    products: dict[Node, Factors]
    row: Axis | None
    column: Axis | None


def find_products(terms: Terms, group: Group) -> ProductGroup | None:
    """None if the group has no product, or one that must be an ordinary reduction."""
    if epilogue_refusal(group) or not (found := factors_in(group)):
        return None
    roles = {nest: _roles(nest, factors) for nest, factors in found.items()}
    row, column = next(iter(roles.values()))
    if not set(roles.values()) <= {(row, column), (column, row)}:
        return None
    axes = sorted(group.nests[0].axes, key=lambda axis: (axis is column, axis is row))
    outer = tuple(axis for axis in axes if axis in group.outer)
    products, nests = {}, []
    for nest in group.nests:
        if factors := found.get(nest):
            factors = factors if roles[nest] == (row, column) else factors.transposed()
            nest = as_tile(terms, nest)
            products[nest.value] = factors
        nests.append(replace(nest, axes=outer))
    return ProductGroup(Group(tuple(nests), group.outer), products, row, column)


def as_tile(terms: Terms, product: Nest) -> Nest:
    """A nest that only copies the product, from a buffer that the template stands in for."""
    assert product.target
    tile = Access(Buffer(product.node, temporary=True), product.target.address, product.value.dtype)
    axes = tuple(axis for axis in product.axes if axis not in product.folded)
    return Nest(product.node, Kind.STORE, axes, terms.load(tile), product.target)


def factors_in(group: Group) -> dict[Nest, Factors]:
    """Those of each of a group's products; of none, if any must be an ordinary reduction."""
    products = [nest for nest in group.nests if nest.is_product]
    found = {nest: factors for nest in products if (factors := _factors_of(nest))}
    return found if len(found) == len(products) else {}


def _factors_of(nest: Nest) -> Factors | None:
    """The two loads that a nest multiplies, if it does no more than that and widen them."""
    loads = multiplied(nest)
    plain = nest.value.op == "mul" and all(is_plain_load(load, nest.folded) for load in loads)
    return Factors(loads[0], loads[1], *nest.folded) if plain and len(nest.folded) == 1 else None


def _roles(nest: Nest, factors: Factors) -> tuple[Axis | None, Axis | None]:
    """For each factor, the longest axis along which only it moves."""

    def own_axis(load: Node, other: Node) -> Axis | None:
        shared = (factors.depth, *axes_of(other.attr.address))
        own = [axis for axis in nest.axes if stride_of(load, axis) and axis not in shared]
        own = [axis for axis in own if is_plain_load(load, [axis])]
        return max(own, key=lambda axis: hint(axis.extent), default=None)

    return own_axis(factors.left, factors.right), own_axis(factors.right, factors.left)
