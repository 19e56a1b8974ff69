"""Turns a functional FX graph of ATen ops into a Listing.

Decompositions are applied here rather than while AOTAutograd traces, so that each is all or nothing:
an op is replaced only if all of its pieces have rules. Otherwise PyTorch runs it whole, with its own
speed and errors. Either way its result keeps the layout that it had in the graph.
"""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.exc import RestartAnalysis
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from stridewise.errors import DeviceError
from stridewise.frontend.torch import random
from stridewise.frontend.torch.decompose import decomposition
from stridewise.frontend.torch.library import is_deliberate
from stridewise.frontend.torch.listing import (
    DTYPES,
    HOST,
    Instruction,
    Known,
    Listing,
    Meta,
    Ref,
    Unknown,
    leaves,
    map_nested,
)
from stridewise.frontend.torch.rules import Unsupported, rule_for
from stridewise.frontend.torch.strides import EagerOrders
from stridewise.ir.graph import Origin

_MAX_PIECES = 400  # For each result. Beyond that, compiling costs more than fusion saves.
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_GRADIENT = re.compile(r"tangents_\d+")
_NUMBERS = {torch.SymBool: Unknown.BOOL, torch.SymInt: Unknown.INT, torch.SymFloat: Unknown.FLOAT}


def record(module: fx.GraphModule, target: str | None = None) -> Listing:
    """Each node needs its fake value in `meta["val"]`. With no target, AMD's GPUs are left to PyTorch."""
    return _Recorder(module, HOST if torch.version.hip and not target else _device_of(module)).listing


def constant(value: Any) -> Any:
    """The target of an instruction that yields an attribute of the graph's module."""
    return value


class _Recorder:
    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        self.listing = Listing(device=device)
        self.origin: Origin | None = None
        self._refs: dict[fx.Node, Ref] = {}
        self._orders = EagerOrders()
        placeholders = module.graph.find_nodes(op="placeholder")
        self._bind_symbols([node.meta.get("val") for node in placeholders])
        self.listing.gradients = [k for k, x in enumerate(placeholders) if _GRADIENT.fullmatch(x.name)]
        for node in placeholders:
            self._refs[node] = Ref(len(self.listing.inputs))
            value = self.describe(node.meta.get("val"))
            self.listing.inputs.append(Unknown.OBJECT if value == Known(None) else value)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                value = operator.attrgetter(node.target)(module)
                self._refs[node] = self.emit(constant, (value,), {}, self.describe(value))
            elif node.op == "call_function":
                self._refs[node] = self._call(node)
            elif node.op == "output":
                self._finish(node.args[0] if isinstance(node.args[0], (tuple, list)) else node.args)

    def _bind_symbols(self, inputs: list[Any]) -> None:
        sources: list[tuple[Any, tuple[Any, ...]]] = [(value, (slot,)) for slot, value in enumerate(inputs)]
        for slot, value in enumerate(inputs):
            if _is_plain(value):
                sources += [(n, (slot, "size", axis)) for axis, n in enumerate(value.shape)]
                sources += [(n, (slot, "stride", axis)) for axis, n in enumerate(value.stride())]
        for value, source in sources:
            if type(value) is torch.SymInt and value.node.expr.is_Symbol and value.node.has_hint():
                self.listing.symbols.setdefault(value.node.expr, source)

    def _finish(self, outputs: Any) -> None:
        self.listing.outputs = map_nested(self._operand, list(outputs))
        for position, output in enumerate(outputs):
            if isinstance(output, fx.Node) and output in self._orders.differing:
                self.listing.orders[position] = self._orders.differing[output]

    def extent(self, number: Any) -> Any:
        """An Extent, or None for a size that does not follow from the inputs' sizes."""
        if type(number) is int:
            return number
        expression = number.node.expr
        if expression.is_number:
            return int(expression)
        return expression if expression.free_symbols <= self.listing.symbols.keys() else None

    def describe(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return list(map(self.describe, value))
        if _is_plain(value) and (value.device == self.listing.device or (value.is_cpu and not value.dim())):
            shape, strides = (tuple(map(self.extent, numbers)) for numbers in (value.shape, value.stride()))
            offset, on_host = value.storage_offset(), value.device != self.listing.device
            start = offset if type(offset) is int else offset.node.expr
            meta = Meta(value.dtype, shape, strides, start, on_host)
            return Unknown.OBJECT if any(n is None for n in shape + strides) else meta
        if type(value) is torch.SymInt and (extent := self.extent(value)) is not None:
            return Known(extent)
        if value is None or type(value) in (bool, int, float):
            return Known(value)
        return _NUMBERS.get(type(value), Unknown.OBJECT)

    def emit(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Ref:
        self.listing.instructions.append(Instruction(target, args, kwargs, result, self.origin))
        return Ref(len(self.listing.inputs) + len(self.listing.instructions) - 1)

    def _operand(self, arg: Any) -> Any:
        return self._refs[arg] if isinstance(arg, fx.Node) else arg

    def _call(self, node: fx.Node) -> Ref:
        target, value = node.target, node.meta.get("val")
        if random.is_checkpointed(target):
            value = random.checkpointed_value(
                target, *fx.map_arg((node.args, node.kwargs), lambda n: n.meta["val"])
            )
        self.origin = _origin_of(node)
        result = Unknown.OBJECT if value is None else self.describe(value)
        pieces = None
        if type(target) is OpOverload and Unknown.OBJECT not in map(self._kind, node.all_input_nodes):
            rule = rule_for(target)
            pieces = self._decompose(node) if not rule and decomposition(target) else None
            if Unknown.OBJECT not in (result if type(result) is list else [result]):
                is_ours = bool(pieces or (rule and not rule.is_view)) and not is_deliberate(target)
                self._orders.visit(node, is_ours)
        elif target is operator.getitem and type(result) is Meta:
            self._orders.visit(node, False)
        if pieces:
            return self.emit(relayout, (pieces,), {}, result)
        return self.emit(
            target, map_nested(self._operand, node.args), map_nested(self._operand, node.kwargs), result
        )

    def _kind(self, node: fx.Node) -> Any:
        """What `describe` said of a node's value."""
        number, inputs = self._refs[node].number, self.listing.inputs
        return (
            inputs[number] if number < len(inputs) else self.listing.instructions[number - len(inputs)].result
        )

    def _decompose(self, node: fx.Node) -> Any:
        """The results of the node's decomposition; None, with nothing emitted, if it does not help."""
        start, expected = len(self.listing.instructions), leaves(node.meta.get("val"))
        tensors = [x for x in expected if x is not None]
        if not tensors or not all(type(x) is Meta and not x.on_host for x in self.describe(tensors)):
            return None
        mode = _Pieces(self, start + _MAX_PIECES * len(expected))
        try:
            args, kwargs = map_nested(
                lambda arg: mode.admit(arg, self._operand(arg)), (node.args, node.kwargs)
            )
            with (
                tensors[0].fake_mode,
                enable_python_dispatcher(),
                torch.no_grad(),
                torch._C._DisableAutocast(),
                mode,
            ):
                results = mode.expand(node.target, args, kwargs)
            for piece, whole in zip(leaves(results), expected, strict=True):
                if whole is not None and self.describe(piece)[:2] != self.describe(whole)[:2]:
                    raise Unsupported
            return map_nested(mode.operand, results)
        except RestartAnalysis:
            raise
        except Exception:  # A decomposition may cover only some of the op's uses.
            del self.listing.instructions[start:]
            return None


def relayout(pieces: Any) -> Any:
    """The target of an instruction that copies a decomposition's results into their original layouts."""
    return pieces


class _Pieces(TorchDispatchMode):
    """Emits the ops that a decomposition calls on fake tensors."""

    def __init__(self, recorder: _Recorder, limit: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder, self._limit = recorder, limit
        self._known: dict[int, tuple[Any, Ref]] = {}  # Holding each value keeps its id its own.
        self._expanding: list[OpOverload] = []

    def admit(self, arg: Any, ref: Ref) -> Any:
        if not isinstance(arg, fx.Node):
            return arg
        value = arg.meta["val"]
        if isinstance(value, FakeTensor):  # Two nodes may share one fake tensor.
            with value.fake_mode:
                value = value.detach()
        self._known[id(value)] = value, ref
        return value

    def operand(self, value: Any) -> Any:
        if id(value) in self._known and not isinstance(value, (int, float)):
            return self._known[id(value)][1]
        if not isinstance(value, (torch.Tensor, *_NUMBERS)):
            return value
        if type(known := self._recorder.describe(value)) is not Known:
            raise Unsupported
        return known

    def expand(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self._expanding.count(op) > 1:  # Some ops are defined by prims that are defined by them.
            raise Unsupported
        self._expanding.append(op)
        results = (decomposition(op) or op.decompose)(*args, **kwargs)
        self._expanding.pop()
        if results is NotImplemented:
            raise Unsupported
        return results

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if not rule_for(op):
            with self:
                return self.expand(op, args, kwargs)
        value = op(*args, **kwargs)
        result = recorder.describe(value)
        many = type(result) is list
        if (
            Unknown.OBJECT in (result if many else [result])
            or len(recorder.listing.instructions) > self._limit
        ):
            raise Unsupported
        ref = recorder.emit(op, map_nested(self.operand, args), map_nested(self.operand, kwargs), result)
        for item, tensor in enumerate(value if many else [value]):
            self._known[id(tensor)] = tensor, Ref(ref.number, item if many else None)
        return value


def _origin_of(node: fx.Node) -> Origin | None:
    """Dynamo gives no line within PyTorch's own layers, so there it is the start of their `forward`."""
    op = getattr(node.target, "_opname", "")
    if frames := _FRAME.findall(node.meta.get("stack_trace") or ""):
        return Origin(frames[-1][0], int(frames[-1][1]), op)
    layers = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    for _, kind in reversed(layers.values()):
        if code := getattr(getattr(kind, "forward", None), "__code__", None):
            return Origin(code.co_filename, code.co_firstlineno, op)
    return None


def _device_of(module: fx.GraphModule) -> torch.device:
    """The GPU that the graph uses, if any. ROCm's devices are called "cuda" too."""
    values = leaves([node.meta.get("val") for node in module.graph.nodes])
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    gpus = sorted((device for device in devices if device.type == "cuda"), key=str)
    if len(gpus) > 1:
        raise DeviceError(
            f"expected a graph's tensors on one GPU, found them on {' and '.join(map(str, gpus))}. Compile "
            "the part for each GPU by itself, and move tensors between the calls."
        )
    return gpus[0] if gpus else HOST


def _is_plain(value: Any) -> bool:
    """Whether a value is a tensor whose elements lie in memory as its strides say."""
    return (
        type(value) in (FakeTensor, torch.Tensor, torch.nn.Parameter)
        and value.dtype in DTYPES
        and value.layout is torch.strided
        and not (value.is_neg() or value.is_nested)
    )
