"""Gives tracers Python's operators and conversions, and the methods of NumPy's arrays."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from stridewise.frontend.numpy import geometry
from stridewise.frontend.numpy.geometry import NumpyArray, NumpyDType
from stridewise.frontend.numpy.inputs import Input
from stridewise.frontend.numpy.tracer import Array, Scalar, Traced
from stridewise.ir import sizes

ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": operator.pow,  # Not always `np.power`.
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "divmod": np.divmod,
}
COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
OPERATORS: dict[Any, Callable[..., Any]] = {
    function: getattr(operator, f"__{name}__", divmod)
    for name, function in (ARITHMETIC | COMPARISONS | _UNARY).items()
}
"""For the function behind each of Python's operators, that operator."""
_CONVERSIONS: dict[Any, str] = {
    float: "it converts array data to a Python number",
    int: "it converts array data to a Python number",
    complex: "it converts array data to a Python number",
    operator.index: "it uses array data as a size or a position",
    hash: "it hashes array data",
    str: "it formats array data",
    repr: "it formats array data",
    format: "it formats array data",
}
_REUSE_BYTES = 256 * 1024  # NumPy writes a result into a temporary operand of at least this size.


def _references(value: Any, _: Any = None) -> int:
    return sys.getrefcount(value)


_TEMPORARY = type("Probe", (), {"__add__": _references})() + None
"""The reference count that an operator sees for an operand which nothing else refers to."""


@geometry.memoised
def _reuses(name: str, side: int, *dtypes: NumpyDType) -> bool:
    """Whether NumPy's operator stores its result in a large temporary on that side, and so in its order."""

    def operand(k: int) -> NumpyArray:
        return np.ones((2, _REUSE_BYTES // 2), dtypes[k], "F" if k == side else "C")

    other = operand(1 - side)
    apply = getattr(operator, f"__{name}__")
    return bool((apply(other, operand(1)) if side else apply(operand(0), other)).flags.f_contiguous)


def _is_borrowed(value: Any, frame: FrameType) -> bool:
    """From Python 3.14, an operand that a local variable holds is counted as a temporary would be."""
    return sys.version_info >= (3, 14) and any(local is value for local in frame.f_locals.values())


def _in_temporary(name: str, result: Any, operands: tuple[Any, Any], counts: tuple[int, int]) -> Any:
    """The result of an operator, in the memory order that NumPy's reuse of temporaries gives it."""
    if not all(type(x) is Array and x.shape == result.shape for x in (result, *operands)):
        return result
    for side, x in enumerate(operands):
        owned = x.is_whole and not isinstance(x.storage, Input)
        if counts[side] <= _TEMPORARY and owned and x.dtype == result.dtype:
            if all(y.strides == result.strides for y in operands[side:]) or sizes.compare(
                x.nbytes, "<", _REUSE_BYTES, False
            ):
                break
            if _is_borrowed(x, sys._getframe(2)):
                continue
            if result.dtype.kind in "biuf" and _reuses(name, side, operands[0].dtype, operands[1].dtype):
                return result.tracing.new(result.read(), geometry.order_of(x.alias))
    return result


def _binary(name: str, function: Any) -> Callable[[Traced, Any], Any]:
    def method(self: Traced, other: Any) -> Any:
        if type(other) is not Array or function is np.matmul:
            return self.operate(function, self, other)
        counts = sys.getrefcount(self), sys.getrefcount(other)
        return _in_temporary(name, self.operate(function, self, other), (self, other), counts)

    return method


def _reflected(function: Any) -> Callable[[Traced, Any], Any]:
    return lambda self, other: self.operate(function, other, self)


def _direct(function: Any) -> Callable[..., Any]:
    return lambda self, *rest: self.operate(function, self, *rest)


def in_place(function: Any) -> Callable[[Traced, Any], Any]:
    return lambda self, other: self.tracing.call(function, self, other, out=self)


def method(name: str) -> Callable[..., Any]:
    function = getattr(np.ndarray, name)
    return lambda self, *args, **kwargs: self.tracing.call(function, self, *args, **kwargs)


def _scalar_method(name: str) -> Callable[..., Any]:
    """NumPy calls the method of a 0-d array, and turns a 0-d result back into a scalar."""

    def call(self: Scalar, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.tracing.call(np.asarray, self), name)(*args, **kwargs)
        return result[()] if type(result) is Array and not result.ndim else result

    return call


def _conversion(function: Any, reason: str) -> Callable[..., Any]:
    return lambda self, *rest: function(self.concrete(reason), *rest)


_METHODS = (
    "all any argmax argmin argpartition argsort astype choose clip compress conj conjugate copy cumprod "
    "cumsum diagonal dot fill flatten item max mean min nonzero partition prod put ravel repeat reshape "
    "round searchsorted sort squeeze std sum swapaxes take trace transpose var view"
)
for _name, _function in ARITHMETIC.items():
    setattr(Traced, f"__{_name}__", _binary(_name, _function))
    setattr(Traced, f"__r{_name}__", _reflected(_function))
    setattr(Array, f"__i{_name}__", in_place(_function))
for _name, _function in (COMPARISONS | _UNARY).items():
    setattr(Traced, f"__{_name}__", _direct(_function))
for _function, _reason in _CONVERSIONS.items():
    setattr(Traced, f"__{_function.__name__}__", _conversion(_function, _reason))
for _name in _METHODS.split():
    setattr(Array, _name, method(_name))
    setattr(Scalar, _name, _scalar_method(_name))
