"""Rules that move elements without computing: views as index maps, copies, joins, pads and makers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stridewise.frontend import composites, layers
from stridewise.frontend.composites import Term
from stridewise.frontend.torch.rules import (
    Site,
    Unsupported,
    axes_of,
    axis_of,
    replaced,
    require_fits,
    rule,
    wide,
)
from stridewise.frontend.torch.values import Storage, Tensor
from stridewise.ir.dtypes import F64, I64
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index import Index, positions
from stridewise.ir.layout import Layout, Shape

# Views


@rule("view _unsafe_view _reshape_alias squeeze squeeze.dim squeeze.dims unsqueeze", view=True)
@rule("alias detach lift_fresh", view=True)
def reshape(site: Site, x: Node, *_: Any) -> Node:
    return site.graph.reshape(x, site.shape)


@rule("expand", view=True)
def expand(site: Site, x: Node, *_: Any) -> Node:
    return site.graph.broadcast(x, site.shape)


@rule("permute", view=True)
def permute(site: Site, x: Node, dims: Sequence[int]) -> Node:
    return site.graph.transpose(x, [axis_of(dim, len(dims)) for dim in dims])


@rule("t transpose.int", view=True)
def transpose(site: Site, x: Node, first: int = 0, second: int = -1) -> Node:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return site.graph.transpose(x, order)


def _start(start: int | None, extent: int) -> int:
    """Where a slice that is not empty begins."""
    return 0 if start is None else start if start >= 0 else max(start + extent, 0)


def _stepped(graph: Graph, x: Node, shape: Shape, dim: int, start: int, step: int = 1) -> Node:
    axis, index = axis_of(dim, len(shape)), positions(shape)
    return graph.view(x, shape, replaced(index, axis, index[axis] * step + start))


@rule("slice.Tensor", view=True)
def slice_(site: Site, x: Node, dim: int, start: int | None, _: Any, step: int) -> Node:
    return _stepped(site.graph, x, site.shape, dim, _start(start, x.shape[dim]), step)


@rule("split.Tensor unsafe_split.Tensor split_with_sizes unsafe_split_with_sizes", view=True)
def split(site: Site, x: Node, _: Any, dim: int) -> list[Node]:
    shapes = [layout.shape for layout in site.results if layout]
    starts = itertools.accumulate([shape[dim] for shape in shapes], initial=0)
    return [_stepped(site.graph, x, shape, dim, start) for shape, start in zip(shapes, starts, strict=False)]


@rule("select.int", view=True)
def select(site: Site, x: Node, dim: int, at: int) -> Node:
    axis, index = axis_of(dim, len(x.shape)), positions(site.shape)
    return site.graph.view(
        x, site.shape, (*index[:axis], Index({}, _start(at, x.shape[axis])), *index[axis:])
    )


@rule("unbind.int", view=True)
def unbind(site: Site, x: Node, dim: int) -> list[Node]:
    return [select(site, x, dim, at) for at in range(len(site.results))]


@rule("unfold", view=True)
def unfold(site: Site, x: Node, dim: int, _: int, step: int) -> Node:
    *outer, inner = positions(site.shape)
    axis = axis_of(dim, len(x.shape))
    return site.graph.view(x, site.shape, replaced(outer, axis, outer[axis] * step + inner) if outer else ())


def _diagonal(shape: Shape, offset: int, first: int, second: int) -> list[Index]:
    *index, along = positions(shape)
    starts = {first % (len(shape) + 1): max(-offset, 0), second % (len(shape) + 1): max(offset, 0)}
    for axis in sorted(starts):
        index.insert(axis, along + starts[axis])
    return index


@rule("diagonal", view=True)
def diagonal(site: Site, x: Node, offset: int, first: int, second: int) -> Node:
    return site.graph.view(x, site.shape, _diagonal(site.shape, offset, first, second))


def is_gapless(layout: Layout) -> bool:
    return not layout.may_overlap and layout.span == math.prod(layout.shape) * layout.dtype.size


def _locate(whole: Layout, part: Layout) -> tuple[Index, ...]:
    """The index map of `part`, if it is sure to lie among the elements of `whole`."""
    address = part.address()
    if not is_gapless(whole) or address.low < 0 or address.high + whole.dtype.size > whole.span:
        raise Unsupported
    return whole.locate(address)


@rule("as_strided", view=True)
def as_strided(storage: Storage, layout: Layout) -> Tensor:
    """It views the storage, whatever the operand's own layout is."""
    if storage.value is None:
        if layout.offset < 0 or layout.offset + layout.span > storage.layout.span:
            raise Unsupported
        return Tensor(storage, layout)
    return Tensor(
        storage, layout, storage.graph.view(storage.value, layout.shape, _locate(storage.layout, layout))
    )


def box_of(layout: Layout, place: Node) -> Layout:
    """The part of a layout that a `place` node replaces."""
    starts, steps = place.attr
    offset = layout.offset + sum(start * stride for start, stride in zip(starts, layout.strides, strict=True))
    strides = tuple(step * stride for step, stride in zip(steps, layout.strides, strict=True))
    return replace(layout, shape=place.args[1].shape, strides=strides, offset=offset)


# Copies


@rule("clone lift_fresh_copy")
def clone(site: Site, x: Tensor, *_: Any) -> Node:
    return x.carried


@rule("_to_copy")
def convert(site: Site, x: Tensor, dtype: Any, layout: Any, device: Any, pinned: Any, *_: Any) -> Node:
    if pinned:
        raise Unsupported
    return exact(site, x)


rule("prims::convert_element_type")(lambda site, x, _: exact(site, x))


@rule("copy fill.Tensor")
def copy(site: Site, _: Tensor, source: Tensor, *__: Any) -> Node:
    return site.graph.broadcast(exact(site, source), site.shape)


@rule("flip")
def flip(site: Site, x: Tensor, dims: Sequence[int]) -> Node:
    axes = axes_of(dims, x.ndim) if dims else ()
    index = [i * -1 + (x.shape[axis] - 1) if axis in axes else i for axis, i in enumerate(positions(x.shape))]
    return site.graph.view(x.carried, x.shape, index)


@rule("repeat")
def repeat(site: Site, x: Tensor, times: Sequence[int]) -> Node:
    index = positions(site.shape)[len(times) - x.ndim :]
    return site.graph.view(x.carried, site.shape, [i % (n or 1) for i, n in zip(index, x.shape, strict=True)])


# Assembly


def exact(site: Site, x: Tensor) -> Node:
    """An operand that becomes part of the result."""
    return site.graph.cast(x.node, site.dtype)


@rule("cat")
def cat(site: Site, parts: Sequence[Tensor], dim: int) -> Node | None:
    nodes = [exact(site, part) for part in parts if 0 not in part.shape]
    return composites.concatenate(site.graph, nodes, axis_of(dim, len(site.shape))) if nodes else None


@rule("roll")
def roll(site: Site, x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Node:
    """PyTorch's decomposition gathers. Two pieces are read by plain vectors."""
    graph, node = site.graph, x.carried if dims else site.graph.reshape(x.carried, (math.prod(x.shape),))
    for shift, dim in zip(shifts, dims or [0], strict=True) if x.ndim and 0 not in x.shape else ():
        axis, parts = axis_of(dim, len(node.shape)), []
        split = -shift % node.shape[axis]
        for start, length in ((split, node.shape[axis] - split), (0, split)):
            index = positions(shape := replaced(node.shape, axis, length))
            parts.append(graph.view(node, shape, replaced(index, axis, index[axis] + start)))
        node = composites.concatenate(graph, parts, axis)
    return graph.reshape(node, x.shape)


@rule("constant_pad_nd")
def pad(site: Site, x: Tensor, widths: Sequence[int], value: Any) -> Node:
    """A negative width crops."""
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    kept = tuple(max(n + min(a, 0) + min(b, 0), 0) for n, (a, b) in zip(x.shape, pairs, strict=True))
    index = [i + max(-a, 0) for i, (a, _) in zip(positions(kept), pairs, strict=True)]
    border, inner = site.term(value, site.dtype).node, site.graph.view(x.node, kept, index)
    return site.graph.place(border, inner, tuple(max(a, 0) for a, _ in pairs), (1,) * x.ndim)


def _place_slice(site: Site, base: Node, value: Node, dim: int, start: int | None, step: int) -> Node:
    rank = len(base.shape)
    axis = axis_of(dim, rank)
    if len(value.shape) < rank:
        value = site.graph.reshape(value, replaced(base.shape, axis, 1))
    starts = replaced((0,) * rank, axis, _start(start, base.shape[axis]))
    return site.graph.place(base, value, starts, replaced((1,) * rank, axis, step))


@rule("slice_scatter select_scatter")
def slice_scatter(
    site: Site, x: Tensor, part: Tensor, dim: int, start: Any, _: Any = 0, step: int = 1
) -> Node:
    return _place_slice(site, x.node, exact(site, part), dim, start, step)


@rule("slice_backward select_backward")
def slice_backward(
    site: Site, grad: Tensor, _: Any, dim: int, start: int, __: Any = 0, step: int = 1
) -> Node:
    return _place_slice(site, site.term(0, site.dtype).node, grad.node, dim, start, step)


def _scatter_view(site: Site, x: Tensor, part: Tensor, index: Sequence[Index]) -> Node:
    return site.graph.scatter(x.node, exact(site, part), [site.graph.iota(part.shape, i) for i in index])


@rule("diagonal_scatter")
def diagonal_scatter(site: Site, x: Tensor, part: Tensor, offset: int, first: int, second: int) -> Node:
    return _scatter_view(site, x, part, _diagonal(part.shape, offset, first, second))


@rule("as_strided_scatter")
def as_strided_scatter(
    site: Site, x: Tensor, part: Tensor, _: Any, strides: Shape, offset: int | None
) -> Node:
    if not x.ndim or x.layout != x.storage.layout or x.storage.offset != 0:
        raise Unsupported
    size = x.dtype.size
    window = Layout(x.dtype, part.shape, tuple(stride * size for stride in strides), (offset or 0) * size)
    index = _locate(x.layout, window)
    if x.ndim == part.ndim == 1 and strides[0]:
        return site.graph.place(x.node, exact(site, part), (offset or 0,), tuple(strides))
    return _scatter_view(site, x, part, index)


# Makers


@rule("empty.memory_format empty_like empty_strided empty_permuted new_empty new_empty_strided")
def empty(site: Site, *_: Any) -> None:
    return None


@rule("zeros zeros_like new_zeros zero _efficientzerotensor")
def zeros(site: Site, *_: Any) -> Term:
    return site.term(0, site.dtype)


@rule("ones ones_like new_ones")
def ones(site: Site, *_: Any) -> Term:
    return site.term(1, site.dtype)


@rule("scalar_tensor", numbers=True)
def scalar_tensor(site: Site, value: Any, *_: Any) -> Term:
    require_fits(value, site.dtype)
    return site.term(value, site.dtype)


rule("full full_like fill.Scalar", numbers=True)(lambda site, _, value, *__: scalar_tensor(site, value))
rule("new_full", numbers=True)(lambda site, _, __, value, *___: scalar_tensor(site, value))


@rule("arange.start_step")
def arange(site: Site, start: Any, _: Any, step: Any, *__: Any) -> Term:
    graph, (along,) = site.graph, positions(site.shape)
    if not isinstance(start, float) and not isinstance(step, float):
        return Term(graph, graph.iota(site.shape, along * step + start)).cast(site.dtype)
    exactly = F64 if site.dtype.is_float else I64
    count = Term(graph, graph.iota(site.shape, along)).cast(exactly)
    return (
        (site.term(start, exactly) + count * site.term(step, exactly)).cast(wide(site.dtype)).cast(site.dtype)
    )


rule("arange")(lambda site, *_: arange(site, 0, None, 1))
rule("arange.start")(lambda site, start, *_: arange(site, start, None, 1))
rule("tril")(lambda site, x, offset: layers.triangle(Term(site.graph, x.carried), offset, lower=True))
rule("triu")(lambda site, x, offset: layers.triangle(Term(site.graph, x.carried), offset, lower=False))
