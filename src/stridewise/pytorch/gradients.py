"""Makes the autograd functions that AOTAutograd builds take incoming gradients as eager's own do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor

from stridewise.errors import StridewiseError
from stridewise.frontend.torch.unused import CURRENT


@contextlib.contextmanager
def like_eager() -> Iterator[None]:
    """Run AOTAutograd in this. It makes a class for each graph with gradients, and returns only a closure."""
    known = set(torch.autograd.Function.__subclasses__())
    yield
    for function in set(torch.autograd.Function.__subclasses__()) - known:
        if function.__name__ == "CompiledFunction":
            _amend(function)


def _ordinary(grad: Any) -> Any:
    if grad is None:
        return None
    if is_legacy_batchedtensor(grad) or is_batchedtensor(grad):
        raise StridewiseError(
            "expected one gradient for each result of a compiled function, found a batch of them. Leave "
            "vectorize or is_grads_batched out, or call the function uncompiled."
        )
    return grad if grad.layout is torch.strided else grad.to_dense()


def _amend(function: Any) -> None:
    forward, backward = function.forward, function.backward

    def noting_forward(ctx: Any, *inputs: Any) -> Any:
        """Only a hook sees which gradients are missing, before autograd puts zeros in their place."""
        ctx.arrived = arrived = dict[int, bool]()
        ctx.register_prehook(lambda grads: arrived.update((k, x is not None) for k, x in enumerate(grads)))
        return forward(ctx, *inputs)

    def checked_backward(ctx: Any, *args: Any) -> Any:
        if torch.is_grad_enabled():  # AOTAutograd would let a Hessian come out as zeros.
            raise StridewiseError(
                "expected a first derivative, found a backward pass with create_graph=True through a "
                "compiled function. Leave create_graph out, or call the function uncompiled."
            )
        is_boxed = bool(args) and type(args[0]) is list  # From PyTorch 2.13.
        grads = args[0] if is_boxed else list(args)
        grads[:] = map(_ordinary, grads)
        arrived = getattr(ctx, "arrived", {})  # The results that are not differentiable still have None.
        outer, CURRENT.arrived = CURRENT.arrived, tuple([arrived[k] for k in arrived if grads[k] is not None])
        try:
            return backward(ctx, grads) if is_boxed else backward(ctx, *grads)
        finally:
            CURRENT.arrived = outer

    function.backward = staticmethod(checked_backward)
    if len(function.metadata.subclass_tangent_meta) > 1 and function.maybe_subclass_metadata is None:
        function.forward = staticmethod(noting_forward)
