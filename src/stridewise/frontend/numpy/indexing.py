"""Subscripts, for reading and for assignment, and their relatives `take` and `ufunc.at`.

A key is split in two. Its integers, slices and new axes make a view, which NumPy works out on a ghost.
Its arrays then index that view: a lone mask lazily (see `selection`), anything else by `gather`.
"""

from __future__ import annotations

import math
import operator
from numbers import Integral
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from stridewise.errors import Untraceable
from stridewise.frontend import composites
from stridewise.frontend.capture.script import Symbol, example_of, with_sizes
from stridewise.frontend.composites import Term
from stridewise.frontend.numpy import dynamic, geometry
from stridewise.frontend.numpy.geometry import Order, Unsupported, element_type
from stridewise.frontend.numpy.inputs import Input
from stridewise.frontend.numpy.numbers import WEAK, PythonNumber, acts_as_number, number_node
from stridewise.frontend.numpy.operands import asarray, deliver, destination, fitted, node_of, operand, stored
from stridewise.frontend.numpy.overlap import require_copy_first
from stridewise.frontend.numpy.reductions import combiner_of
from stridewise.frontend.numpy.selection import DATA_DEPENDENT_SHAPE, Mask, Selection, as_mask, looked_up
from stridewise.frontend.numpy.storage import Lookup
from stridewise.frontend.numpy.trace import Trace, rule
from stridewise.frontend.numpy.tracer import Array, Scalar, Tracer
from stridewise.frontend.numpy.ufuncs import loop_types
from stridewise.frontend.numpy.views import field
from stridewise.ir import sizes
from stridewise.ir.dtypes import BOOL, I64
from stridewise.ir.graph import Failure, Node
from stridewise.ir.index import positions
from stridewise.ir.layout import dense_strides
from stridewise.ir.sizes import Size


def _key_item(trace: Trace, item: Any) -> Any:
    """None, an ellipsis, a slice, an int, a Size, or a tracer of integers or booleans."""
    kind = type(item)
    if kind is int or kind is Size or kind is slice or item is None or item is ...:
        return item  # A slice's bounds pin themselves when NumPy asks for their `__index__`.
    if kind is PythonNumber and item.kind is int:
        return trace.scalar(number_node(trace, item, I64))
    if kind is Symbol or issubclass(kind, np.integer):
        return operator.index(item)
    index = item if kind is Scalar else asarray(trace, item)
    if kind is not Array and not index.size:
        index = index.astype(np.intp)
    if index.dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    if index.dtype.kind == "b" and not index.ndim:
        raise Unsupported("it indexes with a lone boolean")
    return index


def _out_of_bounds(axis: int, extent: int) -> Failure:
    return Failure(IndexError, f"an index is out of bounds for axis {axis}{_with_size(extent)}")


def _with_size(size: int) -> str:
    return f" with size {size}" if sizes.is_static(size) else ""


def _parts(item: Any) -> tuple[Any, ...]:
    return (item.start, item.stop, item.step) if type(item) is slice else (item,)


def _is_basic(part: Any) -> bool:
    return part is None or part is ... or (type(part) in (int, Symbol) and isinstance(part, Integral))


def _unpinned(trace: Trace, x: Array, key: Any) -> tuple[Array, Any]:
    """The same subscript, in a form that serves every value of the changing ints in it, if there is one."""
    items = key if type(key) is tuple else (key,)
    parts = [part for item in items for part in _parts(item)]
    if Symbol not in map(type, parts) or not all(map(_is_basic, parts)):
        return x, as_mask(trace, key)
    storage, script = x.storage, trace.script
    is_dynamic = any(type(part) is Symbol and part.is_dynamic for part in parts)
    if x.is_whole and isinstance(storage, Input) and not is_dynamic and trace.inputs.admits_views_of(storage):
        # The script takes the view, which is then an input like any other.
        variable, _, label = script.inputs[storage.argument.attr]
        script.require_type(variable, storage.example, label)
        rest, items = (..., items) if any(item is ... for item in items) else ((), (*items, ...))
        view = storage.example[example_of(items)]  # type: ignore[index]
        return trace.session.computed(view, f"{variable}[{script.spell(items)}]", f"{label}[...]"), rest
    if not x.size or geometry.may_overlap(x.alias):
        return x, key
    return x, tuple(trace.scalar(number_node(trace, i, I64)) if type(i) is Symbol else i for i in items)


class _Subscript:
    """`x[key]`, as a `view` of `x` and the `arrays` that index some of that view's axes."""

    def __init__(self, trace: Trace, x: Array, key: Any) -> None:
        x, key = _unpinned(trace, x, with_sizes(key, lists=False) if trace.graph.symbols else key)
        items = [_key_item(trace, item) for item in (key if issubclass(type(key), tuple) else (key,))]
        self.trace = trace
        self.arrays: dict[int, Tracer] = {}
        self.position = 0  # Where the index arrays' axes come among the others.
        self.may_be_element = not any(item is ... for item in items)
        if any(type(item) is Array or type(item) is Scalar for item in items):
            items = self._extract_arrays(items, x.ndim)
        basic = (*items, ...) if self.may_be_element else tuple(items)
        self.view = x.viewed(dynamic.subscripted(x.alias, basic))
        for axis, index in self.arrays.items():
            if index.dtype.kind == "b":
                self._fit_mask(axis, index)

    def _fit_mask(self, axis: int, mask: Tracer) -> None:
        """NumPy lets an empty axis of a mask stand for one of any length."""
        cuts = [slice(0 if sizes.is_static(n) and n == 0 else None) for n in mask.shape]
        if slice(0) in cuts:
            key = (*[slice(None)] * axis, *cuts, ...)
            self.view = self.view.viewed(dynamic.subscripted(self.view.alias, key))
        if not sizes.same_shape(mask.shape, self.view.shape[axis : axis + mask.ndim]):
            raise IndexError(f"boolean index of shape {mask.shape} did not match the indexed array")

    def _extract_arrays(self, items: list[Any], rank: int) -> list[Any]:
        """Replace each array by whole slices."""

        def width(item: Any) -> int:
            is_mask = type(item) is Array and item.dtype.kind == "b"
            return item.ndim if is_mask else int(item is not None and item is not ...)

        basic: list[Any] = []
        advanced, axis = {}, 0  # Beside arrays, ints count as advanced indices too.
        for place, item in enumerate(items):
            if type(item) in (int, Size, Array, Scalar):
                advanced[place] = axis
            if type(item) in (Array, Scalar):
                self.arrays[axis] = item
                basic += [slice(None)] * width(item)
                axis += width(item)
            else:
                basic.append(item)
                axis += rank - sum(map(width, items)) if item is ... else type(item) not in (int, Size)
        if max(advanced) - min(advanced) < len(advanced):
            self.position = advanced[min(advanced)]
        return basic

    def mask(self) -> Mask | None:
        """The key's one array, if it is boolean and its axis stays in place."""
        if len(self.arrays) == 1:
            ((axis, index),) = self.arrays.items()
            if index.dtype.kind == "b" and axis == self.position:
                return Mask(index.read(), axis, self.view.ndim - axis - index.ndim)
        return None

    def coordinates(self) -> list[Node]:
        """For each axis of the view, its index at each element of the result."""
        self._replace_masks()
        graph, extents = self.trace.graph, self.view.shape
        try:
            picked = geometry.broadcast(*(index.alias for index in self.arrays.values()))[0]
        except ValueError:
            raise IndexError("shape mismatch: indexing arrays could not be broadcast together") from None
        sliced = [extent for axis, extent in enumerate(extents) if axis not in self.arrays]
        shape = (*sliced[: self.position], *picked, *sliced[self.position :])
        axes, end = positions(shape), self.position + len(picked)
        free = iter(axes[: self.position] + axes[end:])

        def coordinate(axis: int, extent: int) -> Node:
            if axis not in self.arrays:
                return graph.iota(shape, next(free))
            index = self.arrays[axis].read() if 0 not in picked else graph.undefined(I64, picked)
            if self.trace.wraps_indices and extent and type(self.arrays[axis]) is Array:
                wrapped = Term(graph, index).cast(I64).apply("mod", extent)
                index = composites.clamped_index(graph, wrapped.node, extent)
            else:
                index = composites.checked_index(graph, index, extent, _out_of_bounds(axis, extent))
            return graph.view(graph.broadcast(index, picked), shape, axes[self.position : end])

        return [coordinate(axis, extent) for axis, extent in enumerate(extents)]

    def _replace_masks(self) -> None:
        """A mask that is known while tracing is a list of positions."""
        for axis, index in list(self.arrays.items()):
            if index.dtype.kind == "b":
                found = index.concrete(DATA_DEPENDENT_SHAPE).nonzero()
                self.arrays.update({axis + k: self.trace.literal(x.copy()) for k, x in enumerate(found)})

    def sliced(self) -> Array:
        """The view without the axes that arrays index."""
        alias, kept = self.view.alias, [axis for axis in range(self.view.ndim) if axis not in self.arrays]
        shape, strides = (tuple(values[axis] for axis in kept) for values in (alias.shape, alias.strides))
        return self.view.viewed(alias._replace(shape=shape, strides=strides))

    def order(self) -> Order:
        """NumPy puts the index arrays' axes outermost in memory, wherever they are in the shape."""
        picked, outer = geometry.broadcast(*(index.alias for index in self.arrays.values()))
        sliced = self.sliced()
        inner = geometry.order_of(sliced.alias)
        outer = (
            outer if outer and outer != tuple(sorted(outer)) and sizes.equal(sliced.size, 1, False) else None
        )
        return (
            *(self.position + axis for axis in outer or range(len(picked))),
            *(axis + len(picked) * (axis >= self.position) for axis in inner),
        )

    def scatter(self, value: Node, coordinates: list[Node], combiner: str | None = None) -> None:
        value = fitted(self.trace, value, coordinates[0].shape)
        self.view.write(self.trace.graph.scatter(self.view.read(), value, coordinates, combiner))

    def moving_view(self, coordinates: list[Node]) -> Array:
        """Traced scalars index as ints do, and so give a view."""
        graph, view, whole = self.trace.graph, self.view, self.sliced().alias._replace(offset=0)
        unexpanded = tuple(
            extent if stride else 1 for extent, stride in zip(whole.shape, whole.strides, strict=True)
        )
        if geometry.may_overlap(whole._replace(shape=unexpanded)) or 0 in whole.shape:
            raise Untraceable("it takes an empty or self-overlapping view at a position that depends on data")

        def offset() -> Node:
            total = Term(graph, graph.constant(view.alias.offset, I64))
            for axis in self.arrays:
                index = graph.view(coordinates[axis], (), positions((1,) * len(whole.shape)))
                total += Term(graph, index) * view.strides[axis]
            return total.node

        def fetch() -> Node:
            return graph.gather(view.read(), coordinates)

        storage = Lookup(view.storage, whole, fetch, lambda value: self.scatter(value, coordinates), offset)
        return Array(self.trace, storage, whole._replace())


@rule(operator.getitem)
def getitem(trace: Trace, a: Any, key: Any) -> Any:
    x = asarray(trace, a)
    if type(key) is str:
        return field(x, key)
    if type(key) is list and x.dtype.names:
        raise Untraceable("it selects several fields, or records by a list")
    if type(key) is Selection:
        return looked_up(x, key)
    subscript = _Subscript(trace, x, key)
    view = subscript.view
    if not subscript.arrays:
        return trace.scalar(view.read()) if subscript.may_be_element and not view.ndim else view
    source, mask = view.read(), subscript.mask()
    if mask and (trace.depends_on_data(mask.node) or trace.depends_on_numbers(mask.node)):
        return Selection(trace.new(source, geometry.order_like(view.alias), x.dtype), mask)
    coordinates = subscript.coordinates()
    if subscript.may_be_element and not coordinates[0].shape:
        return trace.scalar(trace.graph.gather(source, coordinates))
    if all(type(index) is Scalar for index in subscript.arrays.values()):
        return subscript.moving_view(coordinates)
    result = trace.new(trace.graph.gather(source, coordinates), subscript.order(), x.dtype)
    return result.viewed(result.alias) if subscript.position else result  # NumPy transposes it into place.


@rule(operator.setitem)
def setitem(trace: Trace, x: Array, key: Any, value: Any) -> None:
    if type(key) is str:
        x, key = field(x, key), ...
    subscript = _Subscript(trace, x, key)
    view, mask, dtype = subscript.view, subscript.mask(), element_type(x.dtype)
    view.require_writeable()
    if type(value) is not Selection and not acts_as_number(value) and type(value) is not Scalar:
        value = asarray(trace, value, x.dtype)
    if not subscript.arrays:
        if type(value) is Array and value.storage is view.storage and value.alias == view.alias:
            return  # The last step of `x[key] += y`.
        is_sequence = type(value) is Array and value.ndim and (dtype is not BOOL or set(value.shape) != {1})
        if subscript.may_be_element and not view.ndim and is_sequence:
            raise ValueError("setting an array element with a sequence.")
        view.write(fitted(trace, stored(trace, value, dtype), view.shape))
        require_copy_first(view, value)
        return
    cast = stored if value.__class__ in WEAK else node_of
    if mask and (type(value) is Selection or mask.admits(getattr(value, "shape", ()))):
        new = fitted(trace, cast(trace, mask.align(trace, value), dtype), view.shape)
        view.write(trace.graph.apply("select", mask.over(trace, view.shape), new, view.read()))
    else:
        subscript.scatter(cast(trace, operand(trace, value), dtype), subscript.coordinates())


@rule(np.ufunc.at)
def at(trace: Trace, ufunc: np.ufunc, a: Any, indices: Any, b: Any = None, /) -> None:
    x = destination(a)
    subscript, dtype = _Subscript(trace, x, indices), element_type(x.dtype)
    if b is None or not subscript.arrays or ufunc in (np.fmin, np.fmax):
        raise Unsupported(f"it uses {ufunc.__name__}.at")
    combiner, values = combiner_of(np.add if ufunc is np.subtract else ufunc, dtype), asarray(trace, b)
    wide = loop_types(ufunc, (x.dtype, values.dtype, None), None, "same_kind")[0]
    given = values.read()
    value = trace.graph.cast(given, dtype)
    # Narrowing the operand first changes nothing if the result wraps anyway, or the operand survives it.
    wraps = wide.kind in "iu" and dtype.kind in "iu" and combiner in ("add", "mul")
    survives = dtype.is_float and given.op == "constant" and value.attr == given.attr
    if wide is not dtype and not wraps and not survives:
        raise Unsupported(f"it combines {values.dtype} into {dtype}")
    value = trace.graph.apply("neg", value) if ufunc is np.subtract else value
    subscript.scatter(value, subscript.coordinates(), combiner)


@rule(np.unravel_index)
def unravel_index(trace: Trace, indices: Any, shape: Any, order: Any = "C") -> tuple[Any, ...]:
    flat, extents = asarray(trace, indices), geometry.checked_shape(trace.sized(shape))
    if order != "C" or flat.dtype.kind != "i" or flat.ndim or not extents:
        raise Unsupported("it unravels something other than one index in C order")
    index, size = Term(trace.graph, flat.read()).cast(I64), math.prod(extents)
    failure = Failure(ValueError, f"an index is out of bounds for an array{_with_size(size)}")
    trace.graph.check(((index >= 0) & (index < size)).node, failure)
    steps = zip(dense_strides(extents), extents, strict=True)
    return tuple(trace.scalar(index.apply("floordiv", step).apply("mod", n).node) for step, n in steps)


@rule(np.take, np.ndarray.take)
def take(trace: Trace, a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
    x, index = asarray(trace, a), asarray(trace, indices)
    x = x.ravel() if axis is None or not x.ndim else x
    axis = normalize_axis_index(0 if axis is None else axis, x.ndim)
    if index.dtype.kind not in "biu" or mode not in ("raise", "wrap", "clip") or not x.size:
        raise Unsupported("it calls take with unusual arguments")
    chosen = Term(trace.graph, index.read())
    if mode != "raise" or chosen.dtype is BOOL:
        chosen = chosen.cast(I64)
    if mode == "wrap":
        chosen = chosen.apply("mod", x.shape[axis])
    node = (
        composites.clamped_index(trace.graph, chosen.node, x.shape[axis]) if mode == "clip" else chosen.node
    )
    coordinates = _Subscript(trace, x, (*[slice(None)] * axis, trace.new(node))).coordinates()
    value = trace.graph.gather(x.read(), coordinates)
    return (
        trace.new(value, None, x.dtype) if out is None and value.shape else deliver(trace, value, None, out)
    )
