"""Rules for pointwise ops: a formula on Terms for each, and eager's promotion of the operands."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from stridewise.frontend import composites, layers
from stridewise.frontend.composites import Term
from stridewise.frontend.torch.listing import DTYPES
from stridewise.frontend.torch.rules import Site, Unsupported, require_fits, rule, wide
from stridewise.frontend.torch.values import Tensor
from stridewise.ir.dtypes import BOOL, F32, F64, I64, DType
from stridewise.ir.graph import Failure

Formula = Callable[..., Term]
_DIVISION_BY_ZERO = Failure(RuntimeError, "ZeroDivisionError")
_RANK = {"b": 0, "u": 1, "i": 1, "f": 2}


def _overloads(names: str, overloads: str) -> str:
    return " ".join(f"{name}.{overload}" for name in names.split() for overload in overloads.split())


def _binary(names: str) -> str:
    return _overloads(names, "Tensor Scalar Scalar_Tensor Scalar_Self Scalar_Other Tensor_Scalar")


def pointwise(names: str, rounded: bool = False) -> Callable[[Formula], Formula]:
    """Register a formula whose tensors and numbers all arrive as Terms in the result's arithmetic type.

    With `rounded` they first take the result's own dtype, as eager's do where the op is a step function.
    """

    def register(formula: Formula) -> Formula:
        def lower(site: Site, *args: Any) -> Term:
            dtype = site.dtype if rounded else wide(site.dtype)
            lifted = (
                x if x is None or type(x) is str else site.term(x, dtype).cast(wide(dtype)) for x in args
            )
            return formula(*lifted)

        rule(names, numbers=True)(lower)
        return formula

    return register


def _primitive(name: str) -> Formula:
    return lambda x, *others: x.apply(name, *others)


def _composite(composite: Callable[..., Any]) -> Formula:
    return lambda x, *others: x.through(composite, *others)


def _whole(name: str) -> Formula:
    return lambda x: x.apply(name) if x.dtype.is_float else x


# Arithmetic


def _times(a: Term, b: Term) -> Term:
    return a if b.known == 1 else a & b if a.dtype is BOOL else a * b


@pointwise(_binary("add"))
def add(a: Term, b: Term, alpha: Term) -> Term:
    return a | b & alpha if a.dtype is BOOL else a + _times(b, alpha)


def _divisor(b: Term) -> Term:
    if not b.dtype.is_float:
        b.graph.check(b.differs(0).node, _DIVISION_BY_ZERO)
    return b


@pointwise("div.Tensor_mode div.Scalar_mode", rounded=True)
@pointwise("div.Tensor div.Scalar true_divide.Tensor")
def divide(a: Term, b: Term, mode: str | None = None) -> Term:
    if mode == "floor":
        return a.apply("floordiv", _divisor(b))
    if mode == "trunc" and not a.dtype.is_float:
        return (a - a.apply("fmod", _divisor(b))).apply("floordiv", b)
    return (a / b).apply("trunc") if mode else a / b


@pointwise("pow.Tensor_Tensor pow.Scalar")
def power(base: Term, exponent: Term) -> Term:
    if base.dtype is BOOL:
        raise Unsupported
    return base.through(composites.power, exponent)


@pointwise("pow.Tensor_Scalar")
def scalar_power(base: Term, exponent: Term) -> Term:
    """Eager takes these as square roots, which differ from `pow` at -0.0 and -inf."""
    if exponent.known in (0.5, -0.5):
        return base.apply("sqrt") if exponent.known == 0.5 else 1 / base.apply("sqrt")
    return power(base, exponent)


@rule("clamp clamp.Tensor hardtanh", numbers=True)
def clamp(site: Site, x: Tensor, low: Any, high: Any) -> Term:
    value = site.term(x)
    for name, limit in (("max", low), ("min", high)):
        if limit is not None:
            require_fits(limit, site.dtype)
            value = value.apply(name, site.term(limit))
    return value


rule("clamp_min clamp_min.Tensor", numbers=True)(lambda site, x, low: clamp(site, x, low, None))
rule("clamp_max clamp_max.Tensor", numbers=True)(lambda site, x, high: clamp(site, x, None, high))


@pointwise("lerp.Tensor lerp.Scalar")
def lerp(start: Term, end: Term, weight: Term) -> Term:
    far = abs(weight) >= 0.5  # Step from the nearer end, so that both are hit exactly.
    return start.replace(far, end) + weight.replace(far, weight - 1) * (end - start)


@pointwise("round.decimals")
def round_decimals(x: Term, decimals: Term) -> Term:
    if decimals.known is None:
        raise Unsupported
    return composites.round_decimals(x, decimals.known)


@pointwise("elu_backward")
def elu_backward(grad: Term, alpha: Term, scale: Term, input_scale: Term, is_result: Term, x: Term) -> Term:
    """A NaN gives NaN, as in eager's vector loop. Its scalar tail and its decomposition drop it."""
    floor, inner = _times(alpha, scale), _times(grad, input_scale)
    below = (
        inner * (x + floor) if is_result.known else _times(inner, floor) * _times(x, input_scale).apply("exp")
    )
    return below.replace(x > 0, _times(grad, scale))


@rule("log_sigmoid_forward")
def log_sigmoid(site: Site, x: Tensor) -> tuple[Term, Term | None]:
    """Only a CPU saves the second result for the backward pass. On a GPU it is empty."""
    decay = (-abs(site.term(x))).apply("exp")
    return site.term(x).apply("min", 0) - decay.apply("log1p"), decay if site.device.type == "cpu" else None


@rule("nan_to_num")
def nan_to_num(site: Site, x: Tensor, nan: Any, high: Any, low: Any) -> Term:
    value = Term(site.graph, x.node)
    if not x.dtype.is_float:
        return value
    limit = torch.finfo(getattr(torch, x.dtype.name)).max
    finite = value.replace(value.differs(value), nan or 0)
    finite = finite.replace(value.equals(math.inf), limit if high is None else high)
    return finite.replace(value.equals(-math.inf), -limit if low is None else low)


_SAME_NAME = (
    "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
_FORMULAS: dict[str, Formula] = {
    **{name: _primitive(name) for name in f"{_SAME_NAME} erf erfc atan2 hypot neg gcd".split()},
    **{_binary(f"bitwise_{name} __{name}__"): _primitive(name) for name in ("and", "or", "xor")},
    **{name: _composite(getattr(composites, name)) for name in ("sigmoid", "logaddexp", "logaddexp2", "lcm")},
    "abs": abs,
    "bitwise_not": operator.invert,
    _binary("bitwise_left_shift __lshift__"): _primitive("shl"),
    _binary("bitwise_right_shift __rshift__"): _primitive("shr"),
    _binary("sub"): lambda a, b, alpha: a - _times(b, alpha),
    _binary("rsub"): lambda a, b, alpha: b - _times(a, alpha),
    _binary("mul"): _times,
    _binary("copysign"): _primitive("copysign"),
    "maximum max.other": _primitive("max"),
    "minimum min.other": _primitive("min"),
    "fmax": _composite(composites.fmax),
    "fmin": _composite(composites.fmin),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "sign sgn": lambda x: x if x.dtype is BOOL else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype),
    "addcmul": lambda x, a, b, value: x + _times(a, value) * b,
    "addcdiv": lambda x, a, b, value: x + _times(a, value) / b,
    # Activations, and their gradients
    "relu": lambda x: x.apply("max", 0),
    "leaky_relu": lambda x, slope: (x * slope).replace(x > 0, x),
    "gelu": lambda x, form: layers.gelu(x, form == "tanh"),
    "silu": layers.silu,
    "softplus": layers.softplus,
    "elu": lambda x, alpha, scale, input_scale: _times(layers.elu(x, alpha, input_scale), scale),
    "gelu_backward": lambda grad, x, form: grad * layers.gelu_slope(x, form == "tanh"),
    "silu_backward": lambda grad, x: grad * layers.silu_slope(x),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "threshold_backward": lambda grad, x, threshold: grad.replace(x <= threshold, 0),
    "native_dropout_backward": lambda grad, mask, scale: grad * mask * scale,
}
_STEP_FORMULAS: dict[str, Formula] = {
    **{name: _whole(name) for name in ("floor", "ceil", "trunc")},
    "round": _whole("rint"),
    "frac": lambda x: x - x.apply("trunc"),
    "floor_divide floor_divide.Scalar": lambda a, b: divide(a, b, "floor"),
    _binary("remainder"): lambda a, b: a.apply("mod", _divisor(b)),
    _binary("fmod"): lambda a, b: a.apply("fmod", _divisor(b)),
}
for _table, _rounded in ((_FORMULAS, False), (_STEP_FORMULAS, True)):
    for _names, _formula in _table.items():
        pointwise(_names, _rounded)(_formula)

rule("nextafter")(lambda site, a, b: site.term(a, site.dtype).apply("nextafter", site.term(b, site.dtype)))


# Comparisons and choices


def common_dtype(*operands: Any) -> DType:
    """`torch.result_type`. A tensor with no axes, or a number, counts only if its kind is higher."""
    tiers: list[list[DType]] = [[], [], []]
    for x in operands:
        if type(x) is Tensor:
            tiers[0 if x.ndim else 1].append(x.dtype)
        else:
            default = F64 if torch.get_default_dtype() is torch.float64 else F32
            tiers[2].append(BOOL if type(x) is bool else default if type(x) is float else I64)
    promoted = (functools.reduce(_promote, tier) for tier in tiers if tier)
    return functools.reduce(lambda a, b: _promote(a, b) if _RANK[b.kind] > _RANK[a.kind] else a, promoted)


def _promote(a: DType, b: DType) -> DType:
    return a if a is b else DTYPES[torch.promote_types(getattr(torch, a.name), getattr(torch, b.name))]


def _exact(site: Site, value: Any, dtype: DType) -> Term:
    """An operand that has been rounded to its own dtype, and then to `dtype`."""
    if type(value) is Tensor:
        return Term(site.graph, site.graph.broadcast(site.graph.cast(value.node, dtype), site.shape))
    return site.term(value, dtype)


def _compare(compare: Formula, site: Site, a: Any, b: Any) -> Term:
    dtype = common_dtype(a, b)
    return compare(_exact(site, a, dtype), _exact(site, b, dtype))


def _test(predicate: Formula, dtype: DType | None, site: Site, *operands: Tensor) -> Term:
    return predicate(*(_exact(site, x, dtype or x.dtype) for x in operands))


_COMPARISONS: dict[str, Formula] = {
    "eq": Term.equals,
    "ne": Term.differs,
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}
_PREDICATES: dict[str, Formula] = {
    "isnan": _composite(composites.is_nan),
    "isinf": _composite(composites.is_infinite),
    "signbit": lambda x: x.through(composites.sign_bit) if x.dtype.is_float else x < 0,
}
for _name, _formula in _COMPARISONS.items():
    rule(_binary(_name), numbers=True)(functools.partial(_compare, _formula))
for _name, _formula in _PREDICATES.items():
    rule(_name)(functools.partial(_test, _formula, None))
for _name in ("and", "or", "xor", "not"):
    rule(f"logical_{_name}")(functools.partial(_test, _primitive(_name), BOOL))


@rule("where.self", numbers=True)
def where(site: Site, condition: Tensor, yes: Any, no: Any) -> Term:
    unrounded = any(type(x) is Tensor and x.carried.dtype is not x.dtype for x in (yes, no))
    dtype = wide(site.dtype) if unrounded else site.dtype
    choices = (site.term(x, dtype if type(x) is Tensor else site.dtype).cast(dtype) for x in (yes, no))
    return site.term(condition, BOOL).apply("select", *choices)


@rule("masked_fill.Scalar masked_fill.Tensor", numbers=True)
def masked_fill(site: Site, x: Tensor, mask: Tensor, value: Any) -> Term:
    require_fits(value, x.dtype)
    return where(site, mask, value, x)
