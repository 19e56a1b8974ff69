"""The math library of the native back ends (`lower.math`), printed as private functions of scalars.

So an op that MLIR lacks, such as NumPy's `%`, has one definition for every target.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stridewise import targets
from stridewise.codegen.verify import instructions
from stridewise.ir import kernel
from stridewise.ir.dtypes import DType
from stridewise.ir.kernel import Branch, Builder, Function, Instruction, Loop, Value, Variable
from stridewise.mlir.instructions import EXACT, Row, Scalar, constant, convert, instruction, names, types
from stridewise.mlir.text import Block, element_type

_INSTRUCTIONS: dict[str, Row] = EXACT | {
    "shl": (None, "arith.shli", "arith.shli"),
    "shr": (None, "arith.shrsi", "arith.shrui"),
}
_PLAIN_TARGET = "neon"  # It has none of the special instructions that routines ask about.


def call(
    block: Block, name: str, build: Callable[..., Value], dtype: DType, args: Sequence[Scalar]
) -> Scalar:
    """Call the routine that `build` makes of its parameters."""
    if name not in block.functions:
        builder = Builder(name, [x.dtype for x in args], targets.lookup(_PLAIN_TARGET))
        builder.leave(build(*builder.parameters))
        _Printer().define(block, name, builder.function)
    return _call(block, name, dtype, args)


def _call(block: Block, name: str, dtype: DType, args: Sequence[Scalar]) -> Scalar:
    operation = f"func.call @{name}({names(args)}) : ({types(args)}) -> {element_type(dtype)}"
    return Scalar(block.let(operation), dtype)


class _Printer:
    """Variables become the results of `scf.if` and `scf.while`."""

    def __init__(self) -> None:
        self.held: dict[Value | Variable, Scalar] = {}

    def define(self, caller: Block, name: str, function: Function) -> None:
        block, (*body, leave) = Block(functions=caller.functions), function.body
        assert isinstance(leave, Instruction) and function.result
        parameters = ", ".join(map(str, self._rename(block, function.parameters, "x")))
        self._statements(block, body)
        text = block.braced(f"return {self._scalar(block, leave.args[0])}")
        block.functions[name] = (
            f"func.func private @{name}({parameters}) -> {element_type(function.result)} {text}"
        )

    def _scalar(self, block: Block, value: Value) -> Scalar:
        return self.held[value] if value.literal is None else constant(block, value.literal, value.dtype)

    def _statements(self, block: Block, statements: kernel.Block) -> None:
        for statement in statements:
            if isinstance(statement, Branch):
                self._branch(block, statement)
            elif isinstance(statement, Loop):
                self._loop(block, statement)
            elif statement.result is None:
                assert statement.op == "set", statement.op
                self.held[statement.attr] = self._scalar(block, statement.args[0])
            else:
                self.held[statement.result] = self._result(block, statement, statement.result.dtype)

    def _result(self, block: Block, statement: Instruction, dtype: DType) -> Scalar:
        op, attr, args = statement.op, statement.attr, [self._scalar(block, x) for x in statement.args]
        if op == "get":
            return self.held[attr]
        if op in ("cast", "bitcast"):
            return convert(block, args[0], dtype, op)
        if op == "patch":
            _Printer().define(block, name := f"{attr.name}_{dtype}", attr)
            return _call(block, name, dtype, args[2:])
        if op in ("min", "max") and dtype.is_float:  # In kernel IR, a NaN yields the second operand.
            wins = instruction(block, "lt", *(args if op == "min" else args[::-1]))
            return instruction(block, "select", wins, *args)
        return instruction(block, op, *args, table=_INSTRUCTIONS)

    def _assigned(self, statements: kernel.Block) -> list[Variable]:
        """The variables from outside that the statements set."""
        assigned = dict.fromkeys(step.attr for step in instructions(statements) if step.op == "set")
        return [variable for variable in assigned if variable in self.held]

    def _rename(self, block: Block, values: Sequence[Value | Variable], hint: str = "") -> list[Scalar]:
        self.held |= {value: Scalar(block.fresh(hint), value.dtype) for value in values}
        return [self.held[value] for value in values]

    def _passed(self, values: Sequence[Value | Variable]) -> str:
        scalars = [self.held[value] for value in values]
        return f"{names(scalars)} : {types(scalars)}"

    def _branch(self, block: Block, branch: Branch) -> None:
        changed, before, arms = self._assigned([branch]), self.held, []
        for statements in (branch.then, branch.otherwise):
            arm, self.held = Block(block), dict(before)
            self._statements(arm, statements)
            arms.append(arm.braced(f"scf.yield {self._passed(changed)}"))
        condition, results = self._scalar(block, branch.condition), self._rename(block, changed)
        block.lines.append(
            f"{names(results)} = scf.if {condition.name} -> ({types(results)}) {' else '.join(arms)}"
        )

    def _loop(self, block: Block, loop: Loop) -> None:
        split, stay = next(
            (k, s) for k, s in enumerate(loop.body) if isinstance(s, Instruction) and s.op == "stay"
        )
        test, body = loop.body[:split], loop.body[split + 1 :]
        carried, used = self._assigned(loop.body), {x for step in instructions(body) for x in step.args}
        forwarded: list[Value | Variable] = [*carried]
        forwarded += [step.result for step in instructions(test) if step.result in used]
        initial, head, rest = [self.held[variable] for variable in carried], Block(block), Block(block)
        bound = [
            f"{new.name} = {old.name}" for new, old in zip(self._rename(head, carried), initial, strict=True)
        ]
        self._statements(head, test)
        first = head.braced(
            f"scf.condition({self._scalar(head, stay.args[0]).name}) {self._passed(forwarded)}"
        )
        arguments = self._rename(rest, forwarded)
        self._statements(rest, body)
        second = rest.braced(f"scf.yield {self._passed(carried)}", arguments)
        results = self._rename(block, forwarded)
        signature = f"({', '.join(bound)}) : ({types(initial)}) -> ({types(results)})"
        block.lines.append(f"{names(results)} = scf.while {signature} {first} do {second}")
