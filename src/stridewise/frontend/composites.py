"""Operations that are written once, in graph primitives, for every front end.

Each takes a graph and nodes and returns nodes. Promotion, broadcasting and memory layout are the
front end's business: pointwise operands arrive with one dtype and one shape.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.ir.dtypes import BF16, BOOL, F16, F32, F64, I32, I64, SIGNED, U8, UNSIGNED, DType, Number
from stridewise.ir.graph import Failure, Graph, Node
from stridewise.ir.index import Index, dot, positions
from stridewise.ir.layout import Shape, dense_strides
from stridewise.ir.ops import identity
from stridewise.ir.sizes import is_static

Axes = tuple[int, ...]
_LONG_SEARCH, _SEARCH_BLOCKS = 1 << 17, 64


def _operator(name: str, reflected: bool = False) -> Callable[[Term, Term | Number], Term]:
    if reflected:
        return lambda self, other: self.lift(other).apply(name, self)
    return lambda self, other: self.apply(name, other)


class Term:
    """A node with operators, so that a formula reads as one. Numbers take the other operand's type."""

    __slots__ = ("dtype", "graph", "node")

    def __init__(self, graph: Graph, node: Node) -> None:
        self.graph, self.node, self.dtype = graph, node, node.dtype

    @property
    def known(self) -> Any:
        """The value of a constant; otherwise None."""
        return self.node.attr if self.node.op == "constant" else None

    def lift(self, other: Term | Number) -> Term:
        if isinstance(other, Term):
            return other
        return Term(self.graph, self.graph.constant(other, self.dtype, self.node.shape))

    def apply(self, name: str, *others: Term | Number) -> Term:
        return Term(self.graph, self.graph.apply(name, self.node, *(self.lift(x).node for x in others)))

    def through(self, composite: Callable[..., Node], *others: Term) -> Term:
        """Apply a function of a graph and nodes."""
        return Term(self.graph, composite(self.graph, self.node, *(x.node for x in others)))

    def cast(self, dtype: DType) -> Term:
        return Term(self.graph, self.graph.cast(self.node, dtype))

    def bits(self) -> Term:
        return Term(self.graph, self.graph.bitcast(self.node, SIGNED[self.dtype.size]))

    def replace(self, condition: Term, other: Term | Number) -> Term:
        """`other` where the condition holds, and `self` elsewhere."""
        return condition.apply("select", self.lift(other), self)

    def __abs__(self) -> Term:
        return self.apply("abs") if self.dtype.kind in "if" else self

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __invert__(self) -> Term:
        return self.apply("not")

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __rshift__ = _operator("and"), _operator("or"), _operator("shr")
    __rsub__, __xor__ = _operator("sub", reflected=True), _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    equals, differs = _operator("eq"), _operator("ne")


def formula(body: Callable[..., Term | tuple[Term, ...]]) -> Callable[..., Any]:
    """Turn a function of Terms into a function of a graph and nodes.

    16-bit floats are carried in float32 and rounded once, as they are inside a primitive.
    """

    @functools.wraps(body)
    def build(graph: Graph, *operands: Node) -> Node | tuple[Node, ...]:
        dtype = operands[0].dtype
        result = body(*(Term(graph, widen(graph, x)) for x in operands))

        def finish(term: Term) -> Node:
            return graph.cast(term.node, dtype) if dtype.is_half and term.dtype is F32 else term.node

        return tuple(map(finish, result)) if isinstance(result, tuple) else finish(result)

    return build


def widen(graph: Graph, x: Node) -> Node:
    return graph.cast(x, F32) if x.dtype.is_half else x


# Pointwise

absolute = formula(abs)
is_nan = formula(lambda x: x.differs(x) if x.dtype.is_float else x.cast(BOOL).lift(False))
is_infinite = formula(lambda x: abs(x.cast(x.dtype if x.dtype.is_float else F32)).equals(math.inf))
is_finite = formula(lambda x: abs(x.cast(x.dtype if x.dtype.is_float else F32)) < math.inf)
sign_bit = formula(lambda x: x.bits() < 0)
clip = formula(lambda x, low, high: x.apply("max", low).apply("min", high))
fmin = formula(lambda a, b: a.apply("min", b).replace(a.differs(a), b).replace(b.differs(b), a))
fmax = formula(lambda a, b: a.apply("max", b).replace(a.differs(a), b).replace(b.differs(b), a))
radians = formula(lambda x: x * (x.lift(math.pi) / 180))
degrees = formula(lambda x: x * (180 / x.lift(math.pi)))
quotient_and_remainder = formula(lambda a, b: (a.apply("floordiv", b), a.apply("mod", b)))
lcm = formula(lambda a, b: abs(a).apply("floordiv", a.apply("gcd", b)) * abs(b))
count_bits = formula(lambda x: abs(x).cast(UNSIGNED[x.dtype.size]).apply("popcount").cast(U8))


@formula
def reciprocal(x: Term) -> Term:
    return 1 / x if x.dtype.is_float else (1 / x.cast(F64)).cast(x.dtype)


@formula
def sign(x: Term) -> Term:
    return x.replace(x.equals(0), 0).replace(x > 0, 1).replace(x < 0, -1)


@formula
def heaviside(x: Term, at_zero: Term) -> Term:
    return x.replace(x.equals(0), at_zero).replace(x > 0, 1).replace(x < 0, 0)


@formula
def sigmoid(x: Term) -> Term:
    return 1 / ((-x).apply("exp") + 1)


@formula
def logaddexp(a: Term, b: Term) -> Term:
    gap = abs(a - b).replace(a.equals(b), 0)  # Equal infinities are no distance apart.
    return a.apply("max", b) + (-gap).apply("exp").apply("log1p")


@formula
def logaddexp2(a: Term, b: Term) -> Term:
    gap = abs(a - b).replace(a.equals(b), 0)
    return a.apply("max", b) + (-gap).apply("exp2").apply("log1p") * math.log2(math.e)


@formula
def fraction_and_whole(x: Term) -> tuple[Term, Term]:
    whole = x.apply("trunc")
    return (x - whole).replace(abs(x).equals(math.inf), 0).apply("copysign", x), whole


@formula
def mantissa_and_exponent(x: Term) -> tuple[Term, Term]:
    """C's `frexp`."""
    precision, bias = (23, 126) if x.dtype is F32 else (52, 1022)
    subnormal = abs(x) < 2.0**-bias
    field = (abs(x.replace(subnormal, x * 2.0**precision)).bits() >> precision).cast(I32) - bias
    exponent = field.replace(subnormal, field - precision).replace(x.equals(0) | ~(abs(x) < math.inf), 0)
    return x.apply("ldexp", -exponent), exponent


@formula
def scale_by_power_of_two(x: Term, exponent: Term) -> Term:
    if exponent.dtype is not I32:
        exponent = exponent.apply("max", I32.lowest).apply("min", I32.highest).cast(I32)
    return x.apply("ldexp", exponent)


def round_decimals(x: Term, decimals: int) -> Term:
    scale = 10.0 ** abs(decimals)
    return (x * scale).apply("rint") / scale if decimals >= 0 else (x / scale).apply("rint") * scale


def spacing(graph: Graph, node: Node) -> Node:
    """The step to the next float away from zero; for float16, to the next one up."""
    x = Term(graph, node)
    up = x.lift(math.inf)
    away = up.apply("copysign", x) if x.dtype is BF16 else up.replace(x < 0, -math.inf)
    step = x.apply("nextafter", up if x.dtype is F16 else away) - x
    return step.replace(abs(x).equals(math.inf), math.nan).node


def _half_power(x: Term) -> Term:
    return (x.apply("sqrt") + 0).replace(x.equals(-math.inf), math.inf)


CHEAP_POWERS: dict[Number, Callable[[Term], Term]] = {
    0: lambda x: x.lift(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    -1: lambda x: 1 / x,
    -2: lambda x: (1 / x) * (1 / x),
    0.5: _half_power,
    -0.5: lambda x: 1 / _half_power(x),
}
"""Exponents for which a few exact operations stay within 4 ULP, and keep `pow`'s special values."""


@formula
def power(base: Term, exponent: Term) -> Term:
    known = exponent.known
    if known in CHEAP_POWERS and (base.dtype.is_float or known >= 0):
        return CHEAP_POWERS[known](base)
    return base.apply("pow", exponent)


def compare(graph: Graph, name: str, a: Node, b: Node) -> Node:
    """The comparison `name`, which is exact between signed and unsigned integers too."""
    if a.dtype is b.dtype:
        return graph.apply(name, a, b)
    signed, unsigned = Term(graph, a if a.dtype.kind == "i" else b), UNSIGNED[a.dtype.size]
    when_negative = name == "ne" or (name != "eq" and signed.node is a)
    plain = Term(graph, graph.apply(name, graph.cast(a, unsigned), graph.cast(b, unsigned)))
    return plain.replace(signed < 0, when_negative).node


# Folds. A `mask` has the operand's shape, and is true at the elements that take part.


def keep_axes(graph: Graph, folded: Node, shape: Shape, axes: Axes) -> Node:
    """Broadcast the result of folding `axes` back to the shape that it came from."""
    return graph.view(folded, shape, [i for axis, i in enumerate(positions(shape)) if axis not in axes])


def fold(graph: Graph, combiner: str, x: Node, axes: Axes, mask: Node | None = None) -> Node:
    """`Graph.reduce` for any dtype: 16-bit floats accumulate in float32."""
    wide = widen(graph, x)
    if mask:
        neutral = graph.constant(identity(combiner, wide.dtype), wide.dtype, x.shape)
        wide = graph.apply("select", mask, wide, neutral)
    return graph.cast(graph.reduce(combiner, wide, axes), x.dtype)


def count(graph: Graph, shape: Shape, axes: Axes, mask: Node | None = None) -> Node:
    """How many elements each result of a fold takes in, as int64."""
    length = math.prod(shape[axis] for axis in axes)
    if not mask:
        return graph.constant(length, I64, tuple(n for axis, n in enumerate(shape) if axis not in axes))
    return graph.cast(graph.reduce("add", graph.cast(mask, _counter(length)), axes), I64)


def _counter(limit: int) -> DType:
    """The narrower type doubles the lanes of a vector."""
    return I32 if limit <= I32.highest else I64


def mean(graph: Graph, x: Node, axes: Axes, mask: Node | None = None, correction: float = 0) -> Node:
    """The sum of a float tensor, divided by its count less `correction`, or by 0 if that is negative."""
    total = Term(graph, widen(graph, fold(graph, "add", x, axes, mask)))
    divisor = Term(graph, count(graph, x.shape, axes, mask))
    if correction:
        divisor = (divisor.cast(F64) - correction).apply("max", 0)
    return (total / divisor.cast(total.dtype)).cast(x.dtype).node


def variance(graph: Graph, x: Node, axes: Axes, mask: Node | None = None, correction: float = 0) -> Node:
    """In two passes, so that nothing cancels."""
    deviation = graph.apply("sub", x, keep_axes(graph, mean(graph, x, axes, mask), x.shape, axes))
    return mean(graph, graph.apply("mul", deviation, deviation), axes, mask, correction)


def extreme_number(graph: Graph, combiner: str, x: Node, axes: Axes, mask: Node | None = None) -> Node:
    """The `min` or `max` of the floats that are not NaN; NaN if there are none."""
    usable = graph.apply("eq", x, x)
    usable = graph.apply("and", usable, mask) if mask else usable
    found = Term(graph, graph.reduce("max", usable, axes))
    return Term(graph, fold(graph, combiner, x, axes, usable)).replace(~found, math.nan).node


def extreme_position(graph: Graph, combiner: str, x: Node, axes: Axes) -> Node:
    """Where the first `min` or `max` is, counting over `axes` in C order. A NaN beats every number."""
    extents = [x.shape[axis] for axis in axes]
    if len(axes) == len(x.shape) and is_static(x.shape) and x.size >= _LONG_SEARCH:
        return _extreme_position_by_blocks(graph, combiner, x)
    values = Term(graph, widen(graph, x))
    best = keep_axes(graph, graph.reduce(combiner, values.node, axes), x.shape, axes)
    wins = values.equals(Term(graph, best))
    if x.dtype.is_float:
        wins |= values.differs(values)
    order = graph.iota(x.shape, dot([positions(x.shape)[axis] for axis in axes], dense_strides(extents)))
    return graph.cast(
        fold(graph, "min", graph.cast(order, _counter(math.prod(extents))), axes, wins.node), I64
    )


def _extreme_position_by_blocks(graph: Graph, combiner: str, x: Node) -> Node:
    """One pass finds the best block of the first axis, so that only that block is read again. Blocks
    overlap a little, which lets them all have one length."""
    length, *rest = x.shape
    if length == 1:
        return extreme_position(graph, combiner, graph.reshape(x, tuple(rest)), tuple(range(len(rest))))
    count = min(max(math.isqrt(length) // 2, 16), _SEARCH_BLOCKS) if length >= 256 else length
    step = max((length - 1) // count, 1)
    shape = (length - (count - 1) * step, *rest)
    number, row, *others = positions((count, *shape))
    blocks = graph.view(x, (count, *shape), [number * step + row, *others])
    bests = fold(graph, combiner, blocks, tuple(range(1, len(blocks.shape))))
    start = Term(graph, extreme_position(graph, combiner, bests, (0,))) * step
    first, *same = (graph.iota(shape, i) for i in positions(shape))
    block = graph.gather(x, [graph.apply("add", first, graph.broadcast(start.node, shape)), *same])
    within = extreme_position(graph, combiner, block, tuple(range(len(shape))))
    return (start * math.prod(rest) + Term(graph, within)).node


# Indices and assembly


def clamped_index(graph: Graph, index: Node, extent: int) -> Node:
    return Term(graph, index).cast(I64).apply("min", extent - 1).apply("max", 0).node


def checked_index(graph: Graph, index: Node, extent: int, failure: Failure, wraps: bool = True) -> Node:
    """An index that is in range whatever the data. Bad ones fail; if it `wraps`, -1 is the last."""
    known = Index.of(index.attr) if index.op == "constant" and index.dtype is I64 else index.attr
    if (
        index.op in ("constant", "iota")
        and isinstance(known, Index)
        and known.low >= 0
        and known.high < extent
    ):
        return index
    wide = Term(graph, index).cast(I64)
    if wraps and (index.dtype.kind == "i" or index.dtype.size == 8):
        wide = wide.replace(wide < 0, wide + extent)
    graph.check(((wide >= 0) & (wide < extent)).node, failure)
    return clamped_index(graph, wide.node, extent)


def concatenate(graph: Graph, parts: Sequence[Node], axis: int) -> Node:
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    shape = (*before, sum(part.shape[axis] for part in parts), *after)
    whole, starts = graph.undefined(parts[0].dtype, shape), [0] * len(shape)
    for part in parts:
        whole = graph.place(whole, part, tuple(starts), (1,) * len(shape))
        starts[axis] += part.shape[axis]
    return whole


def repeat(graph: Graph, x: Node, times: int, axis: int) -> Node:
    """Each element along `axis`, `times` times in a row."""
    shape = (*x.shape[:axis], x.shape[axis] * times, *x.shape[axis + 1 :])
    index = list(positions(shape))
    index[axis] //= max(times, 1)
    return graph.view(x, shape, index)
