"""Turning whatever NumPy accepts as an array into tracers, and tracers into nodes of a given type."""

from __future__ import annotations

from typing import Any

import numpy as np

from stridewise.errors import Untraceable
from stridewise.frontend import composites
from stridewise.frontend.capture.purity import is_immutable
from stridewise.frontend.capture.script import Symbol, example_of, is_size
from stridewise.frontend.capture.trees import leaves
from stridewise.frontend.numpy.geometry import NumpyArray, NumpyDType, Order, Unsupported, element_type
from stridewise.frontend.numpy.numbers import WEAK, PythonNumber, acts_as_number, convert, number_node
from stridewise.frontend.numpy.selection import DATA_DEPENDENT_SHAPE
from stridewise.frontend.numpy.storage import Storage
from stridewise.frontend.numpy.trace import Trace
from stridewise.frontend.numpy.tracer import Array, Flat, Scalar, Traced, Tracer
from stridewise.ir import sizes
from stridewise.ir.dtypes import BOOL, DType
from stridewise.ir.graph import Node
from stridewise.ir.layout import Shape

_MAX_ASSEMBLED = 16  # A longer list of numbers is cheaper to convert before the kernels than in them.


def operand(trace: Trace, value: Any) -> Any:
    """A tracer or a number."""
    kind = type(value)
    if kind is Array or kind is Scalar or acts_as_number(value):
        return value
    if kind is np.ndarray and not value.ndim:  # NumPy's scalars arrive like this in comparisons.
        return value[()]
    return asarray(trace, value)


def asarray(trace: Trace, value: Any, dtype: NumpyDType | None = None) -> Array:
    """`np.asarray`, except that `dtype` applies only to values that have no dtype of their own."""
    kind = type(value)
    if kind is Array:
        return value  # type: ignore[no-any-return]
    if kind is Scalar:
        storage = value.storage
        return Array(trace, Storage(trace.graph, storage.whole, storage.value, storage.memory), storage.whole)
    if kind is Flat:
        line: Array = value.base.ravel()
        is_view = line.storage is value.base.storage
        return line if is_view else line.viewed(line.alias._replace(writeable=False))
    if kind is np.ndarray:
        return _stray(trace, value)
    if acts_as_number(value) and value.__class__ not in WEAK:
        dtype = None
    if all(map(is_immutable, leaves(value))) and not issubclass(kind, dict):
        known = np.array(value, dtype)
        if known.dtype.hasobject:
            raise Untraceable("it computes with an array of Python objects")
        return trace.literal(known)
    if len(numbers := leaves(value)) > _MAX_ASSEMBLED and all(map(_is_script_value, numbers)):
        expression = f"{trace.script.constant(np.array)}{trace.script.spell((value, dtype))}"
        made = trace.session.computed(np.array(example_of(value), dtype), expression, "a list of numbers")
        return trace.new(made.read(), None, made.dtype)
    items = [_item(trace, leaf) for leaf in leaves(value)]
    if dtype is None:
        dtype = np.result_type(*{_default_dtype(trace, item) for item in items})
    return trace.new(_assemble(trace, value, element_type(dtype)), None, dtype)


def _is_script_value(value: Any) -> bool:
    return type(value) in (Symbol, int, float)


def _stray(trace: Trace, array: NumpyArray) -> Array:
    """A real array that got past capture. Its owner is unknown, so it is read afresh and never written."""
    storage = trace.inputs.add(array, trace.script.slot(trace.script.constant(array), array, "an array"))
    return Array(trace, storage, storage.whole._replace(writeable=False))


def _item(trace: Trace, leaf: Any) -> Any:
    if acts_as_number(leaf) or type(leaf) in (Array, Scalar, Flat, np.ndarray, range):
        return operand(trace, leaf)
    if issubclass(type(leaf), Traced):
        raise Untraceable(DATA_DEPENDENT_SHAPE)
    raise Untraceable(f"it computes with a {leaf.__class__.__name__}, which is not a plain array")


def _default_dtype(trace: Trace, item: Any) -> Any:
    if type(item) is not PythonNumber and item.__class__ is int:
        return np.dtype(int) if is_size(item) else trace.script.derive(np.result_type, item)
    return np.dtype(item.__class__) if acts_as_number(item) else item.dtype


def _assemble(trace: Trace, value: Any, dtype: DType) -> Node:
    """Nested sequences of numbers and arrays, as one tensor."""
    if not issubclass(type(value), (tuple, list)):
        return stored(trace, operand(trace, value), dtype)
    parts = [_assemble(trace, item, dtype) for item in value]
    if not parts:
        return trace.graph.undefined(dtype, (0,))
    if not all(sizes.same_shape(part.shape, parts[0].shape) for part in parts):
        raise ValueError("setting an array element with a sequence of inhomogeneous shape")
    return composites.concatenate(trace.graph, [trace.graph.broadcast(x, (1, *x.shape)) for x in parts], 0)


def node_of(trace: Trace, value: Any, dtype: DType) -> Node:
    """An operand, cast without regard to loss."""
    if type(value) is Array or type(value) is Scalar:
        return trace.graph.cast(value.read(), dtype)
    if value.__class__ is complex:
        raise Unsupported("it computes with complex numbers")
    return number_node(trace, value, dtype)


def stored(trace: Trace, value: Any, dtype: DType) -> Node:
    """An operand, cast as assignment casts it: scalars become integers by way of Python's `int`."""
    if type(value) is not Array and dtype.kind in "iu":
        kind = value.__class__
        if kind is float or (dtype.kind == "i" and kind not in WEAK and not np.can_cast(kind, dtype.numpy)):
            value = convert(trace, int, value)
    return node_of(trace, value, dtype)


def fitted(trace: Trace, value: Node, shape: Shape) -> Node:
    """Broadcast to the shape of a destination, which may lack the value's leading unit axes."""
    if value.shape == shape:
        return value
    extra = max(len(value.shape) - len(shape), 0)
    kept = value.shape[extra:]
    pairs = zip(value.shape[::-1], shape[::-1] + (1,) * extra, strict=False)
    if not all(n == 1 or sizes.equal(n, m) for n, m in pairs):
        raise ValueError(f"could not broadcast input array from shape {value.shape} into shape {shape}")
    return trace.graph.broadcast(trace.graph.reshape(value, kept) if extra else value, shape)


def mask_of(trace: Trace, where: Any) -> Tracer | None:
    """The `where` argument of a ufunc; None if it takes everything."""
    if where is True:
        return None
    mask = asarray(trace, trace.concrete(where) if type(where) is Symbol else where, BOOL.numpy)
    if mask.dtype != BOOL.numpy:
        raise TypeError(f"Cannot cast array data from {mask.dtype!r} to dtype('bool') by the rule 'safe'")
    return mask


def destination(out: Any) -> Array:
    if type(out) is tuple and len(out) == 1:
        out = out[0]
    if type(out) is not Array:
        raise Untraceable(f"it writes to a {out.__class__.__name__} that is not a traced array")
    return out


def deliver(trace: Trace, value: Node, order: Order | None, out: Any) -> Any:
    """The result of a function that takes `out`. How each casts to another dtype is left to NumPy."""
    if out is None:
        return trace.result(value, order)
    if out is ...:
        return trace.new(value, order)
    target = destination(out)
    if element_type(target.dtype) is not value.dtype or not sizes.same_shape(target.shape, value.shape):
        raise Unsupported("its `out` has another dtype or shape than the result")
    target.write(value)
    return target
