"""A graph as plain data that JSON can hold, and back. `docs/saving.md` describes the form.

None, booleans, ints and strings stand for themselves, and a list for a tuple. Anything else is a dict with
one key, which says what it is. No text from the data becomes code: names are looked up in fixed tables.
Subclasses add the values and the library calls that only a front end knows.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from stridewise import errors
from stridewise.errors import StridewiseError
from stridewise.ir import dtypes
from stridewise.ir.dtypes import DType
from stridewise.ir.graph import Alias, Box, Callee, Failure, Graph, Node, Origin, reachable
from stridewise.ir.index import Index, Position, Quotient
from stridewise.ir.layout import Layout
from stridewise.ir.ops import COMBINERS, OPS
from stridewise.ir.sizes import RELATIONS, Size, Symbols, call

_SIZE_FUNCTIONS: dict[str, Callable[..., int]] = {"floordiv": operator.floordiv, "min": min, "max": max}


def _is_fold(attr: Any) -> bool:
    return attr[0] in COMBINERS and _are_sizes(attr[1])


def _are_sizes(numbers: Sequence[Any]) -> bool:
    return all(type(number) in (int, Size) for number in numbers)


def _is_a(*kinds: type) -> Callable[[Any], bool]:
    return lambda attr: isinstance(attr, kinds)


_PRIMITIVES: dict[str, Callable[[Any], bool]] = {  # Each with a test of its attribute.
    **dict.fromkeys((*OPS, "undefined", "cast", "bitcast", "gather"), _is_a(type(None))),
    **dict.fromkeys(("argument", "scalar", "result"), _is_a(int)),
    **dict.fromkeys(("read", "buffer", "write"), _is_a(Layout)),
    **dict.fromkeys(("reduce", "contract", "scan"), _is_fold),
    "constant": _is_a(int, float),
    "iota": _is_a(Index),
    "view": lambda attr: all(type(index) is Index for index in attr),
    "place": _is_a(Box),
    "scatter": lambda attr: attr is None or attr in COMBINERS,
    "strided": lambda attr: isinstance(attr[0], int | None) and type(attr[1]) is bool,
    "alias": _is_a(Alias),
    "call": _is_a(Callee),
    "check": _is_a(Failure),
}


class Unencodable(StridewiseError):
    """The message names what has no plain form."""


class Encoder:
    def symbols(self, symbols: Symbols) -> dict[str, Any]:
        names = {function: name for name, function in _SIZE_FUNCTIONS.items()}
        if any(function not in names for function, _ in symbols.definitions.values()):
            raise Unencodable("a size that is no sum, product, quotient or extreme of others")
        return {
            "are_axes": symbols.are_axes,
            "inputs": [[name, slot, symbols.hints[name]] for name, slot in symbols.slots.items()],
            "definitions": [
                [name, names[f], self.value(args)] for name, (f, args) in symbols.definitions.items()
            ],
            "guards": [[*self.value(tuple(guard)), essential] for guard, essential in symbols.guards.items()],
        }

    def graph(self, graph: Graph, outputs: Sequence[Node]) -> dict[str, Any]:
        """Only what the outputs and effects need. Encode the graph's symbols too, and decode them first."""
        numbers = {node: k for k, node in enumerate(reachable([*outputs, *graph.effects]))}
        origins = {origin: k for k, origin in enumerate(dict.fromkeys(node.origin for node in numbers))}

        def row(node: Node) -> list[Any]:
            attr = self.callee(node) if node.op == "call" else self.value(node.attr)
            shape, args = self.value(node.shape), [numbers[arg] for arg in node.args]
            return [node.op, node.dtype.name, shape, args, attr, node.epoch, origins[node.origin]]

        return {
            "nodes": list(map(row, numbers)),
            "origins": [origin and list(origin) for origin in origins],
            "outputs": [numbers[node] for node in outputs],
            "tangled": sorted(numbers[node] for node in graph.tangled if node in numbers),
            "epoch": graph.epoch,
        }

    def callee(self, call: Node) -> dict[str, Any]:
        """By default only its name: such a graph can be planned, but not run."""
        return {"name": call.attr.name, "deliberate": call.attr.deliberate, "why": call.attr.why}

    def value(self, value: Any) -> Any:
        kind, encode = type(value), self.value
        if value is None or kind in (bool, int, str):
            return value
        if kind is tuple:
            return list(map(encode, value))
        if kind is float:  # Its bits, for the sake of NaNs.
            return {"float": struct.pack(">d", value).hex()}
        if kind is Size:
            return {"size": [[factor, *monomial] for monomial, factor in value.terms.items()]}
        if kind is Index:
            return {"index": encode((value.constant, *value.terms.items()))}
        if kind is Position:
            return {"position": encode((value.number, value.extent))}
        if kind is Quotient:
            return {"quotient": encode((value.numerator, value.divisor))}
        if kind is Layout:
            return {"layout": encode((value.dtype, value.shape, value.strides, value.offset, value.swapped))}
        if kind is Alias or kind is Box:
            return {kind.__name__.lower(): encode(tuple(value))}
        if kind is Failure:
            return {"failure": [errors.nearest_known(value.error).__name__, value.message]}
        if kind is DType:
            return {"type": value.name}
        if isinstance(value, np.dtype) and not value.hasobject:
            return {"dtype": self._dtype(value)}
        return self.other(value)

    def _dtype(self, dtype: np.dtype[Any]) -> Any:
        if dtype.fields is not None:
            fields = [(name, *dtype.fields[name][:2]) for name in dtype.names or ()]
            return {"fields": self.value(tuple(fields)), "itemsize": dtype.itemsize}
        if dtype.subdtype:
            return self.value(dtype.subdtype)
        if dtype.name != dtypes.BF16.name and np.dtype(dtype.str) != dtype:
            raise Unencodable(f"the dtype {dtype}")
        return dtype.name if dtype.name == dtypes.BF16.name else dtype.str

    def other(self, value: Any) -> Any:
        raise Unencodable(f"a {type(value).__name__}")


class Decoder:
    """Malformed data raises ValueError, TypeError or a LookupError."""

    def __init__(self) -> None:
        self._symbols, self._sizes = Symbols(), dict[str, int]()

    def symbols(self, data: dict[str, Any]) -> Symbols:
        """The sizes that are decoded from now on are of these symbols."""
        self._symbols = symbols = Symbols(bool(data["are_axes"]))
        self._sizes = {name: symbols.new(_int(slot), _int(hint)) for name, slot, hint in data["inputs"]}
        for name, function, args in data["definitions"]:
            self._sizes[name] = call(_SIZE_FUNCTIONS[function], *self._numbers(args))
        for size, relation, essential in data["guards"]:
            if relation not in RELATIONS:
                raise KeyError(relation)
            symbols.require(self._numbers([size])[0], relation, bool(essential))
        return symbols

    def graph(self, data: dict[str, Any]) -> tuple[Graph, list[Node]]:
        graph = Graph(self._symbols if self._symbols.slots else None)
        nodes = graph.nodes
        origins = [x and Origin(str(x[0]), _int(x[1]), *map(str, x[2:3])) for x in data["origins"]]
        for op, dtype, shape, args, attr, epoch, origin in data["nodes"]:
            graph.epoch, graph.origin = _int(epoch), origins[origin]
            attr = self.callee(attr) if op == "call" else self.value(attr)
            if not _PRIMITIVES[op](attr):
                raise ValueError(f"a malformed {op}")
            operands = tuple(nodes[k] for k in args)
            nodes.append(Node(graph, op, dtypes.BY_NAME[dtype], self._numbers(shape), operands, attr))
        graph.effects = [node for node in nodes if node.op in ("call", "check", "write")]
        graph.epoch, graph.origin = _int(data["epoch"]), None
        graph.tangled = {nodes[k] for k in data["tangled"]}
        return graph, [nodes[k] for k in data["outputs"]]

    def callee(self, data: dict[str, Any]) -> Callee:
        def absent(*operands: Any) -> NoReturn:
            raise StridewiseError(f"only the name of the call to {data['name']} was kept")

        return Callee(str(data["name"]), absent, bool(data["deliberate"]), str(data["why"]))

    def _numbers(self, data: Any) -> tuple[int, ...]:
        numbers = self.value(data)
        if not _are_sizes(numbers):
            raise ValueError("a size that is no number")
        return numbers  # type: ignore[no-any-return]

    def value(self, data: Any) -> Any:
        if type(data) is list:
            return tuple(map(self.value, data))
        if type(data) is not dict:
            return data
        ((tag, body),) = data.items()
        decode, numbers = self.value, self._numbers
        match tag:
            case "float":
                return struct.unpack(">d", bytes.fromhex(body))[0]
            case "size":
                return sum(_int(factor) * math.prod(self._sizes[n] for n in names) for factor, *names in body)
            case "index":
                terms = {decode(atom): numbers([factor])[0] for atom, factor in body[1:]}
                return Index(terms, *numbers(body[:1]))
            case "position":
                return Position(*numbers(body))
            case "quotient":
                return Quotient(decode(body[0]), *numbers(body[1:]))
            case "layout":
                dtype, shape, strides, offset, swapped = body
                (offset,) = numbers([offset])
                return Layout(decode(dtype), numbers(shape), numbers(strides), offset, bool(swapped))
            case "alias":
                return Alias(*decode(body))
            case "box":
                return Box(*map(numbers, body))
            case "failure":
                return Failure(errors.KNOWN[body[0]], str(body[1]))
            case "type":
                return dtypes.BY_NAME[body]
            case "dtype":
                return self._dtype(body)
        return self.other(tag, body)

    def _dtype(self, data: Any) -> np.dtype[Any]:
        spelling: Any = self.value(data) if type(data) is not dict else None
        if spelling is None:
            names, formats, offsets = map(list, zip(*self.value(data["fields"]), strict=True))
            spelling = {"names": names, "formats": formats, "offsets": offsets, "itemsize": data["itemsize"]}
        dtype: np.dtype[Any] = dtypes.BF16.numpy if data == dtypes.BF16.name else np.dtype(spelling)
        if dtype.hasobject:
            raise ValueError("an array of Python objects")
        return dtype

    def other(self, tag: str, body: Any) -> Any:
        raise KeyError(tag)


def _int(data: Any) -> int:
    return operator.index(data)
