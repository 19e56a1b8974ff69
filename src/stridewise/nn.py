"""The neural-network functions that NumPy lacks, for arrays and tensors, inside `jit` or called plainly.

Each function's body is its meaning in PyTorch, and is what runs on tensors, so gradients flow. On arrays,
the rule of the same name in `frontend.numpy.layers` is traced instead.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec

import numpy as np

from stridewise.dispatch.jitted import Jitted
from stridewise.errors import StridewiseError
from stridewise.explanation.parts import name_of
from stridewise.frontend.capture.session import Refusal
from stridewise.frontend.numpy import layers
from stridewise.frontend.numpy.trace import Trace, rule
from stridewise.options import Options

__all__ = [
    "attention",
    "batch_norm",
    "cross_entropy",
    "elu",
    "erf",
    "gelu",
    "layer_norm",
    "log_softmax",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]

_P = ParamSpec("_P")


class _CompiledOnly(Jitted[..., Any]):
    """A function of arrays that has no plain form to fall back on."""

    def fall_back(self, reason: str) -> NoReturn:
        raise StridewiseError(
            f"{name_of(self.function)} can't take these arguments ({reason}). Pass arrays of floats or "
            "integers, and a single int for an axis."
        ) from None


def _layer(on_tensors: Callable[_P, Any]) -> Callable[_P, Any]:
    signature, on_tracers = inspect.signature(on_tensors), getattr(layers, on_tensors.__name__)
    first = next(iter(signature.parameters))

    @functools.wraps(on_tensors)
    def function(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        if hasattr(args[0] if args else kwargs.get(first), "__torch_function__"):
            return on_tensors(*args, **kwargs)
        with np.errstate(all="ignore"):  # Under "raise", `jit` would not compile.
            return on_arrays(*map(_plain, args), **{name: _plain(value) for name, value in kwargs.items()})

    @functools.wraps(on_tensors)
    def compiled_only(*args: Any, **kwargs: Any) -> NoReturn:
        """`jit` runs a function plainly to have it raise its own error, which here only a trace knows."""
        try:
            effects = on_arrays.compile(args, kwargs).graph.effects
        except Refusal as refusal:
            raise refusal.error() from None
        error, message = next(node.attr for node in effects if node.op == "check")
        raise error(message)

    @rule(function, compiled_only, maker=True)
    def traced(trace: Trace, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return on_tracers(trace, *bound.args)

    on_arrays = _CompiledOnly(compiled_only, Options(strict=True))
    return function


def _plain(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, (list, tuple, np.ndarray)) else value


def _functional() -> Any:
    import torch

    return torch.nn.functional


@_layer
def erf(x: Any) -> Any:
    """The error function."""
    return x.erf()


@_layer
def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return x.sigmoid()


@_layer
def gelu(x: Any, approximate: str = "none") -> Any:
    """`x` times the normal distribution function of `x`; or with "tanh", GPT-2's approximation of that."""
    return _functional().gelu(x, approximate=approximate)


@_layer
def silu(x: Any) -> Any:
    """`x * sigmoid(x)`."""
    return _functional().silu(x)


@_layer
def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """`log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x` is above the threshold."""
    return _functional().softplus(x, beta, threshold)


@_layer
def elu(x: Any, alpha: float = 1.0) -> Any:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _functional().elu(x, alpha)


@_layer
def softmax(x: Any, axis: int = -1) -> Any:
    """`exp(x)`, scaled to sum to 1 along an axis, without overflow."""
    return x.softmax(axis)


@_layer
def log_softmax(x: Any, axis: int = -1) -> Any:
    """The logarithm of `softmax`, without underflow."""
    return x.log_softmax(axis)


@_layer
def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """Bring the last axis, or as many axes as `weight` has, to mean 0 and variance 1; scale, and shift."""
    return _functional().layer_norm(x, x.shape[-1:] if weight is None else weight.shape, weight, bias, eps)


@_layer
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-5) -> Any:
    """Bring the last axis, or as many axes as `weight` has, to a mean square of 1; then scale."""
    return _functional().rms_norm(x, x.shape[-1:] if weight is None else weight.shape, weight, eps)


@_layer
def batch_norm(
    x: Any, mean: Any = None, variance: Any = None, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    """Normalise each channel (axis 1) by the given statistics, or by the batch's own; scale, and shift."""
    return _functional().batch_norm(x, mean, variance, weight, bias, training=mean is None, eps=eps)


@_layer
def cross_entropy(logits: Any, target: Any, reduction: str = "mean") -> Any:
    """Minus the log-probability of each target class, with classes on the last axis of the logits.

    `reduction` is "mean", "sum" or "none". A class that is out of range raises IndexError.
    """
    classes_second = logits.movedim(-1, 1) if logits.ndim > 2 else logits
    return _functional().cross_entropy(classes_second, target, reduction=reduction, ignore_index=-(2**63))


@_layer
def attention(
    query: Any, key: Any, value: Any, mask: Any = None, causal: bool = False, scale: float | None = None
) -> Any:
    """`softmax(query @ key.mT * scale) @ value`. The default scale is one over the root of the query's width.

    A boolean mask is true where a query may see a key, and any other is added to the scores. If `causal`,
    query i sees only keys 0 to i. A query that sees no key gives zeros. Heads are the third axis from the
    end; where keys and values have fewer, each serves a run of the query's.
    """
    if causal and mask is not None:
        visible = mask.new_ones(query.shape[-2], key.shape[-2]).tril().bool()
        mask, causal = mask.where(visible, -float("inf") if mask.is_floating_point() else False), False
    have_heads = min(query.ndim, key.ndim, value.ndim) > 2
    grouped = have_heads and any(1 < x.shape[-3] < query.shape[-3] for x in (key, value))
    return _functional().scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped
    )
