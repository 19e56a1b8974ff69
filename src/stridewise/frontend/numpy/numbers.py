"""Python numbers that come from array data: `float(x.sum())`, `int(x.argmax())`, `x.item()`.

They stay in the graph, promote weakly as Python's numbers do, and raise what Python's would.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from stridewise.frontend import composites
from stridewise.frontend.capture.library import Alternatives
from stridewise.frontend.capture.script import Symbol, is_size
from stridewise.frontend.composites import Term
from stridewise.frontend.numpy.geometry import element_type
from stridewise.frontend.numpy.operators import COMPARISONS, OPERATORS
from stridewise.frontend.numpy.trace import Trace, rule
from stridewise.frontend.numpy.tracer import Traced, Tracer
from stridewise.ir.dtypes import BF16, BOOL, F64, I64, U64, DType
from stridewise.ir.graph import Failure, Node
from stridewise.ir.layout import Layout

WEAK = (int, float, complex)
_KINDS: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float}
_AS_IN_PYTHON = {np.add, np.subtract, np.multiply, np.negative, np.positive, np.absolute}


class PythonNumber(Traced):
    """A `bool`, `int` or `float`. An int is held as float64 if it came from one, so that it can be huge."""

    __slots__ = ("kind", "node")

    def __init__(self, trace: Trace, node: Node, kind: type) -> None:
        self.tracing, self.node, self.kind = trace, node, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def concrete(self, reason: str) -> Any:
        return self.kind(self.tracing.evaluate(self.node, reason))

    def memory(self) -> Node:
        return self.tracing.graph.buffer(self.node, Layout.dense(self.node.dtype, ()))

    def __bool__(self) -> bool:
        return self.tracing.truth(self.node)

    def __round__(self, *digits: Any) -> Any:
        return self.tracing.python_function(round, self, *digits)

    def operate(self, function: Any, *operands: Any) -> Any:
        if any(issubclass(type(x), Alternatives) for x in operands):
            return NotImplemented
        trace, kinds = self.tracing, [x.__class__ for x in operands]
        if not set(kinds) <= {bool, int, float}:
            return trace.call(function, *operands)
        dtype = F64 if float in kinds or function is np.divide else I64
        values = [Term(trace.graph, number_node(trace, x, dtype)) for x in operands]
        if function is np.divide:
            trace.graph.check(values[1].differs(0).node, Failure(ZeroDivisionError, "division by zero"))
        elif function is operator.pow and dtype is F64 and type(operands[1]) is int and operands[1] >= 0:
            power = Term(trace.graph, composites.power(trace.graph, *(x.node for x in values)))
            fits = (abs(power) < math.inf) | ~(abs(values[0]) < math.inf)
            trace.graph.check(fits.node, Failure(OverflowError, "Numerical result out of range"))
        elif function not in COMPARISONS.values() and (dtype is I64 or function not in _AS_IN_PYTHON):
            return trace.python_function(OPERATORS[function], *operands)  # NumPy's would differ.
        return trace.call(function, *(trace.new(x.node) for x in values)).item()


@rule(np.ndarray.item)
def item(trace: Trace, x: Tracer, *position: Any) -> Any:
    if position:
        return (x.flat[position[0]] if len(position) == 1 else x[position]).item()
    if x.size != 1:
        raise ValueError("can only convert an array of size 1 to a Python scalar")
    node = trace.graph.reshape(x.read(), ())
    return python_number(trace, node, _KINDS[node.dtype.kind])


def python_number(trace: Trace, node: Node, kind: type) -> Any:
    if node.op == "constant":
        return kind(node.attr)
    value = Term(trace.graph, node)
    if kind is int and node.dtype.is_float:
        value = value.cast(F64)
        trace.graph.check(
            value.equals(value).node, Failure(ValueError, "cannot convert float NaN to integer")
        )
        finite = (abs(value) < math.inf).node
        trace.graph.check(finite, Failure(OverflowError, "cannot convert float infinity to integer"))
        return PythonNumber(trace, (value.apply("trunc") + 0).node, int)
    dtype = F64 if kind is float else BOOL if kind is bool else U64 if node.dtype is U64 else I64
    return PythonNumber(trace, value.cast(dtype).node, kind)


def convert(trace: Trace, kind: type, value: Any) -> Any:
    """`bool(value)`, `int(value)` or `float(value)`, for any kind of number."""
    if type(value) is PythonNumber:
        return value if value.kind is kind else python_number(trace, value.node, kind)
    if not isinstance(value, Tracer):
        return trace.script.derive(kind, value)
    if value.ndim:
        raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
    return python_number(trace, value.read(), kind)


rule(int)(lambda trace, value: convert(trace, int, value))


def acts_as_number(value: Any) -> bool:
    """Whether a value is a number or stands for one, other than a traced NumPy scalar."""
    kind = type(value)
    return kind in (float, int, bool, Symbol, PythonNumber, complex) or issubclass(kind, np.generic)


def is_numeric(kind: type) -> bool:
    """Whether a class is one of NumPy's scalar types for numbers."""
    is_duration = issubclass(kind, np.timedelta64)
    is_bfloat = (kind.__module__, kind.__name__) == ("ml_dtypes", BF16.name)  # That import takes 0.4 s.
    return is_bfloat or (issubclass(kind, (np.number, np.bool_)) and not is_duration)


def promotes_as(value: Any) -> Any:
    """The dtype of a number or tracer; for a weak number, its Python type."""
    kind = value.__class__
    return kind if kind in WEAK else BOOL.numpy if kind is bool else value.dtype


def specimen(value: Any) -> Any:
    """Something that promotes as the operand does."""
    kind = promotes_as(value)
    return kind() if isinstance(kind, type) else np.zeros(1, kind)


def fits(value: int, dtype: DType) -> bool:
    return dtype.lowest <= value <= dtype.highest


def number_node(trace: Trace, number: Any, dtype: DType) -> Node:
    """A number, cast as a ufunc would cast it: a Python int must fit an integer dtype."""
    graph, kind = trace.graph, number.__class__
    if type(number) is PythonNumber:
        if kind is int and dtype.kind in "iu":
            _check_fits(Term(graph, number.node), dtype)
        return graph.cast(number.node, dtype)
    if is_size(number):
        if kind is int and dtype.kind in "iu" and dtype is not I64 and not fits(number.extent, dtype):
            raise OverflowError(f"Python integer {number.extent} out of bounds for {dtype}")
        size = graph.size(number.extent)
        return graph.cast(graph.cast(size, F64) if kind is int and dtype.is_float else size, dtype)
    if kind is int and dtype.kind in "iu":
        if not trace.script.derive(fits, number, dtype):
            raise OverflowError(f"Python integer {trace.concrete(number)} out of bounds for {dtype}")
        own = dtype
    elif kind is int:
        number, own = trace.script.derive(float, number), F64
    else:
        own = F64 if kind is float else element_type(np.dtype(kind))
    if type(number) is Symbol:
        return graph.cast(trace.parameter(number, F64 if own.is_float else U64 if own is U64 else I64), dtype)
    if kind in WEAK and dtype.is_float:
        return graph.constant(number, dtype)
    return graph.cast(graph.constant(number, own), dtype)


def _check_fits(value: Term, dtype: DType) -> None:
    own = value.dtype
    below = value < dtype.highest + 1 if own.is_float else value <= min(dtype.highest, own.highest)
    valid = below & (value >= max(dtype.lowest, own.lowest))
    if own is not dtype:
        value.graph.check(valid.node, Failure(OverflowError, f"Python integer out of bounds for {dtype}"))
