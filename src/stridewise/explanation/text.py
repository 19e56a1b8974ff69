"""A compilation as a short report: what fused, what did not, how each operand is loaded, and why."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator

from stridewise.explanation.parts import Explanation, Part, ops_of
from stridewise.fusion.plan import Step
from stridewise.ir.graph import Node, Origin
from stridewise.ir.sizes import hint
from stridewise.schedule.launch import Launch

LOG = logging.getLogger("stridewise")

_MOST_DESCRIBED = 12
_TEMPLATES = {
    "tile": "one pass over tiles",
    "rows": "row by row, each kept on chip between its passes",
    "columns": "in strips of columns, each kept on chip between its passes",
    "matmul": "a generated matrix product, so that the work on its result fuses",
    "split": "each task reduces its share, and a later kernel combines the shares",
}
_CHORES = {
    "conform": "checks the layout of a library's result, and copies it only if that differs",
    "conform_all": "checks the layouts of the inputs, and copies only those that differ",
    "constant": "gives a constant of the graph",
    "_seed": "draws the seed of a dropout mask",
}


class Report(str):
    """Text that shows as itself in a terminal or a notebook."""

    def __repr__(self) -> str:
        return str(self)


def report(explanation: Explanation) -> Report:
    """Repeats share an entry. Of many kernels, only those that do the most work are described in full."""
    kernels: dict[Hashable, list[Part]] = {}
    calls: dict[Hashable, list[Part]] = {}
    for part in explanation.parts:
        if isinstance(part.work, Launch):
            kernels.setdefault(part.likeness, []).append(part)
        else:
            calls.setdefault((part.name, why_called(part)), []).append(part)
    heaviest = sorted(kernels.values(), key=_weight, reverse=True)[:_MOST_DESCRIBED]
    paragraphs, lighter = [[heading(explanation)]], []
    if sizes := explanation.planned_sizes:
        paragraphs[0].append(f"  It serves many sizes. Its plan and these figures are for {sizes}.")
    for parts in kernels.values():
        title = f"{_title(parts)} fuses {', '.join(ops_of(parts[0]))}"
        if parts in heaviest:
            paragraphs.append([title, *(f"  {line}" for line in details(explanation, parts[0]))])
        else:
            lighter.append(f"  {title}")
    paragraphs.append(["The other kernels do less work:", *lighter] if lighter else [])
    paragraphs.append([f"{_title(parts)} {why_called(parts[0])}" for parts in calls.values()])
    return Report("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def _title(parts: list[Part]) -> str:
    where = places(line for part in parts for line in part.lines)
    return parts[0].name + f" x{len(parts)}" * (len(parts) > 1) + f" ({where})" * bool(where)


def _weight(parts: list[Part]) -> int:
    launches = [part.work for part in parts if isinstance(part.work, Launch)]
    return sum(hint(launch.work) + hint(launch.traffic) for launch in launches)


def log(explanation: Explanation) -> None:
    """Tell of a new compilation: in a line at the level INFO, and in full at DEBUG."""
    if LOG.isEnabledFor(logging.DEBUG):
        LOG.debug("compiled %s", report(explanation))
    elif LOG.isEnabledFor(logging.INFO):
        LOG.info("compiled %s", heading(explanation))


def heading(explanation: Explanation) -> str:
    target, parts = explanation.compilation.target, explanation.parts
    kinds = Counter(part.kind for part in parts if not is_chore(part))
    distinct = len({part.name for part in parts if part.kind == "kernel"})
    counts = [
        count(kinds["kernel"], "kernel") + f" ({distinct} distinct)" * (distinct < kinds["kernel"]),
        count(kinds["library"], "library call"),
        *[count(kinds["fallback"], "fallback")] * bool(kinds["fallback"]),
    ]
    machine = f"{target.cpu} with {8 * target.vector_bytes}-bit vectors"
    return f"{explanation.name}: {', '.join(counts)}, for {machine}"


def is_chore(part: Part) -> bool:
    """Whether it is a call of Stridewise's own, which the user did not write."""
    return part.kind != "kernel" and part.name in _CHORES


def why_called(part: Part) -> str:
    assert isinstance(part.work, Node)
    callee = part.work.attr
    if callee.name in _CHORES:
        return _CHORES[callee.name]
    if callee.deliberate:
        return f"runs in its library: {callee.why or 'the library is the right tool'}"
    return f"runs in its library: a fallback, as {callee.why or 'no kernel can do it'}"


def details(explanation: Explanation, part: Part) -> Iterator[str]:
    """Of a kernel."""
    launch = part.work
    assert isinstance(launch, Launch)
    tasks, traffic = count(hint(launch.tasks), "task"), in_units(hint(launch.traffic), "B")
    yield f"schedule: {_TEMPLATES[launch.template]}; {tasks}, moving {traffic}"
    if launch.block:
        threads, shared, cluster = hint(tuple(launch.block))
        clusters = f", in clusters of {cluster}" * (cluster > 1)
        yield f"blocks: {threads} threads, {shared:,} shared bytes{clusters}"
    operands: dict[str, list[str]] = {}
    for buffer, walks in launch.loads.items():
        ways = [walk.value for walk in walks]
        ways += [f"no TMA, as {launch.bulk_refusals[buffer]}"] if buffer in launch.bulk_refusals else []
        how = f"{explanation.mechanism(launch, buffer)} loads: {'; '.join(ways)}"
        operands.setdefault(how, []).append(shortened(explanation.label(buffer)))
    for how, labels in operands.items():
        yield f"reads {few(dict.fromkeys(labels), 4)} by {how}"
    yield from _refusals(explanation, part.step)


def shortened(label: str) -> str:
    """A parameter deep in a model is known by the end of its path."""
    return label if label.count(".") < 3 else "..." + ".".join(label.split(".")[-2:])


def _refusals(explanation: Explanation, step: Step) -> Iterator[str]:
    needed = set(map(Step.current, step.after)) - {step}
    reasons = {
        other.current(): reason for other, reason in step.refusals.items() if other.current() in needed
    }
    others: dict[str, dict[str, None]] = {}
    for part in explanation.parts:
        if part.step in reasons:
            others.setdefault(reasons[part.step], {})[part.name] = None
    for reason, names in others.items():
        yield f"not fused with {few(names, 3)}: {reason}"


def places(origins: Iterable[Origin]) -> str:
    lines: dict[str, list[str]] = {}
    for origin in sorted(set(origins)):
        lines.setdefault(os.path.basename(origin.file), []).append(str(origin.line))
    return few([f"{file}:{few(numbers, 8, ',')}" for file, numbers in lines.items()], 3, "; ")


def few(items: Collection[str], most: int, separator: str = ", ") -> str:
    return separator.join(list(items)[:most]) + f" and {len(items) - most} more" * (len(items) > most)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def in_units(value: float, unit: str) -> str:
    """To three digits, with a decimal prefix."""
    value = float(f"{value:.3g}")
    scales = zip(("T", "G", "M", "k", "", "m", "u", "n"), range(12, -12, -3), strict=True)
    prefix, power = next(((prefix, power) for prefix, power in scales if value >= 10**power), ("", 0))
    return f"{value / 10**power:g} {prefix}{unit}"
