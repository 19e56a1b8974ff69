"""The objects that traced code holds in place of NumPy's arrays and scalars.

They know their dtype, shape and strides, and hand every operation to `Trace.call` (see `operators`). Rules
see a dynamic extent as a Size, and traced code sees a Symbol, which acts as a Python int in every way.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from stridewise.errors import Untraceable
from stridewise.frontend.capture.bytecode import REDIRECTED
from stridewise.frontend.capture.proxies import is_traced_code
from stridewise.frontend.numpy import geometry
from stridewise.frontend.numpy.geometry import NumpyDType
from stridewise.frontend.numpy.inputs import Input
from stridewise.frontend.numpy.storage import Storage
from stridewise.ir.graph import Alias, Node
from stridewise.ir.layout import Shape

if TYPE_CHECKING:
    from stridewise.frontend.numpy.trace import Trace

_Told = TypeVar("_Told")


class Traced:
    """Anything that stands for a value which is not known until the compiled function runs."""

    __slots__ = ("tracing",)
    __array_priority__ = 2000
    tracing: Trace

    if TYPE_CHECKING:

        def __add__(self, other: Any) -> Any: ...
        def __sub__(self, other: Any) -> Any: ...
        def __mul__(self, other: Any) -> Any: ...
        def __truediv__(self, other: Any) -> Any: ...

    def concrete(self, reason: str) -> Any:
        """The real value, if no array input affects it; otherwise raises Untraceable."""
        raise Untraceable(reason)

    def operate(self, function: Any, *operands: Any) -> Any:
        """Apply the function behind one of Python's operators. `self` is among the operands."""
        return self.tracing.call(function, *operands)

    def __bool__(self) -> bool:
        return bool(self.concrete("it branches on array data"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.concrete("it hands array data to code that is not traced"), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__":
            return self.tracing.call(ufunc, *inputs, **kwargs)
        return self.tracing.call(getattr(np.ufunc, method), ufunc, *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.tracing.call(function, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise Untraceable("it pickles or copies array data outside NumPy")

    def __getattr__(self, name: str) -> Any:
        if name in REDIRECTED.values():
            return self.tracing.session.redirected(self, name)
        # NumPy probes for the array interface before it tries `__array__`.
        if name not in ("__array_interface__", "__array_struct__") and hasattr(self.__class__, name):
            raise Untraceable(f"it uses {self.__class__.__name__}.{name}")
        raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")


class Tracer(Traced):
    """A strided view of a storage."""

    __slots__ = ("alias", "storage")
    device = property(lambda self: self.tracing.device)

    def __init__(self, trace: Trace, storage: Storage, alias: Alias) -> None:
        self.tracing, self.storage, self.alias = trace, storage, alias

    def read(self) -> Node:
        return self.storage.read(self.alias)

    def memory(self) -> Node:
        """A memory node for this very array."""
        return self.within(self.storage.array())

    def within(self, whole: Node) -> Node:
        return whole if self.is_whole else self.tracing.graph.alias(whole, self.alias)

    @property
    def is_whole(self) -> bool:
        """Whether this is the array that its storage was made for, and no mere view."""
        return self.alias is self.storage.whole

    def concrete(self, reason: str) -> Any:
        return self.tracing.known_array(self, reason)

    @property
    def dtype(self) -> NumpyDType:
        return self.alias.dtype

    def _told(self, value: _Told, of_layout: bool = False) -> _Told:
        """A number or tuple, in the form for whoever called the calling method."""
        if not self.tracing.graph.symbols or not is_traced_code(sys._getframe(2)):
            return value
        self.tracing.sees_layouts |= of_layout
        return self.tracing.shown(value)  # type: ignore[no-any-return]

    @property
    def shape(self) -> Shape:
        return self._told(self.alias.shape)

    @property
    def ndim(self) -> int:
        return len(self.alias.shape)

    @property
    def size(self) -> int:
        return self._told(math.prod(self.alias.shape))

    strides = property(lambda self: self._told(self.alias.strides, of_layout=True))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self._told(self.size * self.itemsize))
    flags = property(lambda self: self._told(Flags(self), of_layout=True))
    flat = property(lambda self: Flat(self))
    real = property(lambda self: self.tracing.call(np.real, self))
    imag = property(lambda self: self.tracing.call(np.imag, self))
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.tracing.call(np.matrix_transpose, self))

    def __getitem__(self, key: Any) -> Any:
        return self.tracing.call(operator.getitem, self, key)

    def __array_namespace__(self) -> Any:
        module = sys.modules[self.tracing.array_type.__module__]
        return self.tracing.session.computed(module, self.tracing.script.constant(module), module.__name__)

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"The truth value of an array with {self.size} elements is ambiguous")
        return self.tracing.truth(self.read())

    def tolist(self) -> Any:
        return self.concrete("it converts array data to a list").tolist() if self.ndim else self.item()


class Scalar(Tracer):
    """A NumPy scalar, such as the sum of an array."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type

    def concrete(self, reason: str) -> Any:
        return super().concrete(reason)[()]

    def operate(self, function: Any, *operands: Any) -> Any:
        if function is np.multiply and any(type(x) in (list, tuple) for x in operands):
            return operator.mul(*self.tracing.concrete(operands))  # This repeats the sequence.
        return super().operate(function, *operands)

    def __round__(self, digits: Any = None) -> Any:
        return self.tracing.call(int, self.round()) if digits is None else self.round(digits)


class Array(Tracer):
    """An `np.ndarray`."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.tracing.array_type

    def write(self, value: Node) -> None:
        self.require_writeable()
        if 0 not in self.alias.shape:
            self.tracing.sees_layouts = True  # What else changes depends on what is a view.
            self.storage.write(self.alias, self.tracing.graph.broadcast(value, self.alias.shape))

    def require_writeable(self) -> None:
        alias = self.alias
        if not alias.writeable:
            raise ValueError("assignment destination is read-only")
        if geometry.may_overlap(alias):
            raise Untraceable("it writes to a self-overlapping array")

    def viewed(self, alias: Alias) -> Array:
        """Another view of the same storage. The alias is copied, as its identity marks the owner."""
        return Array(self.tracing, self.storage, Alias(*alias))

    @property
    def shape(self) -> Shape:
        return self._told(self.alias.shape)

    @shape.setter
    def shape(self, shape: Any) -> None:
        if self.is_whole and isinstance(self.storage, Input):
            raise Untraceable("it changes the shape of an argument")
        self.alias = self.reshape(shape, copy=False).alias

    def __len__(self) -> int:
        if not self.alias.shape:
            raise TypeError("len() of unsized object")
        return self.tracing.shown(self.alias.shape[0])  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool(self.tracing.call(np.equal, self, item).any())

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracing.call(operator.setitem, self, key, value)


class Flags:
    """`ndarray.flags`, as far as it follows from the layout."""

    __slots__ = ("c_contiguous", "contiguous", "f_contiguous", "fnc", "forc", "fortran", "writeable")

    def __init__(self, array: Tracer) -> None:
        rows = geometry.is_contiguous(array.alias)
        columns = geometry.is_contiguous(array.alias, geometry.fortran_order(array.ndim))
        flags = dict.fromkeys(("c_contiguous", "contiguous"), rows)
        flags |= dict.fromkeys(("f_contiguous", "fortran"), columns)
        flags |= {"fnc": columns and not rows, "forc": columns or rows, "writeable": array.alias.writeable}
        for name, value in flags.items():
            object.__setattr__(self, name, value)

    def __getitem__(self, key: str) -> Any:
        return getattr(
            self, {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable"}.get(key, key.lower())
        )

    def __getattr__(self, name: str) -> Any:
        raise Untraceable(f"it reads the array flag {name}")

    def __setattr__(self, name: str, value: Any) -> None:
        raise Untraceable(f"it sets the array flag {name}")


class Flat(Traced):
    """`ndarray.flat`."""

    __slots__ = ("base",)

    def __init__(self, base: Tracer) -> None:
        self.tracing, self.base = base.tracing, base

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.flatiter

    def __len__(self) -> int:
        return self.tracing.shown(self.base.size)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        picked = self.base.ravel()[key]
        return picked.copy() if type(picked) is Array else picked

    def __setitem__(self, key: Any, value: Any) -> None:
        line = self.base.ravel()
        line[key] = value
        if line.storage is not self.base.storage:
            self.tracing.call(operator.setitem, self.base, ..., line.reshape(self.base.shape))
