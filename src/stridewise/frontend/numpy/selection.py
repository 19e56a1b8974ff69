"""`x[mask]`, whose length depends on data.

It is kept at full size, beside its mask. Pointwise operations compute every element, reductions
skip those that are not selected, and assigning it back through the same mask is a `select`.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from stridewise.errors import Untraceable
from stridewise.frontend.capture.trees import map_leaves
from stridewise.frontend.numpy.geometry import Unsupported, element_type
from stridewise.frontend.numpy.operators import ARITHMETIC, in_place, method
from stridewise.frontend.numpy.trace import Trace, names, rule
from stridewise.frontend.numpy.tracer import Array, Traced
from stridewise.ir.dtypes import BOOL
from stridewise.ir.graph import Failure, Node
from stridewise.ir.index import positions
from stridewise.ir.layout import Shape

DATA_DEPENDENT_SHAPE = "the shape of an array depends on array data"
_POINTWISE = {"pow", "where", "clip", "round", "around", "astype", "copy"}
_EXTREMES = {"min": "highest", "amin": "highest", "max": "lowest", "amax": "lowest"}
_FOLDS = {*names("sum prod mean var std any all nansum nanmean nanvar nanstd"), *_EXTREMES}


class Mask(NamedTuple):
    """A boolean index that covers axes of an array from `start` on, and leaves `trailing` axes after them."""

    node: Node
    start: int
    trailing: int

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(self.start, self.start + len(self.node.shape)))

    def over(self, trace: Trace, shape: Shape) -> Node:
        return trace.graph.view(self.node, shape, [positions(shape)[axis] for axis in self.axes])

    def align(self, trace: Trace, value: Any) -> Any:
        """An operand at full size. Other than a like selection, it must not reach the selected axis."""
        if type(value) is Selection:
            return value.full if value.mask == self else refuse()
        return value if self.admits(trace.sized(trace.call(np.shape, value))) else refuse()

    def admits(self, shape: Shape) -> bool:
        """Whether an array of this shape broadcasts along the selected axis, and adds no axis before it."""
        return len(shape) <= self.trailing or (len(shape) == self.trailing + 1 and shape[0] == 1)


def refuse(*_: Any) -> NoReturn:
    raise Untraceable(DATA_DEPENDENT_SHAPE)


class Selection(Traced):
    __slots__ = ("full", "mask")

    def __init__(self, full: Array, mask: Mask) -> None:
        self.tracing, self.full, self.mask = full.tracing, full, mask

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    dtype = property(lambda self: self.full.dtype)
    ndim = property(lambda self: self.mask.start + 1 + self.mask.trailing)
    size = property(lambda self: self.tracing.new(self.mask.over(self.tracing, self.full.shape)).sum().item())
    __iter__ = __getitem__ = __setitem__ = refuse

    @property
    def shape(self) -> tuple[Any, ...]:
        trace, extents, mask = self.tracing, self.tracing.shown(self.full.shape), self.mask
        count = trace.new(mask.node).sum().item()
        return *extents[: mask.start], count, *extents[len(extents) - mask.trailing :]

    def __len__(self) -> Any:
        return self.shape[0]

    def concrete(self, reason: str) -> NoReturn:
        refuse()


for _name, _function in ARITHMETIC.items():
    setattr(Selection, f"__i{_name}__", in_place(_function))
for _name in _POINTWISE | _FOLDS:
    if hasattr(np.ndarray, _name):
        setattr(Selection, _name, method(_name))


@rule(np.nonzero, np.ndarray.nonzero)
def nonzero(trace: Trace, a: Any) -> tuple[Selection, ...]:
    """The position of each element along each axis, selected by the array as a mask."""
    x, graph = trace.call(np.asarray, a), trace.graph
    node = graph.cast(x.read(), BOOL)
    if not x.ndim or not trace.depends_on_data(node):
        raise Unsupported("NumPy can find these positions while tracing")
    return tuple(Selection(trace.new(graph.iota(x.shape, i)), Mask(node, 0, 0)) for i in positions(x.shape))


def _are_positions(items: tuple[Selection, ...]) -> bool:
    """Whether these are the results of one `nonzero`, all in order."""
    graph, mask = items[0].tracing.graph, items[0].mask
    expected = [(mask, graph.iota(mask.node.shape, i)) for i in positions(mask.node.shape)]
    return [(x.mask, x.full.read()) for x in items] == expected


def as_mask(trace: Trace, key: Any) -> Any:
    """A subscript in which the results of one `nonzero` are replaced by its mask."""
    items = key if type(key) is tuple else (key,)
    places = [place for place, item in enumerate(items) if type(item) is Selection]
    if not places:
        return key
    start, mask = places[0], items[places[0]].mask
    end = start + len(mask.axes)
    if places != list(range(start, end)) or not _are_positions(items[start:end]):
        refuse()
    return (*items[:start], trace.new(mask.node), *items[end:])


def looked_up(table: Array, indices: Selection) -> Any:
    """`table[indices]`. The elements that are not selected may hold anything, so they look up the first."""
    trace, mask = table.tracing, indices.mask
    if table.shape[:1] == mask.node.shape and _are_positions((indices,)):
        return table[trace.new(mask.node)]
    if indices.dtype.kind not in "iu" or not table.size:
        refuse()
    safe = trace.call(np.where, trace.new(mask.over(trace, indices.full.shape)), indices.full, 0)
    return Selection(table[safe], mask._replace(trailing=mask.trailing + table.ndim - 1))


def call_on_selections(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function is np.take and len(args) == 2 and not kwargs:
        return trace.call(np.ravel, args[0])[args[1]]
    first = next(x for x in args if type(x) is Selection)
    if function.__name__ in _FOLDS and first is args[0]:
        return _fold(trace, function, *args, **kwargs)
    if function.__name__ not in _POINTWISE and (type(function) is not np.ufunc or function.signature):
        refuse()
    mask, out = first.mask, kwargs.get("out")
    if (out is not None and type(out) is not Selection) or (function is np.where and len(args) < 3):
        refuse()

    def aligned(value: Any) -> Any:
        is_data = issubclass(type(value), (Traced, list, tuple, np.ndarray))
        return mask.align(trace, value) if is_data else value

    def selected(result: Any) -> Any:
        return (
            Selection(result, mask) if type(result) is Array and result.ndim == first.full.ndim else refuse()
        )

    checks = sum(effect.op == "check" for effect in trace.graph.effects)
    result = trace.call(function, *map(aligned, args), **{name: aligned(x) for name, x in kwargs.items()})
    if sum(effect.op == "check" for effect in trace.graph.effects) > checks:
        refuse()  # The check would apply to elements that are not selected.
    return map_leaves(selected, result) if out is None else out


def _fold(trace: Trace, function: Any, x: Selection, axis: Any = None, *rest: Any, **options: Any) -> Any:
    full, mask, graph = x.full, x.mask, trace.graph
    along_selection = axis is not None and operator.index(axis) in (mask.start, mask.start - x.ndim)
    if rest or options.keys() - {"dtype", "ddof", "initial"} or not (axis is None or along_selection):
        refuse()
    if function.__name__ in _EXTREMES and "initial" not in options:
        if not full.size:
            refuse()
        failure = Failure(ValueError, "zero-size array to a reduction operation which has no identity")
        graph.check(graph.reduce("max", mask.node, range(len(mask.axes))), failure)
        options["initial"] = getattr(element_type(full.dtype), _EXTREMES[function.__name__])
    where = trace.new(mask.over(trace, full.shape))
    return trace.call(function, full, None if axis is None else mask.axes, where=where, **options)
