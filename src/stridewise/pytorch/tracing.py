"""PyTorch's `Library`: capture runs the function's copy on tensors that PyTorch itself is tracing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, NoReturn

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from stridewise.errors import LayoutError, Untraceable
from stridewise.frontend.capture.library import Output, Session
from stridewise.frontend.capture.proxies import Proxy, TypeStandIn, class_of, source_of
from stridewise.frontend.capture.purity import is_immutable
from stridewise.frontend.capture.script import Symbol, pinned
from stridewise.frontend.capture.trees import leaves, map_leaves
from stridewise.ir.layout import TensorSpec
from stridewise.pytorch import expansions

_OP_NAMESPACES = ("_VariableFunctions", "_nn", "_special", "_linalg", "_fft")
_OP_MODULES = ("torch.nn.functional", "torch.functional", "torch.nn.attention")
_CONSTANT_TYPES = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size)
_OPERATOR_TYPES = (type(torch.ops), type(torch.ops.aten), torch._ops.OpOverloadPacket, torch._ops.OpOverload)
_PURE = frozenset(
    map(
        id,
        (
            *(torch.Tensor, torch.nn.Parameter, torch.finfo, torch.iinfo, *_CONSTANT_TYPES),
            *(torch.no_grad, torch.enable_grad, torch.autocast, torch.is_grad_enabled),
            *(torch.is_tensor, torch.get_default_dtype, torch._C._get_tracing_state),
        ),
    )
)
_OUTSIDE_THE_GRAPH = frozenset(  # What these read or change is no part of a tensor's value.
    "backward grad grad_fn is_leaf register_hook retain_grad requires_grad_ data_ptr untyped_storage "  # noqa: SIM905
    "storage_offset _base _version numpy tolist item __array__ __repr__ __format__ __set__".split()
)
_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "gt", "ge", "lt", "le", "eq", "ne"})
_as_tensor = functools.partial(torch.scalar_tensor, dtype=torch.float64, device="cpu")
MAX_OPERATIONS = 60_000


class TorchTracing(TorchFunctionMode):
    """`stand_for` gives the traced tensor for a slot and its real one. Trace inside this mode."""

    session: Session

    def __init__(self, stand_for: Callable[[int, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._stand_for = stand_for
        self.inputs: dict[int, torch.Tensor] = {}
        self.results: Sequence[torch.Tensor] = ()
        self._attributes: dict[int, set[str]] = {}
        self._versions: dict[int, int] = {}
        self._operations = 0

    def changed(self) -> list[int]:
        """The slots of the inputs that have been written to, as far as version counters tell."""
        return [slot for slot, was in self._versions.items() if self.inputs[slot]._version != was]

    def join(self, session: Session) -> TorchTracing:
        self.session = session
        return self

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
        if name in _OUTSIDE_THE_GRAPH:
            raise Untraceable(f"it uses a tensor's {name.strip('_')}")
        operation = (
            name.strip("_").removeprefix("r").removeprefix("true") if name[:2] == "__" else name.rstrip("_")
        )
        if operation in _ARITHMETIC and len(args) == 2 and self._may_vary(*args):
            variable = self.session.script.let(
                f"{self.session.script.constant(_as_tensor)}({args[1].variable})"
            )
            with torch.utils._python_dispatch._disable_current_modes():
                example = _as_tensor(args[1].example)
            args = args[0], self.admit(example, self.session.script.slot(variable, example, args[1].label))
        args, kwargs = map_leaves(_concrete, (tuple(args), kwargs or {}))
        if any(isinstance(leaf, torch.Generator) for leaf in leaves(kwargs)):
            raise Untraceable("it draws from a generator of its own")
        self.session.mark_line()
        if line := self.session.graph.origin:
            torch.fx.traceback.set_stack_trace([f'File "{line.file}", line {line.line}'])
        result = function(*args, **kwargs)
        if name in expansions.NAMES and args and (key := expansions.plain_key(args[0], result)):
            result = args[0][key]
        self._operations += result is None or isinstance(result, torch.Tensor)  # Not a look at a shape.
        if self._operations > MAX_OPERATIONS:
            raise Untraceable(f"it unrolls to more than {MAX_OPERATIONS:,} operations on tensors")
        return result

    @staticmethod
    def _may_vary(tensor: Any, number: Any) -> bool:
        """Whether a float64 tensor of no axes can stand for the number, so that new values need no trace."""
        wide = isinstance(tensor, torch.Tensor) and tensor.dtype in (torch.float32, torch.float64)
        return wide and tensor.dim() > 0 and type(number) is Symbol and isinstance(number.example, float)

    def is_array(self, value: Any) -> bool:
        return type(value) is torch.Tensor or type(value) is torch.nn.Parameter

    def admit(self, array: Any, slot: int) -> torch.Tensor:
        if slot not in self.inputs:
            with torch._C.DisableTorchFunction():
                variable = self.session.script.inputs[slot].variable
                if not _is_strided(array):
                    self.session.script.require(
                        f"not {self.session.script.constant(_is_strided)}({variable})",
                        "the layout of a tensor",
                    )
                    raise Untraceable("it takes a sparse or nested tensor")
                tensor = self.inputs[slot] = self._stand_for(slot, array)
                self._versions |= {} if tensor.is_inference() else {slot: tensor._version}
            self._attributes[slot] = set(vars(self.inputs[slot]))
        return self.inputs[slot]

    def stand_in(self, original: Any) -> Any | None:
        kind = type(original)
        if id(original) in _PURE or kind in _CONSTANT_TYPES or kind in _OPERATOR_TYPES:
            return original
        if original is np.prod or (kind is np.ufunc and getattr(np, original.__name__, None) is original):
            return functools.partial(self._on_numbers, original)
        if original is vars(torch.autograd.Function)["apply"].__func__:
            return _refuse_custom_gradient
        if kind is BuiltinFunctionType:
            spaces = (getattr(torch._C, space) for space in _OP_NAMESPACES)
            is_op = any(getattr(space, original.__name__, None) is original for space in spaces)
        else:
            is_op = kind is FunctionType and original.__module__ in _OP_MODULES
        if is_op:
            return lambda *args, **kwargs: self._call(original, args, kwargs)
        return None

    def _on_numbers(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Models often take NumPy's `sqrt` or `prod` of their sizes."""
        if kwargs or not all(type(leaf) is Symbol or is_immutable(leaf) for leaf in leaves(args)):
            raise Untraceable(f"it calls np.{function.__name__} on more than numbers, beside tensors")
        if function is np.prod:
            return function(*map_leaves(pinned, args))
        return self.session.script.derive(function, *args)

    @staticmethod
    def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Few parameters of PyTorch's parser would hand a Symbol to `__torch_function__`."""
        if function.__name__ not in _ARITHMETIC:
            args, kwargs = map_leaves(_concrete, (args, kwargs))
        return function(*args, **kwargs)

    def is_traced(self, value: Any) -> bool:
        return issubclass(type(value), torch.Tensor)

    def has_written(self) -> bool:
        with torch._C.DisableTorchFunction():
            return bool(self.changed())

    def python_function(self, function: Callable[..., Any], *args: Any) -> NoReturn:
        raise Untraceable("it takes a Python number from a tensor")

    def choose(self, condition: Any, yes: Any, no: Any) -> NoReturn:
        raise Untraceable("it branches on a tensor's data")

    def type_of(self, value: Any) -> type:
        return torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else torch.Tensor

    def rehome(self, result: Any, spec: TensorSpec) -> Any:
        strides = [stride // result.itemsize for stride in spec.layout_at(result.shape).strides]
        if min(strides, default=0) < 0:
            raise LayoutError(f"expected strides of 0 or more for a tensor, found {spec.strides}")
        return result.new_empty_strided(result.shape, strides).copy_(result)

    def finish(self, results: Sequence[Any]) -> list[Output]:
        for slot, tensor in self.inputs.items():
            if any(name[0] != "_" for name in vars(tensor).keys() - self._attributes[slot]):
                raise Untraceable("it sets an attribute of a tensor")
        if not all(map(_is_strided, results)):
            raise Untraceable("it returns a sparse or nested tensor")
        self.results = results
        return [Output(self.session.graph.argument(number)) for number in range(len(results))]

    def close(self) -> None:
        """Nothing here refers to a real tensor."""


def _refuse_custom_gradient(*_: Any, **__: Any) -> NoReturn:
    raise Untraceable("it applies a torch.autograd.Function, which only torch.compile can follow")


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _concrete(value: Any) -> Any:
    if type(value) is Proxy and class_of(value) is np.ndarray:
        raise Untraceable(f"it hands {source_of(value).label}, a NumPy array, to PyTorch; pass a tensor")
    return value.original if type(value) is TypeStandIn else pinned(value)
