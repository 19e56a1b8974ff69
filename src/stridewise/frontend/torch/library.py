"""Calls to PyTorch between kernels, each a line of generated Python with its constant arguments bound."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

from stridewise.errors import StridewiseError
from stridewise.ir.graph import Callee, Graph, Node
from stridewise.ir.layout import Shape
from stridewise.ir.sizes import is_static

_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
_OTHER_DELIBERATE = (
    "mv addmv addbmm dot vdot _int_mm _addmm_activation _trilinear _euclidean_dist sort topk kthvalue "
    "cholesky cholesky_solve cholesky_inverse triangular_solve geqrf ormqr lu_unpack bernoulli "
    "_local_scalar_dense sym_size sym_stride sym_numel sym_storage_offset _assert_scalar _assert_async "
    "_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size"
)
_DELIBERATE_NAMES = _PRODUCTS | frozenset(_OTHER_DELIBERATE.split())
_DELIBERATE_PARTS = ("convolution", "conv_", "attention", "fft", "linalg_", "mkldnn", "_transformer_encoder")
# AOTAutograd's wrappers, and which argument is the op. On a GPU, checkpointed attention counts as random.
_WRAPPERS = {"with_effects": 1, "graphsafe_run_with_rng_state": 0}


@functools.cache
def is_deliberate(target: Any) -> bool:
    """Whether PyTorch is the right tool, or the call does no work on elements, so that it is no fallback."""
    if not isinstance(target, OpOverload):
        return not isinstance(target, torch._ops.OperatorBase)
    name = target._opname
    if target.namespace != "aten" or name in ("linalg_vector_norm", "linalg_cross"):
        return False
    return target.is_view or name in _DELIBERATE_NAMES or any(part in name for part in _DELIBERATE_PARTS)


def keeps_its_layout(target: Any) -> bool:
    """Whether an op's result is sure to be laid out as PyTorch's shape inference says."""
    return isinstance(target, OpOverload) and target.namespace == "aten" and target._opname in _PRODUCTS


@functools.cache
def may_alias(target: Any) -> bool:
    """Whether a call may change an operand, or return a view of one."""
    if not isinstance(target, OpOverload):
        return True
    hidden = target._opname.startswith(("_unsafe_view", "unsafe_"))
    return hidden or any(argument.alias_info for argument in target._schema.arguments)


@functools.cache
def is_impure(target: Any) -> bool:
    if not isinstance(target, OpOverload):
        return isinstance(target, torch._ops.OperatorBase)
    silent = not target._schema.returns or target._schema.is_mutable
    return silent or target.namespace != "aten" or torch.Tag.nondeterministic_seeded in target.tags


@dataclass(frozen=True, eq=False, kw_only=True)
class TorchCallee(Callee):
    """With what `call` made it from, for a saved program to make it again."""

    call: tuple[Any, Sequence[Any], dict[str, Any] | None, int | None]
    operands: list[Node]


def call(
    graph: Graph,
    target: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any] | None = None,
    results: int | None = None,
    impure: bool = False,
    deliberate: bool = False,
    why: str = "",
) -> list[Node]:
    """Call `target` on arguments that hold memory nodes, Sizes and constants.

    It returns a sequence of as many `results`; or by default, one object.
    """
    operands: dict[Node, str] = {}
    constants = [target._op if type(target) is OpOverload else target]

    def spell(value: Any) -> str:
        if type(value) in (list, tuple):
            items = "".join([f"{spell(item)}, " for item in value])
            return f"[{items}]" if type(value) is list else f"({items})"
        if type(value) is dict:
            return "{" + "".join(f"{spell(key)}: {spell(item)}, " for key, item in value.items()) + "}"
        if type(value) is Node or not is_static(value):
            return operands.setdefault(
                value if type(value) is Node else graph.size(value), f"a{len(operands)}"
            )
        if type(value) is int:
            return repr(value)
        constants.append(value)
        return f"c{len(constants) - 1}"

    spelled = [*map(spell, args), *([f"**{spell(kwargs)}"] if kwargs else [])]
    body = f"c0({', '.join(spelled)}){',' * (results is None)}"
    bound = ", ".join(f"c{number}" for number in range(len(constants)))
    function = _evaluate(f"lambda {bound}: lambda {', '.join(operands.values())}: ({body})")(*constants)
    name = str(target) if isinstance(target, OpOverload) else getattr(target, "__name__", repr(target))
    deliberate |= is_deliberate(args[_WRAPPERS[name]] if name in _WRAPPERS else target)
    callee = TorchCallee(
        name, function, deliberate, why, call=(target, args, kwargs, results), operands=[*operands]
    )
    return graph.call(callee, list(operands), 1 if results is None else results, impure or is_impure(target))


@functools.lru_cache(maxsize=1024)
def _evaluate(source: str) -> Callable[..., Callable[..., Any]]:
    factory: Callable[..., Callable[..., Any]] = eval(source)
    return factory


def conform(tensor: torch.Tensor, dtype: torch.dtype, shape: Shape, strides: Shape) -> torch.Tensor:
    """The tensor, or if need be a copy of it, in the layout that the kernels which read it expect."""
    if tensor.shape != shape:
        raise StridewiseError(
            f"expected a tensor of shape {shape}, as PyTorch's shape inference says, found "
            f"{tuple(tensor.shape)}. If a custom op made it, correct that op's fake implementation."
        )
    found = tensor.stride()
    laid_out = found == strides or all(n < 2 or a == b for n, a, b in zip(shape, found, strides, strict=True))
    if laid_out and tensor.dtype is dtype and not tensor.is_neg() and not tensor._is_zerotensor():
        return tensor
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct] = tensor.detach()[distinct]
    return copy


def conform_all(*expectations: tuple[Any, ...]) -> list[torch.Tensor]:
    """Each has a device before the arguments of `conform`. To autograd, None is a gradient of zeros."""
    return [
        conform(torch.zeros(shape, dtype=dtype, device=device) if x is None else x, dtype, shape, strides)
        for device, x, dtype, shape, strides in expectations
    ]


def upload(scalar: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A fill carries the number in its launch, where a copy from the host would wait for the stream."""
    return torch.full((), scalar.item(), dtype=scalar.dtype, device=device)
