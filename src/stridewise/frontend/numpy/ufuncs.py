"""Ufuncs: the primitives behind each, and the promotion, broadcasting, `out` and `where` that all share."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy._core import umath

from stridewise.errors import Untraceable
from stridewise.frontend import composites
from stridewise.frontend.capture.script import Symbol, is_size
from stridewise.frontend.composites import Term
from stridewise.frontend.numpy import geometry
from stridewise.frontend.numpy.geometry import Order, Unsupported, element_type, memoised
from stridewise.frontend.numpy.numbers import WEAK, PythonNumber, fits, promotes_as
from stridewise.frontend.numpy.operands import (
    asarray,
    destination,
    fitted,
    mask_of,
    node_of,
    operand,
)
from stridewise.frontend.numpy.operators import COMPARISONS
from stridewise.frontend.numpy.trace import RULES, Trace, rule
from stridewise.frontend.numpy.tracer import Array, Tracer
from stridewise.ir import sizes
from stridewise.ir.dtypes import BF16, BOOL, DType
from stridewise.ir.graph import Failure, Graph, Node
from stridewise.ir.layout import Shape

Builder = Callable[..., Any]  # From a graph and nodes of the loop's dtypes, to a node or a tuple of them.


def _primitive(name: str, on_bools: str | None = None) -> Builder:
    return lambda graph, *xs: graph.apply(on_bools if on_bools and xs[0].dtype is BOOL else name, *xs)


def _logical(name: str) -> Builder:
    return lambda graph, *xs: graph.apply(name, *(graph.cast(x, BOOL) for x in xs))


def _rounding(name: str) -> Builder:
    return lambda graph, x: graph.apply(name, x) if x.dtype.is_float else x


def _comparison(name: str, swapped: bool = False) -> Builder:
    return lambda graph, *xs: composites.compare(graph, name, *(xs[::-1] if swapped else xs))


def _on_floats(for_floats: Builder, otherwise: str) -> Builder:
    return lambda graph, *xs: for_floats(graph, *xs) if xs[0].dtype.is_float else graph.apply(otherwise, *xs)


def _sign(graph: Graph, x: Node) -> Any:
    sign = composites.sign(graph, x)
    return graph.apply("copysign", sign, x) if x.dtype is BF16 else sign  # ml_dtypes keeps a zero's sign.


def _power(graph: Graph, base: Node, exponent: Node) -> Node:
    if base.dtype.kind == "i":
        failure = Failure(ValueError, "Integers to negative integer powers are not allowed.")
        graph.check((Term(graph, exponent) >= 0).node, failure)
    return composites.power(graph, base, exponent)  # type: ignore[no-any-return]


def _power_of_one_exponent(graph: Graph, base: Node, exponent: Node) -> Node:
    if not base.dtype.is_float or not _loop_takes_root(base.dtype):
        return _power(graph, base, exponent)
    is_half = Term(graph, exponent).equals(0.5).node
    return graph.apply("select", is_half, graph.apply("sqrt", base), _power(graph, base, exponent))


def _is_one_exponent(exponent: Any, shape: Shape) -> bool:
    """Whether NumPy's loop steps through this operand by a stride of 0."""
    if type(exponent) is not Array or not exponent.ndim:
        return True
    return not any(geometry.significant_strides(exponent.alias)) and math.prod(shape) > 1


@memoised
def _loop_takes_root(dtype: DType) -> bool:
    """Some loops turn a lone exponent of 0.5 into `sqrt`, which differs from `pow` at -0 and -inf."""
    return bool(np.signbit(np.power(np.full(2, -0.0, dtype.numpy), 0.5))[0])


_NAMESAKES = (
    "sqrt rint copysign fmod gcd nextafter hypot cbrt exp exp2 expm1 log log2 log10 log1p "
    "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
)
BUILDERS: dict[np.ufunc, Builder] = {
    **{getattr(np, name): _primitive(name) for name in _NAMESAKES.split()},
    **{getattr(np, name): _rounding(name) for name in ("floor", "ceil", "trunc")},
    **{getattr(np, f"logical_{name}"): _logical(name) for name in ("and", "or", "xor", "not")},
    **{getattr(np, f"bitwise_{name}"): _primitive(name) for name in ("and", "or", "xor", "not")},
    **{COMPARISONS[name]: _comparison(name) for name in ("lt", "le", "eq", "ne")},
    np.greater: _comparison("lt", swapped=True),
    np.greater_equal: _comparison("le", swapped=True),
    np.add: _primitive("add", on_bools="or"),
    np.subtract: _primitive("sub"),
    np.multiply: _primitive("mul", on_bools="and"),
    np.divide: _primitive("div"),
    np.floor_divide: _primitive("floordiv"),
    np.remainder: _primitive("mod"),
    np.negative: _primitive("neg"),
    np.minimum: _primitive("min"),
    np.maximum: _primitive("max"),
    np.left_shift: _primitive("shl"),
    np.right_shift: _primitive("shr"),
    np.positive: lambda graph, x: x,
    np.conjugate: lambda graph, x: x,
    np.square: lambda graph, x: graph.apply("mul", x, x),
    np.fmin: _on_floats(composites.fmin, "min"),
    np.fmax: _on_floats(composites.fmax, "max"),
    np.power: _power,
    np.float_power: composites.power,
    np.absolute: composites.absolute,
    np.fabs: composites.absolute,
    np.reciprocal: composites.reciprocal,
    np.sign: _sign,
    np.signbit: composites.sign_bit,
    np.heaviside: composites.heaviside,
    np.isnan: composites.is_nan,
    np.isinf: composites.is_infinite,
    np.isfinite: composites.is_finite,
    np.logaddexp: composites.logaddexp,
    np.logaddexp2: composites.logaddexp2,
    np.deg2rad: composites.radians,
    np.radians: composites.radians,
    np.rad2deg: composites.degrees,
    np.degrees: composites.degrees,
    np.divmod: composites.quotient_and_remainder,
    np.modf: composites.fraction_and_whole,
    np.frexp: composites.mantissa_and_exponent,
    np.ldexp: composites.scale_by_power_of_two,
    np.spacing: composites.spacing,
    np.lcm: composites.lcm,
    np.bitwise_count: composites.count_bits,
    umath.clip: composites.clip,  # type: ignore[attr-defined]
}


@memoised
def loop_types(ufunc: np.ufunc, given: tuple[Any, ...], dtype: Any, casting: Any) -> tuple[DType, ...]:
    """The dtypes that a ufunc computes in, inputs and then outputs."""
    forced: dict[str, Any] = (
        {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype,) * ufunc.nout}
    )
    return tuple(map(element_type, ufunc.resolve_dtypes(given, casting=casting, **forced)))


def iteration(operands: Sequence[Any], order: Any = None) -> tuple[Shape, Order | None]:
    """The shape and order of a pointwise result."""
    aliases = [x.alias for x in operands if type(x) is Array]
    shape, natural = geometry.broadcast(*aliases)
    letter = geometry.order_letter(order, "K")
    if letter == "K":
        return shape, natural
    columns = [geometry.is_contiguous(x, geometry.fortran_order(len(x.shape))) for x in aliases]
    fortran = letter == "F" or (letter == "A" and all(columns))
    return shape, geometry.fortran_order(len(shape)) if fortran else None


def apply_ufunc(
    ufunc: np.ufunc,
    build: Builder,
    trace: Trace,
    /,
    *args: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    order: Any = None,
    subok: bool = True,
    short_cuts: bool = True,
    **others: Any,
) -> Any:
    if others or len(args) < ufunc.nin or (out is not None and len(args) > ufunc.nin):
        raise Unsupported(f"it calls {ufunc.__name__} with unusual arguments")
    inputs = [operand(trace, x) for x in args[: ufunc.nin]]
    given = args[ufunc.nin :] or (() if out is None or out is ... else out if type(out) is tuple else (out,))
    outs = [x if x is None else destination(x) for x in given] + [None] * (ufunc.nout - len(given))
    if ufunc in _COMPARISONS:
        inputs = _comparable(trace, inputs)
    elif ufunc is np.power:
        inputs[1] = _pinned_if_cheap(trace, inputs[1])
    types = (*map(promotes_as, inputs), *(x if x is None else x.dtype for x in outs))
    loop = loop_types(ufunc, types, dtype if dtype is None else type(trace.dtype(dtype)), casting)
    mask = mask_of(trace, where)
    shape, layout = iteration([*inputs, *outs, mask], order)
    graph = trace.graph
    nodes = [graph.broadcast(node_of(trace, x, kind), shape) for x, kind in zip(inputs, loop, strict=False)]
    # `**` between scalars takes no short cut, and a number that the script pins if it is 0.5 needs none.
    if (
        ufunc is np.power
        and short_cuts
        and type(inputs[1]) is not Symbol
        and _is_one_exponent(inputs[1], shape)
    ):
        build = _power_of_one_exponent
    effects = len(graph.effects)
    built = build(graph, *nodes)
    if mask is not None and len(graph.effects) > effects:
        raise Untraceable(f"it masks {ufunc.__name__}, which checks its operands")
    make = trace.new if out is ... else trace.result
    results = [
        make(value, layout) if target is None else store(trace, value, target, mask)
        for value, target in zip(built if ufunc.nout > 1 else (built,), outs, strict=True)
    ]
    return tuple(results) if ufunc.nout > 1 else results[0]


def store(trace: Trace, value: Node, target: Array, mask: Tracer | None) -> Array:
    graph = trace.graph
    if not sizes.same_shape(value.shape, target.shape):
        raise ValueError(f"non-broadcastable output operand with shape {target.shape}, not {value.shape}")
    value = graph.broadcast(graph.cast(value, element_type(target.dtype)), target.shape)
    if mask is not None:
        value = graph.apply("select", fitted(trace, mask.read(), value.shape), value, target.read())
    target.write(value)
    return target


_COMPARISONS = frozenset(COMPARISONS.values())


def _comparable(trace: Trace, inputs: list[Any]) -> list[Any]:
    """A Python int compares exactly with any integer array, even one whose dtype can't hold it."""
    for side, (number, other) in enumerate((inputs, inputs[::-1])):
        if promotes_as(number) is not int or other.__class__ in (bool, *WEAK) or other.dtype.kind not in "iu":
            continue
        if type(number) is PythonNumber:
            inputs[side] = trace.scalar(number.node)
        elif is_size(number):
            inputs[side] = trace.scalar(trace.graph.size(number.extent))
        elif not trace.script.derive(fits, number, element_type(other.dtype)):
            inputs[side] = np.float64(np.inf if number > 0 else -np.inf)
    return inputs


def _pinned_if_cheap(trace: Trace, exponent: Any) -> Any:
    may_pin = type(exponent) is Symbol and not exponent.is_dynamic
    return exponent.pin() if may_pin and trace.script.derive(is_cheap_power, exponent) else exponent


def is_cheap_power(exponent: Any) -> bool:
    return exponent in composites.CHEAP_POWERS


for _ufunc, _build in BUILDERS.items():
    RULES[_ufunc] = functools.partial(apply_ufunc, _ufunc, _build)


@rule(operator.pow)
def power_operator(trace: Trace, base: Any, exponent: Any, **out: Any) -> Any:
    """`**` takes short cuts that show in dtypes and special values, and on scalars it takes none."""
    if type(base) is not Array and type(exponent) is not Array:
        return apply_ufunc(np.power, _power, trace, base, exponent, short_cuts=False)
    exponent = _pinned_if_cheap(trace, exponent)
    if type(exponent) is int and exponent == 2:
        return trace.call(np.square, base, **out)
    if type(exponent) is float and exponent == 0.5 and base.dtype.kind in "fc":
        return trace.call(np.sqrt, base, **out)
    return trace.call(np.power, base, exponent, **out)


@rule(np.ufunc.outer)
def outer(trace: Trace, ufunc: np.ufunc, a: Any, b: Any, /, **options: Any) -> Any:
    a, b = asarray(trace, a), asarray(trace, b)
    return trace.call(ufunc, a[(..., *[None] * b.ndim)], b, **options)
