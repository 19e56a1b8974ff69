"""`einsum` of one or two operands, and its relatives: a matrix product where there is one, or else a sum."""

from __future__ import annotations

import functools
import math
import string
from typing import Any, NamedTuple

import numpy as np

from stridewise.frontend import composites
from stridewise.frontend.numpy import geometry
from stridewise.frontend.numpy.geometry import Unsupported
from stridewise.frontend.numpy.operands import asarray
from stridewise.frontend.numpy.trace import Trace, rule
from stridewise.frontend.numpy.tracer import Array
from stridewise.ir import sizes
from stridewise.ir.dtypes import BOOL, DType
from stridewise.ir.graph import Node
from stridewise.ir.index import Index, positions

_BROADCAST = "αβγδεζηθικλμνξπρστυφχψω"  # Labels for the axes that an ellipsis covers.


class _Operand(NamedTuple):
    array: Array
    labels: str

    @property
    def moving(self) -> set[str]:
        """The labels along which it is not broadcast."""
        return {label for label, n in zip(self.labels, self.array.shape, strict=True) if n != 1}


def _parse(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result. NumPy has already accepted the subscripts."""
    given, explicit, wanted = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    extra = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if max(extra) > len(_BROADCAST):
        raise Unsupported("its ellipsis covers too many axes")
    if not explicit:
        wanted = "..." + "".join(sorted(label for label in string.ascii_letters if given.count(label) == 1))
    covered = _BROADCAST[: max(extra)]
    labels = [term.replace("...", covered[len(covered) - n :]) for term, n in zip(terms, extra, strict=True)]
    return labels, wanted.replace("...", covered)


def _extents(operands: list[_Operand]) -> dict[str, int]:
    extents: dict[str, int] = {}
    for array, labels in operands:
        own = dict(zip(labels, array.shape, strict=True))
        for label, extent in zip(labels, array.shape, strict=True):
            known = extents.setdefault(label, extent)
            agrees = 1 in (known, extent) or sizes.equal(known, extent)
            if not (agrees and sizes.equal(own[label], extent)):
                raise Unsupported("its operands do not match")
            extents[label] = extent if known == 1 else known
    return extents


def _at(trace: Trace, x: Node, own: str, labels: str, extents: dict[str, int]) -> Node:
    """`x`, whose axes are labelled `own`, over the axes `labels`."""
    shape = tuple(extents[label] for label in labels)
    where = dict(zip(labels, positions(shape), strict=True))
    index = [where[label] if n != 1 else Index.of(0) for label, n in zip(own, x.shape, strict=True)]
    return trace.graph.view(x, shape, index)


@rule(np.einsum)
def einsum(trace: Trace, subscripts: Any, /, *given: Any, optimize: Any = False, **options: Any) -> Any:
    if options or type(subscripts) is not str or not isinstance(optimize, bool | str):
        raise Unsupported("it has options, or lists for subscripts")
    if len(given) not in (1, 2):
        raise Unsupported("it has more than two operands")
    arrays = [asarray(trace, x) for x in given]
    for array in arrays:
        geometry.element_type(array.dtype)
    patterns = (geometry.pattern_of(x.alias) for x in arrays)
    expected = geometry.forecast(np.einsum, subscripts, *patterns, optimize=optimize)
    labels, wanted = _parse(subscripts, [x.ndim for x in arrays])
    operands = list(map(_Operand, arrays, labels))
    extents, dtype = _extents(operands), geometry.element_type(expected.dtype)
    summed = extents.keys() - set(wanted)
    if dtype is BOOL or (not summed and (optimize or len(operands) == 1)):
        raise Unsupported("it is boolean, or may give a view or a negative zero")
    if optimize and len(operands) == 2 and summed & (operands[0].moving ^ operands[1].moving):
        raise Unsupported("it sums an operand by itself first, in that operand's type")
    problem = trace, operands, wanted, extents, dtype
    result = _as_product(*problem) or _as_sum(*problem)
    value = trace.graph.cast(result, dtype)
    return trace.scalar(value) if expected.is_scalar else trace.new(value, expected.order)


def _as_sum(
    trace: Trace, operands: list[_Operand], wanted: str, extents: dict[str, int], dtype: DType
) -> Node:
    graph, labels = trace.graph, wanted + "".join(label for label in extents if label not in wanted)
    nodes = [composites.widen(graph, graph.cast(x.read(), dtype)) for x, _ in operands]
    spread = [_at(trace, node, own, labels, extents) for node, (_, own) in zip(nodes, operands, strict=True)]
    terms = functools.reduce(functools.partial(graph.apply, "mul"), spread)
    return graph.reduce("add", terms, range(len(wanted), len(labels)))


def _as_product(
    trace: Trace, operands: list[_Operand], wanted: str, extents: dict[str, int], dtype: DType
) -> Node | None:
    """None unless both operands share all that is summed, and one has an axis of its own."""
    if len(operands) != 2 or 0 in extents.values() or any(len(set(own)) < len(own) for _, own in operands):
        return None
    moving = [operand.moving for operand in operands]
    depth = [a for a in operands[1].labels if a not in wanted and extents[a] != 1]
    rows, columns = ([a for a in wanted if a in moving[k] - moving[1 - k]] for k in (0, 1))
    if not depth or not (rows or columns) or any(axes - set(wanted) != set(depth) for axes in moving):
        return None
    # The operand that has the result's last axis goes on the right, so that the product lies as the result.
    if rows and columns and wanted.index(rows[-1]) > wanted.index(columns[-1]):
        operands, rows, columns = operands[::-1], columns, rows
    batch = [a for a in wanted if a in moving[0] & moving[1]]

    def matrices(operand: _Operand, *sides: list[str]) -> Any:
        array, own = operand
        order = [own.index(a) for side in (batch, *sides) for a in side]
        shape = [*(extents[a] for a in batch), *(math.prod(extents[a] for a in side) for side in sides)]
        moved = array.transpose([*order, *(k for k in range(len(own)) if k not in order)])
        return moved.reshape(shape).astype(dtype.numpy, copy=False)

    product = trace.call(np.matmul, matrices(operands[0], rows, depth), matrices(operands[1], depth, columns))
    labels = "".join(batch + rows + columns)
    unfolded = trace.graph.reshape(product.read(), tuple(extents[label] for label in labels))
    return _at(trace, unfolded, labels, wanted, extents)
