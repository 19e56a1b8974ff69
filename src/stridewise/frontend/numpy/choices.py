"""The builtins `min` and `max` on traced numbers.

`max(x.std(), 1e-8)` is a NumPy scalar or a Python float, depending on the data, and those promote
differently. So both are kept, until they meet an array or lead to results of one type.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from stridewise.errors import Untraceable
from stridewise.frontend.capture.library import Alternatives
from stridewise.frontend.numpy.geometry import element_type
from stridewise.frontend.numpy.numbers import acts_as_number, python_number, specimen
from stridewise.frontend.numpy.operands import node_of
from stridewise.frontend.numpy.operators import OPERATORS
from stridewise.frontend.numpy.trace import Trace
from stridewise.frontend.numpy.tracer import Array, Scalar, Traced
from stridewise.ir.dtypes import BOOL, DType
from stridewise.ir.graph import Node

_PROMOTING = (operator.pow, np.clip, np.ndarray.clip)


def _refuse() -> NoReturn:
    raise Untraceable("the type of a min or max depends on array data; use np.minimum or np.maximum")


class Choice(Traced, Alternatives):
    __slots__ = ("condition", "no", "yes")

    def __init__(self, trace: Trace, condition: Node, yes: Any, no: Any) -> None:
        self.tracing = trace
        self.condition = python_number(trace, condition, bool)
        self.yes = yes
        self.no = no

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        _refuse()

    def operate(self, function: Any, *operands: Any) -> Any:
        if any(type(x) is Array for x in operands):
            return super().operate(function, *operands)
        return self.distribute(OPERATORS[function], operands)

    def distribute(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """`function(*operands)`, for each of the alternatives in this one's place."""
        yes, no = (function(*(way if x is self else x for x in operands)) for way in (self.yes, self.no))
        return choose(self.tracing, self.condition, yes, no)


def _ways(value: Any) -> list[Any]:
    return [*_ways(value.yes), *_ways(value.no)] if type(value) is Choice else [value]


def _node(trace: Trace, value: Any, dtype: DType) -> Node:
    if type(value) is not Choice:
        return node_of(trace, value, dtype)
    yes, no = (_node(trace, way, dtype) for way in (value.yes, value.no))
    return trace.graph.apply("select", _node(trace, value.condition, BOOL), yes, no)


def choose(trace: Trace, condition: Any, yes: Any, no: Any) -> Any:
    ways = [*_ways(yes), *_ways(no)]
    if not issubclass(type(condition), Traced) or not all(
        acts_as_number(x) or type(x) is Scalar for x in ways
    ):
        return yes if condition else no
    choice, kind = Choice(trace, _node(trace, condition, BOOL), yes, no), ways[0].__class__
    if any(way.__class__ is not kind for way in ways):
        return choice
    node = _node(trace, choice, element_type(np.dtype(kind)))
    return trace.scalar(node) if issubclass(kind, np.generic) else python_number(trace, node, kind)


def call_on_choices(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    choice = next(x for x in args if type(x) is Choice)
    arrays = [x for x in args if type(x) is Array]
    if not arrays:
        return choice.distribute(lambda *xs: trace.call(function, *xs, **kwargs), args)
    if function is operator.setitem and args[2] is choice and args[0].dtype.kind == "f":
        dtypes = {args[0].dtype.newbyteorder("=")}
    elif (type(function) is np.ufunc or function in _PROMOTING) and kwargs.keys() <= {"out"}:
        dtypes = {np.result_type(specimen(arrays[0]), specimen(way)) for way in _ways(choice)}
    else:
        _refuse()
    if len(dtypes) > 1:
        _refuse()
    settled = trace.scalar(_node(trace, choice, element_type(dtypes.pop())))
    return trace.call(function, *(settled if x is choice else x for x in args), **kwargs)
