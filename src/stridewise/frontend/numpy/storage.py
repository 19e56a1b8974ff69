"""The memory behind traced arrays, kept as graph values so that writes are functional.

Every traced array is an `Alias` of a `Storage`. A storage that has a `value` holds it in the shape of
its `frame`, a layout that covers all of it; a view is read by locating its addresses in the frame.
Only those in `inputs` are ever really written.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from stridewise.errors import Untraceable
from stridewise.frontend.numpy.calls import LibraryCall, Slot, assigned, view_at
from stridewise.frontend.numpy.geometry import (
    NumpyArray,
    Unsupported,
    alias_of,
    is_dynamic,
    is_gapless,
    layout_of,
)
from stridewise.ir import dtypes, sizes
from stridewise.ir.dtypes import BOOL, U8
from stridewise.ir.graph import Alias, Graph, Node
from stridewise.ir.index import Index, Position, positions
from stridewise.ir.interpret import array_view
from stridewise.ir.layout import Layout


class Storage:
    """An array that the function made: a computed value, or the result of a library call."""

    def __init__(
        self, graph: Graph, whole: Alias, value: Node | None = None, memory: Node | None = None
    ) -> None:
        self.graph, self.whole = graph, whole
        self.value = value  # None while `memory` is all there is.
        self.memory = memory  # None while no array holds the contents.
        self.frame: Layout | None = None  # None stands for the layout of `whole`.
        self.raw = False  # Whether some view cuts across the elements of `whole`.
        self.version = 0

    @property
    def owner(self) -> Storage:
        """The storage that writes go to in the end."""
        return self

    def array(self) -> Node:
        """A memory node that holds the present contents, laid out as `whole`."""
        if self.memory is None:
            layout = layout_of(self.whole)
            if layout.may_overlap or layout.address().low:
                raise Untraceable("it changes a library's reversed or broadcast result")
            self.memory = self.graph.buffer(self.read(self.whole), layout)
        return self.memory

    def export(self) -> Node:
        """The memory node to hand to the caller."""
        return self.array()

    def expose_bytes(self) -> None:
        """Allow views that cut across elements. They can only be read from real memory."""
        if self.value is not None:
            raise Untraceable("it reinterprets the bytes of a computed array")
        self.raw = True

    def read(self, alias: Alias) -> Node:
        if self.value is None:
            return self.graph.read(self.memory or self.array(), layout_of(alias))
        if alias is self.whole and self.frame is None:
            return self.value
        layout, frame = layout_of(alias), self.frame or layout_of(self.whole)
        return _reinterpret(self.graph, _relayout(self.graph, self.value, frame, layout), frame, layout)

    def write(self, alias: Alias, value: Node) -> None:
        graph, layout, whole = self.graph, layout_of(alias), layout_of(self.whole)
        if self.raw or whole.may_overlap:
            raise Unsupported("it writes to reinterpreted or self-overlapping memory")
        if layout == whole:
            self.value, self.frame = value, None
        else:
            frame = self.frame or whole
            base = self.value or self.read(self.whole)
            value = _reinterpret(graph, value, layout, frame)
            self.value, self.frame = _update(graph, base, frame, value, layout)
        self.memory = None
        self.version += 1

    def overwrite(self, alias: Alias, source: Node) -> None:
        """Write through NumPy, where `write` is unsupported. `source` is a memory node."""
        if not is_gapless(self.whole):
            raise Untraceable(f"it writes to a strided {self.whole.dtype} array")
        call = LibraryCall(assigned, (Slot(0), Slot(1), alias))
        (self.memory,) = call.emit(self.graph, (self.array(), source), "assignment", deliberate=False)
        self.value = self.frame = None
        self.version += 1


def _relayout(graph: Graph, value: Node, frame: Layout, layout: Layout) -> Node:
    return graph.view(value, layout.shape, frame.locate(layout.address()))


def _reinterpret(graph: Graph, value: Node, old: Layout, new: Layout) -> Node:
    if old.swapped != new.swapped or (new.dtype is BOOL and old.dtype is not BOOL):
        raise Unsupported("it reinterprets the bytes of a computed array")
    if old.dtype is new.dtype:
        return value
    return graph.bitcast(graph.cast(value, U8) if old.dtype is BOOL else value, new.dtype)


def _update(graph: Graph, base: Node, frame: Layout, value: Node, target: Layout) -> tuple[Node, Layout]:
    """The value and frame of a storage after a write: a `place` if any frame makes the target a box."""
    if placed := _place(graph, base, value, frame.locate(target.address())):
        return placed, frame
    if frame.span == base.size * frame.dtype.size and not frame.address().low:
        fitted = _fitted_frame(frame, target)
        reshaped = _relayout(graph, base, frame, fitted)
        if placed := _place(graph, reshaped, value, fitted.locate(target.address())):
            return placed, fitted
    indices = [graph.iota(value.shape, index) for index in frame.locate(target.address())]
    return graph.scatter(base, value, indices), frame


def _fitted_frame(frame: Layout, target: Layout) -> Layout:
    """A reshape of a gapless frame that has an axis for each of the target's."""
    steps = [abs(stride) for extent, stride in zip(target.shape, target.strides, strict=True) if extent != 1]
    falling = [frame.span, *sorted(steps, key=sizes.hint, reverse=True), frame.dtype.size]
    spans = list(itertools.accumulate(falling, sizes.gcd))
    shape = tuple(outer // inner for outer, inner in itertools.pairwise(spans))
    return Layout(frame.dtype, shape, tuple(spans[1:]), 0, frame.swapped)


def _place(graph: Graph, base: Node, value: Node, index: Sequence[Index]) -> Node | None:
    """`base` with `value[i]` at `index(i)`; None unless each axis of the value runs along one of the base."""
    if any(len(i.terms) > 1 or not i.is_affine for i in index):
        return None
    runs = {axis: run for axis, i in enumerate(index) for run in i.terms.items()}
    if len({position for position, _ in runs.values()}) < len(runs):
        return None
    shape = tuple(runs[axis][0].high + 1 if axis in runs else 1 for axis in range(len(index)))
    source = [Index.of(0)] * len(value.shape)
    for axis, (position, step) in runs.items():
        assert isinstance(position, Position)
        i = positions(shape)[axis]
        source[position.number] = i if step > 0 else i * -1 + position.high
    steps = tuple(abs(runs[axis][1]) if axis in runs else 1 for axis in range(len(index)))
    return graph.place(base, graph.view(value, shape, source), tuple(i.low for i in index), steps)


class Literal(Storage):
    """An array that is known while tracing. It takes an input slot only if a kernel needs it."""

    def __init__(self, graph: Graph, known: NumpyArray, bind: Callable[[NumpyArray], Node]) -> None:
        super().__init__(graph, alias_of(known))
        self.known, self._bind = known, bind

    def array(self) -> Node:
        return super().array() if self.version else self._bind(self.known)

    def export(self) -> Node:
        """Every call gets a copy of its own."""
        if self.version or not self.whole.writeable:
            return self.array()
        if not is_gapless(self.whole):
            raise Untraceable("it returns a strided constant")
        if dtypes.from_numpy(self.whole.dtype):
            return super().array()
        return LibraryCall(np.copy, (Slot(0),)).emit(self.graph, (self.array(),), "copy")[0]

    def read(self, alias: Alias) -> Node:
        if not self.version and not is_dynamic(alias) and math.prod(alias.shape) == 1:
            element = array_view(self.known, alias).item()
            return self.graph.constant(element, layout_of(alias).dtype, alias.shape)
        return super().read(alias)


class Lookup(Storage):
    """A view whose position depends on data, as in `x[scores.argmax()]`. Accesses go through to `x`."""

    def __init__(
        self,
        source: Storage,
        whole: Alias,
        fetch: Callable[[], Node],
        store: Callable[[Node], None],
        offset: Callable[[], Node],
    ) -> None:
        super().__init__(source.graph, whole)
        self._source, self._fetch, self._store, self._offset = source, fetch, store, offset

    @property
    def owner(self) -> Storage:
        return self._source.owner

    def array(self) -> Node:
        return self._view_of(self._source.array())

    def export(self) -> Node:
        return self._view_of(self._source.export())

    def _view_of(self, memory: Node) -> Node:
        offset = self._offset()
        operands = memory, self.graph.buffer(offset, Layout.dense(offset.dtype, ()))
        return LibraryCall(view_at, (Slot(0), Slot(1), self.whole)).emit(self.graph, operands, "view")[0]

    def expose_bytes(self) -> None:
        raise Untraceable("it reinterprets the bytes of a view whose position depends on array data")

    def read(self, alias: Alias) -> Node:
        self.value, self.frame = self._fetch(), None
        return super().read(alias)

    def write(self, alias: Alias, value: Node) -> None:
        self.value, self.frame = self._fetch(), None
        super().write(alias, value)
        self._store(super().read(self.whole))

    def overwrite(self, alias: Alias, source: Node) -> None:
        raise Untraceable("it writes to a view whose position depends on array data")
