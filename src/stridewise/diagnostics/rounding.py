"""What rounding may change. No fixed tolerance can say, since a sum may cancel and a comparison may tie.

So the graph is evaluated again and again with noise, as large as the contract allows, on each sum and
transcendental. A difference is innocent if the noise makes one like it. Where there is no such op, there
is no noise, and only the same values will do.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.diagnostics.differences import distance, float_limits
from stridewise.ir.dtypes import F64, DType
from stridewise.ir.graph import Node
from stridewise.ir.interpret import Array, Interpreter, contract, distinct
from stridewise.ir.ops import OPS

_ARITHMETIC = {"add", "sub", "mul", "div", "sqrt"}
_EXACT = "neg abs min max floor ceil trunc rint copysign select floordiv mod fmod ldexp nextafter"
_TRANSCENDENTAL = OPS.keys() - _ARITHMETIC - set(_EXACT.split())
_UFUNCS: dict[str, Any] = {"add": np.add, "mul": np.multiply}  # The folds whose order matters.
# In units of a type's epsilon, which is one or two ULP.
_FUNCTION_ERROR, _SUM_ERROR = 2, 16


class Noisy(Interpreter):
    """Accurate at first, and noisy after each `shake`.

    The plain function has errors of its own: `naive` adds those of summing in order, and `each_op` those
    of rounding every operation to that type.
    """

    def __init__(self, inputs: Sequence[Any], naive: bool = False, each_op: DType | None = None) -> None:
        super().__init__(inputs)
        self._naive, self._each_op = naive, each_op
        self._draw: int | None = None
        self._loose: set[Node] = set()  # The nodes that noise reaches.
        self._estimates: dict[Node, tuple[Array, Array] | None] = {}  # Of those whose operands it does not.

    def shake(self, draw: int, seed: int) -> None:
        self._draw, self._random = draw, np.random.default_rng((draw, seed))
        for node in self._loose:
            self.values.pop(node, None)

    def _evaluate(self, node: Node, *args: Any) -> Any:
        if node not in self._estimates or not self._loose.isdisjoint(node.args):
            self._estimates[node] = self._estimate(self.concrete(node), args)
        if self._estimates[node] or not self._loose.isdisjoint(node.args):
            self._loose.add(node)
        if not (estimate := self._estimates[node]):
            return super()._evaluate(self.concrete(node), *args)
        value, error = estimate
        if self._draw is not None:
            value = np.where(np.isfinite(value), value + error * self._noise(value.shape), value)
        if not node.dtype.is_float:
            value = np.where(error, np.clip(value, node.dtype.lowest, node.dtype.highest / 2), args[0])
        return np.asarray(value).astype(node.dtype.numpy)

    def concrete(self, node: Node) -> Node:
        """The node with no symbolic size."""
        return node

    def _noise(self, shape: tuple[int, ...]) -> Array:
        """By turns as large as may be, of any size, and alike for all elements, as equal operands make it."""
        assert self._draw is not None
        noise = np.asarray(self._random.random(() if self._draw % 3 == 2 else shape, np.float32)) - 0.5
        return np.asarray(2 * noise if self._draw % 3 == 1 else np.copysign(1, noise))

    def _estimate(self, node: Node, args: Sequence[Array]) -> tuple[Array, Array] | None:
        """An accurate value and how far off it may be; None for a node that has only one right value."""
        op, dtype = node.op, node.dtype
        if op == "cast" and dtype.kind in "iu" and node.args[0].dtype.is_float:
            wide = args[0].astype(float)
            fits = (wide > dtype.lowest - 1) & (wide < dtype.highest + 1)
            return None if fits.all() else (np.zeros(node.shape), np.where(fits, 0, np.inf))
        if not dtype.is_float or 0 in node.shape:
            return None
        if op == "undefined":
            return np.zeros(node.shape), np.full((), np.inf)
        if op in ("reduce", "scan", "contract") or (op == "scatter" and node.attr):
            return self._fold(node, args)
        if op not in _TRANSCENDENTAL and not (op in _ARITHMETIC and self._each_op):
            return None
        value = self._widely(node, args)
        return value, self._rounding(dtype, value) * (1 if dtype.is_half else _FUNCTION_ERROR)

    def _fold(self, node: Node, args: Sequence[Array]) -> tuple[Array, Array] | None:
        combiner = node.attr if node.op == "scatter" else node.attr[0]
        if combiner not in _UFUNCS:
            return None
        count = args[0].size // node.size if node.op in ("reduce", "contract") else max(node.shape, default=1)
        limits, value = float_limits(node.dtype.numpy), self._widely(node, args)
        eps, error = float(limits.eps), self._rounding(node.dtype, value)
        if combiner == "mul":
            error = error + count * eps * abs(value) + float(limits.smallest_normal)
        elif node.op == "contract":  # Its sums run in order, so their errors may all lean one way.
            magnitude = self._widely(node, args, np.abs)
            error = error + eps * (max(_SUM_ERROR, math.sqrt(count)) * magnitude + count / 8 * abs(value))
        else:
            magnitude = self._widely(node, args, np.abs)
            error = error + np.where(magnitude > float(limits.max), np.inf, _SUM_ERROR * eps * magnitude)
        if node.op in ("scan", "scatter"):
            error = error + distance(super()._evaluate(node, *args), value)
        elif node.op == "reduce" and self._naive:
            half = None if self._each_op else _widened_from(node.args[0])  # NumPy may add those as they are.
            rows = _rows(node, args[0]).astype((half or node.dtype).numpy)
            in_order = _UFUNCS[combiner].accumulate(rows, -1)[..., -1]
            error = error + distance(in_order, value) + (self._rounding(half, value) if half else 0)
        return value, error

    def _rounding(self, dtype: DType, value: Array) -> Array:
        kinds = [float_limits(kind.numpy) for kind in (dtype, self._each_op or dtype)]
        coarsest = max(kinds, key=lambda limits: float(limits.eps))
        return float(coarsest.eps) * abs(value) + float(coarsest.smallest_subnormal)

    def _widely(
        self, node: Node, args: Sequence[Array], first: Callable[[Array], Array] = np.asarray
    ) -> Array:
        """The node in float64, after applying `first` to each operand that holds floats."""
        if node.op == "contract":
            (axis,) = node.attr[1]
            a, b = (first(distinct(x, axis).astype(float)) for x in args)
            return np.broadcast_to(contract(a, b, axis), node.shape)
        wide = [
            first(x.astype(float)) if n.dtype.is_float else x for n, x in zip(node.args, args, strict=True)
        ]
        if node.op == "reduce":
            return np.asarray(_UFUNCS[node.attr[0]].reduce(_rows(node, wide[0]), -1))
        node = copy.copy(node)
        node.dtype = F64
        return np.asarray(super()._evaluate(node, *wide))


def _widened_from(node: Node, depth: int = 3) -> DType | None:
    """The 16-bit type of a fold's operand, which may since have been masked, or multiplied by another."""
    if node.op == "cast":
        return node.args[0].dtype if node.args[0].dtype.is_half else None
    operands = node.args[-2:] if depth and node.op in ("select", "mul", "view") else ()
    return next(filter(None, (_widened_from(operand, depth - 1) for operand in operands)), None)


def _rows(reduction: Node, x: Array) -> Array:
    """With what is folded as the last axis, and contiguous, which NumPy sums pairwise."""
    axes = reduction.attr[1]
    return np.ascontiguousarray(np.moveaxis(x, axes, range(-len(axes), 0))).reshape(*reduction.shape, -1)
