"""Python's and NumPy's values as plain data: constants, captured arrays, and library calls."""

from __future__ import annotations

import dataclasses
import hashlib
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from stridewise.frontend.capture.purity import is_namedtuple, is_plain_namedtuple
from stridewise.frontend.numpy.calls import Dialect, LibraryCall, NumpyCallee, Slot
from stridewise.frontend.numpy.geometry import NumpyArray, alias_of, zeros_as
from stridewise.ir import dtypes, encoding
from stridewise.ir.encoding import Unencodable
from stridewise.ir.graph import Alias, Callee, Node
from stridewise.ir.interpret import distinct
from stridewise.saved import names

ARRAYS = "arrays/"
_COLLECTIONS: dict[str, Any] = {"list": list, "set": set, "frozenset": frozenset}
_SINGLETONS = {"ellipsis": ..., "no value": np._NoValue}
_CALL_FIELDS = [field.name for field in dataclasses.fields(LibraryCall)]


class Encoder(encoding.Encoder):
    """`members` collects the arrays' bytes, each under its digest, so that equal ones are stored once."""

    def __init__(self) -> None:
        self.members: dict[str, Any] = {}
        self._arrays: dict[int, tuple[Any, Any]] = {}  # Holding each keeps its id its own.

    def callee(self, call: Node) -> dict[str, Any]:
        callee = call.attr
        try:
            return super().callee(call) | self.call(call)
        except Unencodable as error:
            which = "is not on the list of calls that a file may name"
            fault = f"takes {error}" if self.can_call(callee) else which
            where = f"{call.origin}: " if call.origin else ""
            raise Unencodable(f"{where}the call of {callee.name} {fault}") from None

    def can_call(self, callee: Callee) -> bool:
        return isinstance(callee, NumpyCallee) and bool(names.name_of(callee.call.function))

    def call(self, call: Node) -> dict[str, Any]:
        if not self.can_call(call.attr):
            raise Unencodable(call.attr.name)
        return {"numpy": {name: self.value(getattr(call.attr.call, name)) for name in _CALL_FIELDS}}

    def other(self, value: Any) -> Any:
        kind, encode = type(value), self.value
        if name := names.name_of(value):
            return {"named": name}
        if kind in _COLLECTIONS.values():
            return {kind.__name__: list(map(encode, value))}
        if kind is dict:
            return {"dict": encode(tuple(value.items()))}
        if kind is slice or kind is range:
            return {kind.__name__: encode((value.start, value.stop, value.step))}
        if kind is complex:
            return {"complex": encode((value.real, value.imag))}
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind is Slot:
            return {"operand": value.number}
        if singleton := [name for name, known in _SINGLETONS.items() if value is known]:
            return {"singleton": singleton[0]}
        if isinstance(value, np.generic):
            return {"scalar": [encode(value.dtype), value.tobytes().hex()]}
        if kind is np.ndarray or kind is np.memmap:
            return {"array": self.array(value)}
        if isinstance(value, type) and value.__name__ == dtypes.BF16.name:
            return {"scalar type": encode(np.dtype(value))}
        if _is_record_type(value):
            return {"record type": [value.__name__, *value._fields]}
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
        what = "class" if isinstance(value, type) else "function" if callable(value) else kind.__name__
        raise Unencodable(f"the {what} {name}" if name else f"a {kind.__name__}")

    def array(self, array: NumpyArray) -> list[Any]:
        """Its layout, and the member that has its elements in C order, without those that are broadcast."""
        if id(array) not in self._arrays:
            layout = self.value(alias_of(array))
            elements = np.ascontiguousarray(distinct(array)).reshape(-1).view(np.uint8)
            name = ARRAYS + hashlib.sha256(elements.data).hexdigest()
            self.members[name], self._arrays[id(array)] = elements, (array, [layout, name])
        return self._arrays[id(array)][1]  # type: ignore[no-any-return]


class Decoder(encoding.Decoder):
    def __init__(self, members: Mapping[str, bytes]) -> None:
        super().__init__()
        self._members = members
        self._made: dict[Any, Any] = {}  # What the traces of a program share.

    def callee(self, data: dict[str, Any]) -> Callee:
        named = super().callee(data)
        call = LibraryCall(**{name: self.value(field) for name, field in data["numpy"].items()})
        return NumpyCallee(
            named.name, call.bind(named.name, Dialect()), named.deliberate, named.why, call=call
        )

    def other(self, tag: str, body: Any) -> Any:
        decode = self.value
        match tag:
            case "named":
                return names.by_name()[body]
            case "dict":
                return dict(decode(body))
            case "slice" | "range" | "complex":
                return names.by_name()[tag](*decode(body))
            case "bytes":
                return bytes.fromhex(body)
            case "operand":
                return Slot(operator.index(body))
            case "singleton":
                return _SINGLETONS[body]
            case "scalar":
                return np.frombuffer(bytes.fromhex(body[1]), decode(body[0]))[0]
            case "array":
                return self.array(*decode(body))
            case "scalar type":
                return decode(body).type
            case "record type":
                return self._made.setdefault(tuple(body), _record_type(*body))
        return _COLLECTIONS[tag](decode(body))

    def array(self, layout: Alias, member: str) -> NumpyArray:
        if (layout, member) not in self._made:
            elements = distinct(array := zeros_as(layout))
            elements[...] = np.frombuffer(self._members[member], layout.dtype).reshape(elements.shape)
            array.flags.writeable = layout.writeable
            self._made[layout, member] = array
        return self._made[layout, member]  # type: ignore[no-any-return]


class _Record(tuple[Any, ...]):
    """Stands for a named tuple, whose own class the loading process may not have."""

    __slots__ = ()
    _fields: tuple[str, ...]

    def __new__(cls, *items: Any) -> _Record:
        return super().__new__(cls, items)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={x!r}' for name, x in self._asdict().items())})"


def _is_record_type(value: Any) -> bool:
    is_named = isinstance(value, type) and is_namedtuple(value)
    return is_named and (is_plain_namedtuple(value) or issubclass(value, _Record))


def _record_type(name: str, *fields: str) -> type:
    getters = {field: property(operator.itemgetter(k)) for k, field in enumerate(fields)}
    return type(name, (_Record,), {**getters, "__slots__": (), "_fields": fields})
