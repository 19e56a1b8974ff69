"""What traced code gets when it names one of NumPy's functions, types or helper objects."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from numpy._core._multiarray_umath import _array_converter  # type: ignore[import-not-found]
from numpy._core.umath import _extobj_contextvar, _make_extobj
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from stridewise.errors import Untraceable
from stridewise.frontend.capture.proxies import TypeStandIn
from stridewise.frontend.capture.script import Symbol
from stridewise.frontend.capture.trees import leaves
from stridewise.frontend.numpy.geometry import broadcast_shapes
from stridewise.frontend.numpy.library_calls import call_on_numbers
from stridewise.frontend.numpy.numbers import is_numeric, specimen
from stridewise.frontend.numpy.operands import operand
from stridewise.frontend.numpy.special import scipy_rule
from stridewise.frontend.numpy.trace import MAKERS, FunctionStandIn, Trace, names
from stridewise.frontend.numpy.tracer import Traced

_PURE_MODULES = ("numpy", "numpy.linalg", "numpy.fft", "numpy.lib.scimath", "numpy.lib.stride_tricks")
_IMPURE = names(
    "array2string array_repr array_str from_dlpack frombuffer fromfile fromiter frompyfunc fromregex "
    "genfromtxt get_include get_printoptions getbufsize geterr geterrcall info load loadtxt "
    "may_share_memory nested_iters printoptions save savetxt savez savez_compressed set_printoptions "
    "setbufsize seterr seterrcall shares_memory show_config show_runtime"
)
_ABSTRACT_TYPES = "generic number integer signedinteger unsignedinteger inexact floating complexfloating"
_HARMLESS = frozenset(
    map(
        id,
        [
            *(getattr(np, name) for name in _ABSTRACT_TYPES.split()),
            *(np.dtype, np.finfo, np.iinfo, np.ndindex, np.s_, np.index_exp, np._NoValue, _extobj_contextvar),
            *(normalize_axis_index, normalize_axis_tuple),
        ],
    )
)
_FUNCTION_TYPES = (FunctionType, BuiltinFunctionType, type(np.sum))
_UNDISPATCHED_CONCATENATE = inspect.unwrap(np.concatenate)


def stand_in(trace: Trace, original: Any) -> Any | None:
    kind = type(original)
    if id(original) in _HARMLESS or kind is np.finfo or kind is np.iinfo:
        return original
    if kind is np.ufunc:  # One that has only object loops wraps a Python function.
        return FunctionStandIn(trace, original) if not all("O" in x for x in original.types or "?") else None
    if kind is BuiltinFunctionType and type(original.__self__) is np.ufunc:
        return getattr(stand_in(trace, original.__self__), original.__name__, None)
    if original is _UNDISPATCHED_CONCATENATE:
        return FunctionStandIn(trace, np.concatenate)
    if original is _array_converter:
        return functools.partial(_Converter, trace)
    if kind in _FUNCTION_TYPES and (_is_public(original) or original in MAKERS or scipy_rule(original)):
        name = original.__name__
        return functools.partial(_refuse, name) if name in _IMPURE else FunctionStandIn(trace, original)
    if original is np.errstate or original is _make_extobj:  # As a decorator, the first calls the second.
        return functools.partial(_error_state, original)
    if original is np.broadcast:
        return functools.partial(_broadcast, trace)
    if issubclass(kind, type) and is_numeric(original):
        return TypeStandIn(original, functools.partial(trace.call, original))
    if any(original is builder for builder in (np.r_, np.c_, np.mgrid, np.ogrid)):
        return _Subscriptable(trace, original)
    return None


def _is_public(function: Any) -> bool:
    module = function.__module__ or ""
    is_pure = module in _PURE_MODULES or module.startswith("numpy.polynomial.")
    return is_pure and not function.__name__.startswith("_") and "." not in function.__qualname__


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise Untraceable(f"it calls np.{name}, which depends on more than its arguments or has side effects")


def _error_state(make: Callable[..., Any], **modes: Any) -> Any:
    if not all(mode in ("ignore", "warn", None) for mode in modes.values()):
        raise Untraceable("it asks NumPy to act on floating-point errors")
    return make(**modes)


def _broadcast(trace: Trace, *operands: Any) -> Any:
    """`np.broadcast`. Of traced arrays it tells only the shape."""
    if not any(issubclass(type(x), Traced) for x in leaves(operands)):
        return np.broadcast(*trace.concrete(operands))
    shape = broadcast_shapes(*(trace.sized(trace.call(np.shape, x)) for x in operands))
    return SimpleNamespace(shape=trace.shown(shape), ndim=len(shape), size=trace.shown(math.prod(shape)))


class _Converter(list[Any]):
    """What NumPy's own source uses to keep subclasses, of which a trace has none."""

    def __init__(self, trace: Trace, *values: Any) -> None:
        super().__init__(trace.call(np.asarray, value) for value in values)

    def as_arrays(self, subok: bool = True) -> tuple[Any, ...]:
        return tuple(self)

    def wrap(self, result: Any, to_scalar: bool | None = None) -> Any:
        return result if result.ndim else _refuse("_array_converter")


class _Subscriptable:
    """`np.r_`, `np.c_`, `np.mgrid` or `np.ogrid`."""

    def __init__(self, trace: Trace, original: Any) -> None:
        self._trace, self._original = trace, original

    def __getitem__(self, key: Any) -> Any:
        trace, original = self._trace, self._original
        items = key if type(key) is tuple else (key,)
        if not any(issubclass(type(x), (Traced, Symbol, list)) for x in items):
            return call_on_numbers(trace, functools.partial(operator.getitem, original), (key,), {})
        if (original is not np.r_ and original is not np.c_) or any(type(x) is str for x in items):
            raise Untraceable("it gives arrays to a grid, or a directive to np.r_ or np.c_")
        parts = [operand(trace, _Subscriptable(trace, np.r_)[x] if type(x) is slice else x) for x in items]
        dtype = np.result_type(*map(specimen, parts))
        arrays = [trace.call(np.array, x, dtype, copy=None, ndmin=1) for x in parts]
        if original is np.r_:
            return trace.call(np.concatenate, arrays)
        return trace.call(np.concatenate, [x[:, None] if x.ndim == 1 else x for x in arrays], -1)
