"""What a function's bytecode does that no stand-in can intercept, and the few edits that tracing needs."""

from __future__ import annotations

import builtins
import dis
import functools
import re
import sys
from dataclasses import dataclass
from itertools import pairwise
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from stridewise.errors import nearest_known
from stridewise.ir.graph import Failure, Origin

REDIRECTED = {"__class__": "<class>", "dtype": "<dtype>"}
"""`x.__class__` and `x.dtype.type` would hand traced code a real class, whose calls nothing sees. NumPy and
`isinstance` need those attributes as they are, so the user's code is made to ask for these instead."""

_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")
_CHECK_FAILED = "a check of array data failed"
_CALLING = re.compile("CALL|PUSH_NULL|RAISE|EXTENDED_ARG")
_CONTROL_FLOW = re.compile("JUMP|RETURN|RAISE|YIELD|FOR_ITER")


@dataclass
class Findings:
    refusal: tuple[str, Origin] | None = None
    compares_identity: bool = False
    handles_errors: bool = False


@functools.lru_cache(maxsize=1024)
def prepare(code: CodeType, file: str) -> tuple[CodeType, Findings]:
    """The code to trace, and what it and its inner functions do. `file` is in the cache's key."""
    findings = Findings()
    return _prepare(code, frozenset(code.co_freevars), findings), findings


def _prepare(code: CodeType, outside_cells: frozenset[str], findings: Findings) -> CodeType:
    names, instructions = list(code.co_names), bytearray(code.co_code)
    pairs = list(pairwise(dis.get_instructions(code)))
    bare_type = any(_reads(now, "type") and not _reads(before, "dtype") for before, now in pairs)
    for before, now in pairs:
        refusal = _refusal(now, outside_cells)
        if now.opname == "IS_OP" and before.opname != "LOAD_CONST":
            findings.compares_identity = True
            refusal = "it compares a `.type` with `is`; use ==" if bare_type else None
        if before.opname == "PUSH_EXC_INFO" and now.opname != "WITH_EXCEPT_START":
            findings.handles_errors = True
        if _reads(before, "__class__") or (_reads(before, "dtype") and _reads(now, "type")):
            refusal = refusal or _redirect(before, names, instructions)
        if refusal and not findings.refusal:
            line = (now.positions and now.positions.lineno) or code.co_firstlineno
            findings.refusal = refusal, Origin(code.co_filename, line)
    constants = tuple(
        _prepare(x, outside_cells.intersection(x.co_freevars), findings) if isinstance(x, CodeType) else x
        for x in code.co_consts
    )
    # With no handlers, any error ends the trace: it might be the tracer's own, or depend on this call's data.
    return code.replace(
        co_code=bytes(instructions), co_names=tuple(names), co_consts=constants, co_exceptiontable=b""
    )


class RaisingBranch(NamedTuple):
    outcome: bool  # Of the test that leads to it.
    steps: list[dis.Instruction]

    def failure(self, namespace: dict[str, Any]) -> Failure:
        """What it raises, as far as its text tells: for a program that can't run the function to see."""
        value = None
        for place, step in enumerate(self.steps):
            if step.opname == "LOAD_GLOBAL":
                value = namespace.get(step.argval, vars(builtins).get(step.argval))
            elif step.opname in _ATTRIBUTE_READS:
                value = vars(value).get(step.argval) if type(value) is ModuleType else None
            elif step.opname in ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT"):
                value = AssertionError
            if isinstance(value, type) and issubclass(value, Exception):
                given = [x for x in self.steps[place + 1 :] if not _CALLING.search(x.opname)]
                is_told = [x.opname for x in given] == ["LOAD_CONST"]
                return Failure(nearest_known(value), str(given[0].argval) if is_told else _CHECK_FAILED)
        return Failure(AssertionError, _CHECK_FAILED)


@functools.lru_cache(maxsize=256)
def raising_branches(code: CodeType) -> dict[int, RaisingBranch]:
    """By the offset of each truth test that leads straight to a `raise`."""
    steps = list(dis.get_instructions(code))
    places = {step.offset: place for place, step in enumerate(steps)}

    def raising(start: int) -> list[dis.Instruction]:
        end = next((k for k in range(start, len(steps)) if _CONTROL_FLOW.search(steps[k].opname)), start)
        return steps[start : end + 1] if steps[end].opname == "RAISE_VARARGS" else []

    found = {}
    for place, step in enumerate(steps):
        if step.opname.startswith("POP_JUMP") and step.opname.endswith(("TRUE", "FALSE")):
            jumps_if = step.opname.endswith("TRUE")
            on_jump, otherwise = raising(places[step.argval]), raising(place + 1)
            if bool(on_jump) != bool(otherwise):
                found[step.offset] = RaisingBranch(jumps_if == bool(on_jump), on_jump or otherwise)
                if steps[place - 1].opname in ("TO_BOOL", "COMPARE_OP"):  # They make the test, from 3.13.
                    found[steps[place - 1].offset] = found[step.offset]
    return found


def _reads(instruction: dis.Instruction, attribute: str) -> bool:
    return instruction.opname in _ATTRIBUTE_READS and instruction.argval == attribute


def _refusal(now: dis.Instruction, outside_cells: frozenset[str]) -> str | None:
    if now.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
        return f"it assigns the global {now.argval}"
    if now.opname in ("STORE_DEREF", "DELETE_DEREF") and now.argval in outside_cells:
        return f"it assigns the nonlocal {now.argval}"
    if now.opname in ("MATCH_SEQUENCE", "MATCH_MAPPING"):
        return "it matches a sequence or mapping pattern"
    if now.opname == "LOAD_BUILD_CLASS":
        return "it defines a class"
    return None


def _redirect(read: dis.Instruction, names: list[str], instructions: bytearray) -> str | None:
    """Make one instruction read another attribute. Returns a refusal if its operand would not fit."""
    name, shift = REDIRECTED[read.argval], int(sys.version_info >= (3, 12))  # The low bit became a flag.
    if name not in names:
        names.append(name)
    operand = (read.arg or 0) + (names.index(name) - names.index(read.argval) << shift)
    if operand > 255:
        return f"it reads .{read.argval} among too many other names"
    instructions[read.offset + 1] = operand
    return None
