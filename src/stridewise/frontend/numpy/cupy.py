"""CuPy's `Library`. CuPy mirrors NumPy, so each of its functions is traced as NumPy's of the same name.

Where the two differ, this follows CuPy: results are in C order, an element is a view with no axes, and
index arrays wrap around. It refuses a ufunc to which CuPy gives another dtype, and data that NumPy would
check. What has no rule runs in CuPy.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from stridewise.errors import StridewiseError, Untraceable
from stridewise.frontend.capture.library import Output, Session
from stridewise.frontend.capture.script import example_of, is_number
from stridewise.frontend.capture.trees import leaves
from stridewise.frontend.numpy import NumpyTracing
from stridewise.frontend.numpy.calls import Dialect, assigned, view_at
from stridewise.frontend.numpy.geometry import (
    NumpyArray,
    NumpyDType,
    Order,
    byte_bounds,
    significant_strides,
    zeros_as,
)
from stridewise.frontend.numpy.inputs import Input, Inputs
from stridewise.frontend.numpy.trace import MAKERS, names
from stridewise.frontend.numpy.tracer import Array, Scalar
from stridewise.frontend.products import Products
from stridewise.ir.graph import Alias, Node
from stridewise.ir.interpret import Interpreter

_FIRST_VERSION = 14  # The first to promote as NumPy 2 does.
_TAKE_AN_ORDER = names(
    "array asarray asanyarray asfortranarray astype copy empty empty_like eye full full_like ones ones_like "
    "require zeros zeros_like"
)
_HOST_ONLY_CALLS = names("assignment view")  # See `storage`.


def _cupy() -> Any:
    """Whoever passed its arrays has imported it."""
    return sys.modules["cupy"]


@functools.cache
def _twins(cupy: Any) -> list[tuple[Any, Any]]:
    """Each function of CuPy's, with NumPy's of the same name."""
    spaces = ((cupy, np), (cupy.linalg, np.linalg), (cupy.fft, np.fft))
    pairs = [(own, vars(b).get(name)) for a, b in spaces for name, own in vars(a).items() if name[0] != "_"]
    return [(a, b) for a, b in pairs if a is not b and callable(b) and not isinstance(a, type)]


def _in_cupy(function: Any) -> Any:
    if getattr(function, "__objclass__", None) is np.ndarray:
        return getattr(_cupy().ndarray, function.__name__, function)
    return next((own for own, twin in _twins(_cupy()) if twin is function), function)


class CupyDialect(Dialect):
    def placed(self, known: NumpyArray) -> Any:
        return _upload(known)

    @staticmethod
    def as_array(value: Any) -> Any:
        return value if type(value) is _cupy().ndarray else np.asarray(value)

    def runnable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function in (assigned, view_at):
            raise StridewiseError("expected NumPy's arrays, as the program makes a view that only NumPy can")
        own, kind = _in_cupy(function), _cupy().ndarray

        def run(*args: Any, **kwargs: Any) -> Any:
            on_device = kind in map(type, leaves((args, kwargs)))  # While tracing, examples are not.
            return (own if on_device else function)(*args, **kwargs)

        return run

    def conformed(self, result: Any, expected: Alias) -> Any:
        """On the device, too."""
        result = _cupy().asarray(result)
        return _relaid(result, expected.strides) if result.shape == expected.shape else result


class CupyTracing(NumpyTracing):
    """Use it with the arrays' device current."""

    dialect = CupyDialect()
    wraps_indices = True

    def __init__(self, session: Session, products: Products) -> None:
        super().__init__(session, products)
        self.inputs, self.examples = _Inputs(self.graph), _HostInterpreter(self.examples.inputs)
        self._keeps_order = self._makes_host_arrays = False

    @property
    def array_type(self) -> type:  # type: ignore[override]
        return _cupy().ndarray  # type: ignore[no-any-return]

    @property
    def device(self) -> NoReturn:  # type: ignore[override]
        raise Untraceable("it asks for a CuPy array's device")

    def is_array(self, value: Any) -> bool:
        return type(value) is self.array_type

    def admit(self, array: Any, slot: int) -> Array:
        if int(_cupy().__version__.partition(".")[0]) < _FIRST_VERSION:
            raise Untraceable(f"it uses a CuPy older than {_FIRST_VERSION}, which promotes dtypes otherwise")
        if array.data.device_id != _cupy().cuda.runtime.getDevice() and array.size:
            raise Untraceable("it reads an array on another GPU")
        return super().admit(_phantom(array), slot)

    def stand_in(self, original: Any) -> Any | None:
        cupy = _cupy()
        if original is cupy.get_array_module:
            return self._array_module
        twin = next((twin for own, twin in _twins(cupy) if own is original), None)
        if twin is not None:
            return super().stand_in(twin) or functools.partial(_refuse, original)
        module = getattr(original, "__module__", None) or ""
        if callable(original) and not isinstance(original, type) and module.startswith("cupy"):
            return functools.partial(_refuse, original)
        self._makes_host_arrays |= module == "numpy" and any(original is maker for maker in MAKERS)
        return super().stand_in(original)

    def _array_module(self, *values: Any) -> Any:
        module = _cupy() if any(type(value) in (Array, Scalar) for value in values) else np
        return self.session.computed(module, self.script.constant(module), module.__name__)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is operator.pow:  # CuPy's takes none of NumPy's short cuts.
            function = np.power
        if function is operator.getitem and type(args[0]) is Array:
            key = args[1] if type(args[1]) is tuple else (args[1],)
            if all(item is None or is_number(example_of(item)) for item in key):
                args = args[0], (*key, ...)
        outer, self._keeps_order = self._keeps_order, getattr(function, "__name__", "") in _TAKE_AN_ORDER
        try:
            result = super().call(function, *args, **kwargs)
        finally:
            self._keeps_order = outer
        if type(function) is np.ufunc and not function.signature and not kwargs and type(result) is Array:
            _require_same_dtype(function, args, result.dtype)
        return result

    def new(self, value: Node, order: Order | None = None, dtype: NumpyDType | None = None) -> Array:
        return super().new(value, order if self._keeps_order else None, dtype)

    def result(self, value: Node, order: Order | None = None) -> Array:
        return self.new(value)

    def finish(self, results: Sequence[Any]) -> list[Output]:
        outputs = super().finish(results)
        for node in self.graph.effects:
            if node.op == "call" and node.attr.name in _HOST_ONLY_CALLS:
                raise Untraceable(f"it needs a {node.attr.name} that only NumPy can make")
            if node.op == "check" and node.attr.error is ValueError and node.attr not in self.raised_by_user:
                raise Untraceable(f'CuPy may not raise NumPy\'s error "{node.attr.message}"')
        if any(type(self.script.constants.get(given.variable)) is np.ndarray for given in self.script.inputs):
            raise Untraceable("it computes with a NumPy array beside CuPy's")
        if self._makes_host_arrays and not all(self.depends_on_data(output.memory) for output in outputs):
            raise Untraceable("it may return a NumPy array beside CuPy's")
        return outputs


def _refuse(function: Any, *_: Any, **__: Any) -> NoReturn:
    raise Untraceable(f"it calls CuPy's {getattr(function, '__name__', function)}, which is not traced")


def _require_same_dtype(ufunc: np.ufunc, args: tuple[Any, ...], dtype: NumpyDType) -> None:
    """Ask CuPy, on empty arrays, for which it launches nothing."""
    own, arrays = _in_cupy(ufunc), (Array, Scalar)
    if own is not ufunc and all(type(x) in arrays or is_number(example_of(x)) for x in args):
        found = own(*(_cupy().empty(0, x.dtype) if type(x) in arrays else example_of(x) for x in args)).dtype
        if found != dtype:
            raise Untraceable(f"CuPy's {ufunc.__name__} gives {found} here, where NumPy's gives {dtype}")


class _Inputs(Inputs):
    def admits_views_of(self, storage: Input) -> bool:
        return False  # Its example is a phantom, and a view of that would pass for a real array.


class _HostInterpreter(Interpreter):
    """Only a library call, or a branch on constants, needs values while tracing. It gets copies."""

    def _evaluate(self, node: Node, *args: Any) -> Any:
        value = super()._evaluate(node, *args)
        return _download(value) if type(value) is _cupy().ndarray else value


def _phantom(array: Any) -> NumpyArray:
    """A NumPy array with the same layout and address, which tells what overlaps. It must never be read."""
    interface = {
        "data": (array.data.ptr or 1, False),  # NumPy takes a null pointer for no memory.
        "typestr": f"|V{array.dtype.itemsize}",
        "shape": array.shape,
        "strides": array.strides,
        "version": 3,
    }
    phantom: NumpyArray = np.asarray(SimpleNamespace(__array_interface__=interface)).view(array.dtype)
    return phantom


def _download(array: Any) -> NumpyArray:
    copy = zeros_as(Alias(array.dtype, array.shape, array.strides, 0, True))
    copy[...] = array.get()
    return copy


def _upload(array: NumpyArray) -> Any:
    copy = _relaid(_cupy().asarray(array), array.strides)
    _cupy().cuda.get_current_stream().synchronize()  # Later calls may read it on any stream.
    return copy


def _relaid(array: Any, strides: tuple[int, ...]) -> Any:
    cupy, alias = _cupy(), Alias(array.dtype, array.shape, strides, 0, True)
    if significant_strides(array) == significant_strides(alias):
        return array
    low, high = byte_bounds(alias)
    copy = cupy.ndarray(array.shape, array.dtype, cupy.cuda.alloc(high - low) + -low, strides)
    copy[...] = array
    return copy
