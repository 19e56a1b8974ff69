"""Generates the Python function that guards and runs one variant: `entry(args, kwargs)`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from numpy._core.umath import _extobj_contextvar as error_state

from stridewise.errors import Deviation, StridewiseError
from stridewise.frontend.capture.script import Script
from stridewise.frontend.capture.session import Trace
from stridewise.ir import dtypes
from stridewise.pipeline import Compilation, TracedCompilation
from stridewise.runtime.arrays import Arrays
from stridewise.runtime.native import CheckFailed, runtime
from stridewise.signals import came_from_handler

Entry = Callable[[tuple[Any, ...], dict[str, Any]], Any]

MAX_LAYOUTS = 512
"""Argument layouts that one function remembers. An older one is planned again if it returns."""

MISS = object()
"""What an entry returns for a call that it was not traced for."""
PLAIN = object()
"""What an entry returns when the function should run as it was written."""


def traps_errors() -> bool:
    """Whether NumPy's current error state does more than warn."""
    return _traps_errors(error_state.get())


@functools.lru_cache(maxsize=16)
def _traps_errors(state: object) -> bool:
    return not {"raise", "call", "log"}.isdisjoint(np.geterr().values())


class Form(NamedTuple):
    """How a call passes its arguments."""

    positional: int
    keywords: bool
    flat: bool  # No keywords and no containers, so the dispatcher has matched every argument's layout.


def recovery(
    compilation: Compilation, deviated: Callable[[], None], has_function: bool = True
) -> Callable[[Exception], object]:
    """What to do when a program raises.

    A failed check or library call leaves the arguments untouched, so the plain function can then
    raise its own error. That holds unless an earlier epoch has written to them, or a GPU is
    reporting the failure of an earlier call."""
    graph, placement, failure = compilation.graph, compilation.placement, compilation.failures
    wrote_early, early = graph.epoch > 0, {node.id + 1 for node in graph.effects if not node.epoch}

    def recover(error: Exception) -> object:
        is_final = MemoryError | StridewiseError if placement.target.gpu else MemoryError
        if isinstance(error, is_final) or came_from_handler(error):
            raise error
        if isinstance(error, Deviation):
            deviated()
        failed_early = error.args[0] in early if isinstance(error, CheckFailed) else False
        untouched = vars(error).pop("before_writes", failed_early) or not wrote_early
        reproducible = isinstance(error, Deviation) or not placement.is_asynchronous
        if has_function and untouched and reproducible:
            return PLAIN
        if isinstance(error, CheckFailed):
            raise failure(error) from None
        if isinstance(error, Deviation):
            late = "after overlapping arguments were written; pass separate arrays"
            saved = "and a saved program can't follow a shape that depends on data; run the function itself"
            raise StridewiseError(f"{error}, {late if has_function else saved}") from None
        raise error

    return recover


def compiled_entry(compilation: TracedCompilation, form: Form, deviated: Callable[[], None]) -> Entry:
    trace, script = compilation.trace, compilation.trace.script
    run, recover = script.constant(compilation.runner()), script.constant(recovery(compilation, deviated))
    _guard_arrays(trace, form, compilation.placement.arrays)
    return _define(script, form, [*_error_state(script), *_running(trace, run, recover)])


def planned_entry(
    trace: Trace,
    arity: int,
    given: Sequence[int],
    known: Mapping[Any, Any],
    find: Callable[..., Any],
    has_function: bool,
) -> Entry:
    """For a trace that has a plan for each layout of the arrays in the `given` slots, or True where it
    has none. Those that are not `known` by their signature come from `find(sizes, *arrays)`."""
    script = trace.script.copy()
    variables = [script.inputs[slot].variable for slot in given]
    arrays, signature = ", ".join(variables), script.constant(runtime().signature)
    sizes = "".join(f"{x.variable}, " for slot, x in enumerate(script.inputs) if x.variable == f"x{slot}")
    for slot, variable in zip(given, variables, strict=True):
        _guard_unusual_dtype(script, trace.layouts[slot].dtype, variable, script.inputs[slot].label)
    body = [
        f"plan = {script.constant(known.get)}({signature}({arrays}))",
        f"if plan is None: plan = {script.constant(find)}(({sizes}), {arrays})",
        "if plan is True: return MISS",
        *(f"if plan.overlaps({operands}): return MISS" for operands in _overlap_tests(trace, variables)),
        *(_error_state(script) if has_function else ()),
        *_running(replace(trace, script=script), "plan.run", "plan.recover"),
    ]
    return _define(script, Form(arity, False, True), body)


def _error_state(script: Script) -> list[str]:
    usual = script.constant(None if traps_errors() else error_state.get())
    return [
        f"if {script.constant(error_state.get)}() is not {usual} and {script.constant(traps_errors)}():",
        "    return PLAIN",
    ]


def _running(trace: Trace, run: str, recover: str) -> list[str]:
    script, results = trace.script, "".join(f"r{k}, " for k in range(len(trace.outputs)))
    return [
        "try:",
        f"    ({results}) = {run}({', '.join(given.variable for given in script.inputs)})",
        "except Exception as error:",
        f"    return {recover}(error)",
        *(
            f"r{k} = {script.constant(out.convert)}(r{k})"
            for k, out in enumerate(trace.outputs)
            if out.convert
        ),
        f"return {trace.result}",
    ]


def plain_entry(script: Script, form: Form) -> Entry:
    """Claims the calls that would take a trace as far as the point where it was refused."""
    return _define(script, form, ["return PLAIN"])


def unguarded_entry(script: Script, form: Form) -> Entry:
    """Tells whether a call passes a script's guards, and lets the errors of its arithmetic through."""
    entry = _define(script, form, ["return PLAIN"], caught="()")
    return lambda args, kwargs: entry(args, kwargs) is PLAIN


def _guard_arrays(trace: Trace, form: Form, arrays: Arrays) -> None:
    """The layouts that the dispatcher has not matched, and overlap."""
    script, signature, overlaps = trace.script, arrays.signature, arrays.overlaps
    matched = {f"a{k}" for k in range(form.positional) if form.flat}
    if others := [source for source in trace.arrays if source.variable not in matched]:
        expected = script.constant(signature(*(source.value for source in others)))
        variables = ", ".join(source.variable for source in others)
        script.require(f"{script.constant(signature)}({variables}) == {expected}", "the layout of an array")
    for value, variable, label in trace.arrays:
        _guard_unusual_dtype(script, value.dtype, variable, label)
    for operands, label in _overlap_tests(trace, [source.variable for source in trace.arrays]).items():
        script.require(f"not {script.constant(overlaps)}({operands})", f"what {label} overlaps")


def _guard_unusual_dtype(script: Script, dtype: np.dtype[Any], variable: str, label: str) -> None:
    """A signature does not tell one record or date from another."""
    if dtypes.from_numpy(dtype) is None and dtype.kind != "c":
        script.require(f"{variable}.dtype == {script.constant(dtype)}", label)


def _overlap_tests(trace: Trace, arrays: Sequence[str]) -> dict[str, str]:
    """For each written array that must lie apart, itself and then the others; with its label."""
    written = dict.fromkeys(node.args[1] for node in trace.graph.effects if node.op == "write")
    apart = [
        trace.script.inputs[argument.attr] for argument in written if argument not in trace.graph.tangled
    ]
    return {", ".join(dict.fromkeys([given.variable, *arrays])): given.label for given in apart}


def _define(script: Script, form: Form, body: list[str], caught: str = "Exception") -> Entry:
    unpacking = f"({''.join(f'a{k}, ' for k in range(form.positional))}) = args"
    guards = [unpacking, *([] if form.flat or form.keywords else ["if kwargs: return MISS"]), *script.lines]
    handler = [f"except {caught} as error:", "    return missed(error)"]
    lines = ["try:", *(f"    {line}" for line in guards), *handler, *body]
    namespace = {**script.constants, "__name__": __name__, "MISS": MISS, "PLAIN": PLAIN, "missed": _missed}
    exec(_compile("\n    ".join(["def entry(args, kwargs):", *lines])), namespace)
    entry: Entry = namespace.pop("entry")
    # Entries of different sizes share their text, but the interpreter specialises code to one namespace.
    entry.__code__ = entry.__code__.replace()
    return entry


def _missed(error: Exception) -> object:
    """A guard that raises has failed, unless it was only interrupted."""
    if came_from_handler(error):
        raise error
    return MISS


@functools.lru_cache(maxsize=64)
def _compile(source: str) -> CodeType:
    return compile(source, "<stridewise entry>", "exec")
