"""Checks a call twice over: each kernel against the graph, and all that it gives against the plain call."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stridewise.diagnostics.audit import Audit, Findings, draws_for
from stridewise.diagnostics.differences import Difference, first_difference, float_limits
from stridewise.diagnostics.memory import copy_to_host
from stridewise.diagnostics.rehearsal import Rehearsal
from stridewise.dispatch.libraries import is_array, is_plain_array, is_tensor, layout_of
from stridewise.errors import StridewiseError
from stridewise.explanation.parts import Explanation, Part
from stridewise.explanation.text import count, places
from stridewise.explanation.watch import Watcher
from stridewise.frontend.numpy.geometry import significant_strides
from stridewise.ir.interpret import Array

_LIBRARY_ERROR = 4  # Epsilons of a tensor's largest element: PyTorch's own kernels vary with the layout.


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
    """True if nothing differs. Otherwise `kernel` names the first kernel that is wrong, if one is."""

    ok: bool
    text: str
    kernel: str | None = None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.text


class _Outcome:
    """All that a run gave or changed: `arrays` has copies of the numbers, and `forms` all the rest."""

    def __init__(self, rehearsal: Rehearsal, watcher: Watcher | None) -> None:
        results = dict(_flatten("the result", rehearsal.run(watcher)))
        self.forms = {label: _form(value) for label, value in results.items()}
        values = {label: x for label, x in results.items() if _is_numeric(x)} | rehearsal.snapshot.changes()
        self.arrays = {label: copy_to_host(value) for label, value in values.items()}
        self.floors = {
            k: _floor(self.arrays[k]) for k, x in values.items() if is_tensor(x) and x.is_floating_point()
        }


def compare(rehearsal: Rehearsal) -> Verdict:
    findings = Findings()
    auditor = Watcher(lambda explanation: Audit(explanation, findings))
    with rehearsal:
        rehearsal.run()
        rehearsal.run(auditor)
        rehearsal.require_compiled(findings.programs, auditor)
        if findings.fault:
            return _blame(rehearsal.name, *findings.fault)
        kernels = f"{count(findings.kernels, 'kernel')} checked, and none differs from the traced graph"
        if any(part.name == "_seed" for program in findings.programs for part in program.parts):
            why = "compiled dropout draws other masks. Check in eval mode too"
            return Verdict(True, f"{rehearsal.name}: {kernels}. The results were not compared, as {why}.")
        compiled, plain = _Outcome(rehearsal, None), _Outcome(rehearsal, plainly := Watcher(None))
        _require_repeatable(rehearsal, plain)
        if problem := _difference(rehearsal, compiled, plain, _noisy_runs(rehearsal, auditor, findings)):
            text = f"{rehearsal.name} differs from the plain function: {problem}."
            return Verdict(False, f"{text}\n{kernels}, so the trace is at fault.")
    if plainly.notes:
        return Verdict(True, "\n".join([f"{rehearsal.name}: {kernels}.", *plainly.notes]))
    notes = [note for note in auditor.notes if "ran uncompiled" in note]
    summary = (
        f"{rehearsal.name} agrees with the plain function in {count(len(plain.arrays), 'array')}; {kernels}."
    )
    return Verdict(True, "\n".join([summary, *notes]))


def _blame(name: str, program: Explanation, parts: list[Part], difference: Difference) -> Verdict:
    kernels, where = " with ".join(dict.fromkeys(part.name for part in parts)), places(parts[0].lines)
    step = f"step {program.parts.index(parts[0]) + 1} of {len(program.parts)} in {program.name}"
    text = f"{name} is compiled wrongly. The first kernel that differs is {kernels} ({where}), {step}."
    return Verdict(False, f"{text}\nIt is wrong {difference}.", parts[0].name)


def _noisy_runs(rehearsal: Rehearsal, auditor: Watcher, findings: Findings) -> Iterator[dict[str, Array]]:
    """Noise from the kernels passes through library calls, graph breaks and the backward pass as it is."""
    for draw in draws_for(part for program in findings.programs for part in program.parts):
        findings.draw = draw
        with contextlib.suppress(Exception):  # It may have tipped an index out of range.
            yield _Outcome(rehearsal, auditor).arrays


def _difference(
    rehearsal: Rehearsal, compiled: _Outcome, plain: _Outcome, draws: Iterator[dict[str, Array]]
) -> str | None:
    for label in plain.forms | compiled.forms:
        expected, found = (outcome.forms.get(label, "nothing") for outcome in (plain, compiled))
        if found != expected:
            return f"for {label}, expected {expected}, found {found}"
    rehearsal.snapshot.restore()
    for outcome, other in ((plain, compiled), (compiled, plain)):
        for label in other.arrays.keys() - outcome.arrays.keys():  # This run left it alone.
            before = rehearsal.snapshot.arrays.get(label)
            outcome.arrays[label] = (
                np.zeros_like(other.arrays[label]) if before is None else copy_to_host(before)
            )
    for label, array in plain.arrays.items():
        if array.shape != compiled.arrays[label].shape:
            return f"for {label}, expected shape {array.shape}, found {compiled.arrays[label].shape}"
    difference = first_difference(compiled.arrays, plain.arrays, compiled.arrays, draws, plain.floors)
    return f"{difference.key} is wrong {difference}" if difference else None


def _require_repeatable(rehearsal: Rehearsal, plain: _Outcome) -> None:
    if problem := _difference(rehearsal, _Outcome(rehearsal, Watcher(None)), plain, iter(())):
        raise StridewiseError(
            f"expected a call that gives the same results each time, but two plain runs of {rehearsal.name} "
            f"differ: {problem}. Draw its data outside it, and pass that in."
        )


def _flatten(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, Mapping)):
        for field in dataclasses.fields(value):
            yield from _flatten(f"{label}.{field.name}", getattr(value, field.name))
    elif isinstance(value, (tuple, list, Mapping)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(f"{label}[{key!r}]", item)
    else:
        yield label, value


def _is_numeric(value: Any) -> bool:
    return is_array(value) or isinstance(value, (np.generic, int, float, complex))


def _form(value: Any) -> str:
    kind = type(value).__name__
    if not is_plain_array(value):
        return repr(value) if isinstance(value, (str, bytes)) else kind
    layout = layout_of(value)
    return f"{kind} of {layout.dtype}, shape {layout.shape}, byte strides {significant_strides(layout)}"


def _floor(array: Array) -> float:
    largest = np.abs(array[np.isfinite(array)].astype(float)).max(initial=0)
    return _LIBRARY_ERROR * float(float_limits(array.dtype).eps) * float(largest)
