"""The graphs of Dynamo's that run eagerly, since AOTAutograd can't give their answer."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stridewise.errors import FallbackWarning, StridewiseError
from stridewise.options import Options


def obstacle(module: fx.GraphModule) -> str:
    """Why the graph must, if it must. Dynamo's guards see to it that this holds for every call."""
    if TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    if forward_ad._current_level >= 0:
        return "a graph is called under forward-mode AD"
    fakes = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    return "a graph changes an expanded argument" if any(map(_is_expanded_and_changed, fakes)) else ""


def _is_expanded_and_changed(x: Any) -> bool:
    if not torch.is_tensor(x) or x.layout is not torch.strided or x.is_inference() or not x._version:
        return False
    return any(
        statically_known_true(stride == 0) and statically_known_true(extent > 1)
        for extent, stride in zip(x.shape, x.stride(), strict=True)
    )


def uncompiled(module: fx.GraphModule, problem: str, options: Options) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        if options.strict:
            raise StridewiseError(
                f"{problem}, which strict=True can't follow. Leave strict out to run it eagerly."
            )
        warnings.warn(f"{problem}, so this call runs uncompiled", FallbackWarning, stacklevel=1)
        return module(*inputs)

    return run
