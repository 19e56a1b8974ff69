"""What the script that an internal compiler error saves calls. Each function compiles, and runs nothing."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from stridewise import targets
from stridewise.codegen import machine
from stridewise.frontend.products import Products
from stridewise.ir.encoding import Decoder
from stridewise.pipeline import plan_graph
from stridewise.runtime.arrays import NDARRAYS, Arrays
from stridewise.runtime.kernels import llvm_text
from stridewise.runtime.placement import Placement
from stridewise.schedule.launch import Launch


def graph(data: Any, symbols: Any, target: str | dict[str, Any], tma: str, on_tensors: bool) -> None:
    """Every pass from fusion on. Programs for a GPU are linked for the emulator, so no device is needed."""
    decoder = Decoder()
    decoder.symbols(symbols)
    hardware = targets.lookup(target) if isinstance(target, str) else targets.Target(**target)
    placement = Placement(hardware, _tensors() if on_tensors else NDARRAYS, emulate=bool(hardware.gpu))
    compilation = plan_graph(*decoder.graph(data), placement, tma)
    for step in compilation.steps:
        for launch in filter(None, (step, step.fallback)) if isinstance(step, Launch) else ():
            machine.assembly(llvm_text({"kernel": launch.schedule}, hardware), hardware)
    if hardware.gpu or hardware.triple == targets.lookup("cpu").triple:
        slots = [node.attr for node in compilation.graph.nodes if node.op in ("argument", "scalar")]
        inputs = max([*slots, *(slot for _, slot, _ in symbols["inputs"])], default=0) + 1
        placement.linker(compilation.graph).link(compilation.steps, compilation.outputs, inputs, False)


def listing(data: bytes, inputs: Sequence[Any], products: dict[str, Any]) -> None:
    """The rules for PyTorch's ops. A tensor is given as its dtype, shape, strides and offset."""
    import torch

    from stridewise.frontend.torch import import_listing

    def example(dtype: str, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        span = offset + sum(n * stride for n, stride in zip(shape, strides, strict=True)) + 1
        return torch.empty(span, dtype=getattr(torch, dtype)).as_strided(shape, strides, offset)

    examples = [example(*x) if isinstance(x, tuple) else x for x in inputs]
    import_listing(pickle.loads(data), examples, Products(**products))


def _tensors() -> Arrays:
    import torch

    from stridewise.runtime.tensors import tensors_on

    return tensors_on(torch.device("cpu"))
