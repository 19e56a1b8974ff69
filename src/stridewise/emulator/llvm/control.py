"""Branches, phis and calls."""

from __future__ import annotations

import re

from stridewise.emulator.faults import Fault, Kind
from stridewise.emulator.llvm.decoder import Decoder, decodes
from stridewise.emulator.llvm.syntax import NAME, OPERAND, TYPE, VALUE, type_of
from stridewise.emulator.machine.core import Group

_INCOMING = rf"\[ ?({VALUE}), (%{NAME}) ?\]"


@decodes("br", rf"label (%{NAME})")
def _jump(decoder: Decoder, label: str) -> None:
    decoder.jump(label)


@decodes("br", rf"(i1 {VALUE}), label (%{NAME}), label (%{NAME})")
def _branch(decoder: Decoder, condition: str, yes: str, no: str) -> None:
    decoder.branch(decoder.operands(condition)[0].scalar("the condition"), yes, no)


@decodes("phi", rf"({TYPE}) (\[.*\])")
def _phi(decoder: Decoder, type_: str, incoming: str) -> None:
    decoder.phi(type_of(type_), {label: value for value, label in re.findall(_INCOMING, incoming)})


@decodes("ret", rf"void|({OPERAND})")
def _return(decoder: Decoder, operand: str) -> None:
    if returned := decoder.returned:
        (value,) = decoder.operands(operand)
        decoder.step(lambda g: returned.send(g, value))


@decodes("unreachable", "")
def _unreachable(decoder: Decoder) -> None:
    def run(group: Group) -> None:
        raise Fault(Kind.TRAP, "the kernel reached code that it must not", group.threads[0])

    decoder.step(run)


@decodes("call", rf"(void|{TYPE}) @({NAME})\(((?:{OPERAND}(?:, )?)*)\)")
def _call(decoder: Decoder, type_: str, name: str, listed: str) -> None:
    returns, arguments = None if type_ == "void" else type_of(type_), decoder.operands(listed)
    if name.startswith("llvm."):
        return decoder.call_intrinsic(name.removeprefix("llvm."), returns, arguments)
    function = decoder.kernel.unit.functions.get(name.strip('"'))
    signature = returns, [argument.type for argument in arguments]
    if (
        not function
        or function.is_kernel
        or (function.result, [p.type for p in function.parameters]) != signature
    ):
        raise ValueError(f"the module defines no function {name} of this type")
    callee, result = decoder.kernel.decode(function), decoder.result(returns) if returns else None

    def run(g: Group) -> None:
        for parameter, argument in zip(callee.parameters.values(), arguments, strict=True):
            parameter.send(g, argument)
        for _ in g.machine.run(callee.program, g.threads):
            pass
        if result and callee.returned:
            after, value = Group(g.machine, g.threads), callee.returned.value
            result.write(g, value.read(after), value.shadow(after))

    decoder.step(run)
