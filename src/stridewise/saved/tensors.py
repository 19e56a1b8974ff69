"""PyTorch's values as plain data: captured tensors, and its calls between kernels."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._ops import OpOverload

from stridewise.errors import DeviceError
from stridewise.frontend.numpy.calls import Slot
from stridewise.frontend.torch import importer, library, random
from stridewise.frontend.torch.listing import map_nested
from stridewise.frontend.torch.record import constant
from stridewise.ir.encoding import Unencodable
from stridewise.ir.graph import Callee, Graph, Node
from stridewise.pytorch import hosting, tracing
from stridewise.saved import names, values

IGNORED_GUARDS = frozenset(
    {
        "PyTorch's modes",
        "PyTorch's global state",
        "the layout of a tensor",
        "what tensors share",
        "what tensors overlap",
    }
)
"""A loaded program checks layouts and overlap by itself, and runs as it was traced whatever the modes."""

_OURS: dict[str, Any] = {
    "conform": library.conform,
    "conform_all": library.conform_all,
    "upload": library.upload,
    "constant": constant,
    "seed": random._seed,
    "number": importer._number_as_tensor,
    "float64 scalar": tracing._as_tensor,
}
_OPTIONS = (torch.dtype, torch.layout, torch.memory_format)


def _is_listed(op: Any) -> bool:
    """ATen's deliberate calls: products, convolution, attention, sort, FFT, linalg, and views."""
    return type(op) is OpOverload and op.namespace == "aten" and library.is_deliberate(op)


class Encoder(values.Encoder):
    def can_call(self, callee: Callee) -> bool:
        target = callee.call[0] if isinstance(callee, library.TorchCallee) else None
        return (
            _is_listed(target)
            or target in _OURS.values()
            or (callable(target) and bool(names.name_of(target)))
        )

    def call(self, call: Node) -> dict[str, Any]:
        if not self.can_call(call.attr):
            raise Unencodable(call.attr.name)
        described = map_nested(
            lambda x: Slot(call.attr.operands.index(x)) if type(x) is Node else x, call.attr.call
        )
        return {"torch": self.value(described)}

    def other(self, value: Any) -> Any:
        if ours := [name for name, function in _OURS.items() if function is value]:
            return {"helper": ours[0]}
        if _is_listed(value):
            return {"aten": value.__name__.split(".")}
        if isinstance(value, _OPTIONS):
            return {"option": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, torch.Size):
            return {"extents": list(value)}
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided:
            return {
                "tensor": [self.array(hosting.to_numpy(value)), self.value(value.dtype), str(value.device)]
            }
        return super().other(value)


class Decoder(values.Decoder):
    def callee(self, data: dict[str, Any]) -> Callee:
        graph, (target, args, kwargs, results) = Graph(), self.value(data["torch"])
        args, kwargs = map_nested(
            lambda x: graph.argument(x.number) if type(x) is Slot else x, (args, kwargs)
        )
        library.call(
            graph, target, args, kwargs, results, deliberate=bool(data["deliberate"]), why=str(data["why"])
        )
        return graph.effects[0].attr  # type: ignore[no-any-return]

    def other(self, tag: str, body: Any) -> Any:
        match tag:
            case "helper":
                return _OURS[body]
            case "aten" if _is_listed(op := operator.attrgetter(".".join(body[:2]))(torch.ops.aten)):
                return op
            case "option" if isinstance(option := vars(torch)[body], _OPTIONS):
                return option
            case "device":
                return torch.device(body)
            case "extents":
                return torch.Size(body)
            case "tensor":
                return self._tensor(body)
        return super().other(tag, body)

    def _tensor(self, body: Any) -> torch.Tensor:
        (layout, member), dtype, device = self.value(body)
        return hosting.from_numpy(self.array(layout, member), dtype, require_device(device))


def require_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type != "cpu" and (device.index or 0) >= torch.cuda.device_count():
        raise DeviceError(
            f"expected the device {device}, whose tensors the program was compiled for, found none"
        )
    return device
