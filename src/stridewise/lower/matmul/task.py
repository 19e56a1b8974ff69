"""One task of a product: a tile of the result."""

from __future__ import annotations

from stridewise.ir.dtypes import BOOL, I32
from stridewise.ir.graph import Node
from stridewise.ir.kernel import Value
from stridewise.lower.terms import Evaluator, Scope
from stridewise.schedule.matmul.tree import Matmul
from stridewise.schedule.tree import loops_of
from stridewise.targets.fragments import COLUMN, ROW

_NO_AXIS = -1


def clamp(count: Value, most: int) -> Value:
    """Into `range(most + 1)`, as an int32."""
    return count.builder.op("max", count.builder.op("min", count, most), 0).cast(I32)


class Task(Evaluator):
    """Evaluates terms for one tile. Those that are the same for all its elements go where it was made.

    `starts` say where the tile is, and `limits` how many of its rows and columns exist. A load for an element
    that does not is masked off.
    """

    def __init__(self, matmul: Matmul, number: Value) -> None:
        super().__init__(number.builder)
        self.identity = {"task": number}
        self.batch = [self(each.start) for each in matmul.batch]
        for each, index in zip(matmul.batch, self.batch, strict=True):
            self.scopes.append(Scope(each.axis, self.builder.block, index))
        self.scopes.append(Scope(_NO_AXIS, self.builder.block))  # The innermost scope is never hoisted to.
        self.ranges = {ROW: matmul.rows, COLUMN: matmul.columns}
        self.starts = {name: self(each.start) for name, each in self.ranges.items()}
        self.limits = {
            name: (self(each.stop) - self.starts[name]).cast(I32) for name, each in self.ranges.items()
        }
        self.exists = self.builder.value(True, BOOL)  # Whether the current element does.

    def _evaluate(self, term: Node, scope: Scope, args: list[Value]) -> Value:
        if term.op == "load" and any(
            each.axis in loops_of(term, self.loops) for each in self.ranges.values()
        ):
            args[0] = self.exists if args[0].literal is True else args[0] & self.exists
        return super()._evaluate(term, scope, args)
