"""Prints kernel IR as LLVM text, in SSA form, ready for code generation with no optimiser."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.codegen.amdgpu import AmdgpuInstructions
from stridewise.codegen.instructions import Instructions
from stridewise.codegen.nvptx import NvptxInstructions
from stridewise.codegen.text import Module, scalar_type, type_of
from stridewise.codegen.verify import instructions, verify
from stridewise.codegen.x86 import X86Instructions
from stridewise.ir.dtypes import I64
from stridewise.ir.kernel import Block, Branch, Function, Instruction, Loop, Variable
from stridewise.targets import Target

_INSTRUCTIONS = {"x86_64": X86Instructions, "nvptx64": NvptxInstructions, "amdgcn": AmdgpuInstructions}


def emit(functions: Sequence[Function], target: Target) -> str:
    """A module that exports `functions` and holds whatever they call."""
    module = Module(functions)
    bodies = [_FunctionEmitter(module, target, function).emit() for function in module.functions]
    metadata = "!0 = !{i32 1}", "!1 = !{}"
    return "\n".join([f'target triple = "{target.triple}"', *bodies, *module.declarations, *metadata, ""])


class _FunctionEmitter:
    """Turns branches, loops and variables into blocks and phis."""

    def __init__(self, module: Module, target: Target, function: Function) -> None:
        verify(function, target)
        self.function = function
        self.text = _INSTRUCTIONS.get(target.architecture, Instructions)(module, target, function)
        self.variables: dict[Variable, str] = {}

    def emit(self) -> str:
        text, function = self.text, self.function
        self._block(function.body)
        text.leave(f"{scalar_type(function.result or I64)} zeroinitializer")
        return "\n".join([text.header(function) + " {", "entry:", *text.allocations, *text.lines, "}"])

    def _block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Branch):
                self._branch(statement)
            elif isinstance(statement, Loop):
                self._loop(statement)
            elif statement.op == "set":
                self.variables[statement.attr] = self.text.name(statement.args[0])
            elif statement.op == "get" and statement.result is not None:
                self.text.names[statement.result] = self.variables[statement.attr]
            else:
                self.text.instruction(statement)

    def _branch(self, branch: Branch) -> None:
        text, before = self.text, self.variables
        yes, no, join = text.labels("then", "else", "join")
        text.line(f"br {text.typed(branch.condition)}, label %{yes}, label %{no}")
        arms = []
        for label, block in ((yes, branch.then), (no, branch.otherwise)):
            self.variables = dict(before)
            text.start(label)
            self._block(block)
            text.line(f"br label %{join}")
            arms.append((self.variables, text.label))
        text.start(join)
        self.variables = dict(before)
        for variable in before:
            if any(values[variable] != before[variable] for values, _ in arms):
                incoming = ", ".join(f"[{values[variable]}, %{label}]" for values, label in arms)
                self.variables[variable] = text.let(f"phi {type_of(variable)} {incoming}")

    def _loop(self, loop: Loop) -> None:
        text = self.text
        head, rest, done = text.labels("loop", "body", "done")
        assigned = [step.attr for step in instructions(loop.body) if step.op == "set"]
        initial = {v: self.variables[v] for v in assigned if v in self.variables}
        entered_from = text.label
        text.line(f"br label %{head}")
        text.start(head)
        phis = {}
        for variable, value in initial.items():
            self.variables[variable] = text.let(f"phi {type_of(variable)} [{value}, %{entered_from}]")
            phis[variable] = len(text.lines) - 1
        position, stay = next(
            (k, s) for k, s in enumerate(loop.body) if isinstance(s, Instruction) and s.op == "stay"
        )
        self._block(loop.body[:position])
        at_exit = dict(self.variables)
        text.line(f"br {text.typed(stay.args[0])}, label %{rest}, label %{done}")
        text.start(rest)
        self._block(loop.body[position + 1 :])
        text.line(f"br label %{head}")
        for variable, line in phis.items():
            text.lines[line] += f", [{self.variables[variable]}, %{text.label}]"
        text.start(done)
        self.variables = at_exit
