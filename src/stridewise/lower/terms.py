"""Evaluates a schedule's terms into instructions, each once, in the outermost loop that can hold it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from stridewise.ir.dtypes import I32, I64, U64
from stridewise.ir.graph import Node
from stridewise.ir.kernel import Block, Builder, Value
from stridewise.lower import math, memory
from stridewise.lower.folds import narrow, only_live
from stridewise.lower.memory import Place, Span
from stridewise.lower.shuffles import lane_numbers
from stridewise.schedule.tree import loops_of


@dataclass
class Scope:
    """One copy of a loop's body, while it is being built."""

    axis: int | None
    block: Block
    counter: Value | None = None
    span: Span | None = None
    number: int = 0  # Among the steps of a short loop.
    values: dict[Node, Value] = field(default_factory=dict)
    runs: dict[Node, list[Value]] = field(default_factory=dict)
    steps: dict[int, list[Scope]] = field(default_factory=dict)  # Of the short loops inside it, by axis.


class Evaluator:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.scopes = [Scope(None, builder.block)]
        self.loops: dict[Node, frozenset[int]] = {}
        self.identity: dict[str, Value] = {}  # The terms that say who is running: task, worker and rank.

    def scope(self, axis: int, counter: Value, span: Span | None = None) -> AbstractContextManager[None]:
        return self.within(Scope(axis, self.builder.block, counter, span))

    @contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        self.scopes.append(scope)
        yield
        self.scopes.pop()

    @property
    def span(self) -> Span:
        """The step of the enclosing vector loop; one lane if there is none."""
        return next((scope.span for scope in self.scopes if scope.span), Span(1))

    def _home(self, term: Node) -> Scope:
        loops = loops_of(term, self.loops)
        return next((scope for scope in reversed(self.scopes) if scope.axis in loops), self.scopes[0])

    def define(self, term: Node, value: Value) -> None:
        self._home(term).values[term] = value

    def __call__(self, root: Node) -> Value:
        pending = [(root, self._home(root))]
        while pending:
            term, scope = pending[-1]
            if term not in scope.values:
                homes = [(arg, self._home(arg)) for arg in term.args]
                if missing := [(arg, home) for arg, home in homes if arg not in home.values]:
                    pending += reversed(missing)
                    continue
                args = [home.values[arg] for arg, home in homes]
                # The innermost body may be in the middle of a branch of its own.
                with self.builder.inside(self.builder.block if scope is self.scopes[-1] else scope.block):
                    scope.values[term] = self._evaluate(term, scope, args)
            pending.pop()
        return scope.values[root]

    def place(self, site: Node) -> Place:
        _, base, offset, step = map(self, site.args)
        return Place(site.attr, site.dtype, base, offset, step, self.span)

    def _evaluate(self, term: Node, scope: Scope, args: list[Value]) -> Value:
        builder, attr = self.builder, term.attr
        match term.op:
            case "constant":
                return builder.value(attr, term.dtype)
            case "parameter":
                return builder.emit("parameter", (), term.dtype, 1, attr)
            case "task" | "worker" | "rank":
                return self.identity[term.op]
            case "counter":
                assert scope.counter is not None
                return scope.counter
            case "ramp":
                return args[0] + builder.vector(range(self.span.lanes), term.dtype) * args[1]
            case "inside":
                return self._inside(*args)
            case "quotient":
                return _floor_divide(args[0], args[1], attr)
            case "load":
                mask, base, offset, step = args
                place = Place(attr, term.dtype, base, offset, step, self.span)
                scope.runs[term] = memory.load(place, None if mask.literal is True else mask)
                return scope.runs[term][0]
            case "member":
                member: Value = scope.runs[term.args[0]][attr]
                return member
            case "across":
                span = self.span
                return narrow(attr[0], only_live(attr[0], args[0].splat(span.lanes), span.live), 1)
            case "cast":
                return math.cast(args[0], term.dtype)
            case "bitcast":
                return args[0].bitcast(term.dtype)
        return math.apply(term.op, *args)

    def _inside(self, start: Value, step: Value) -> Value:
        builder, lanes = self.builder, self.span.lanes
        if step.literal is None:
            return start + builder.vector(range(lanes), I64) * step >= 0
        # A literal step is 1 or -1, so a clamped start lets the lanes be compared in 32 bits.
        near = builder.op("max", builder.op("min", start, lanes), -lanes).cast(I32)
        numbers = lane_numbers(builder, lanes)
        return numbers >= -near if step.literal > 0 else numbers <= near


def _floor_divide(numerator: Value, divisor: Value, non_negative: bool) -> Value:
    if non_negative:
        return (numerator.bitcast(U64) // divisor.bitcast(U64)).bitcast(I64)
    sign = numerator >> 63  # For n < 0, floor(n / d) is ~(~n / d).
    return _floor_divide(numerator ^ sign, divisor, True) ^ sign
