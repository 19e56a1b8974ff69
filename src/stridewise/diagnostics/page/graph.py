"""Draws a program: a box for each step, with the ops that it fuses inside. Repeated layers are drawn once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stridewise.diagnostics.page.markup import Markup, drawing, path, tag, text_width
from stridewise.explanation.parts import Explanation, Part, op_name, ops_of, prominence
from stridewise.explanation.text import few, in_units, is_chore, places, shortened
from stridewise.ir.graph import Node

if TYPE_CHECKING:
    from stridewise.diagnostics.table import Section

_WIDTH, _LEFT, _RIGHT = 960, 70, 900
_PADDING, _GAP, _TITLE = 12, 18, 30  # In a box, between boxes, and the height of a box's heading.
_CHIP, _PITCH, _STRIDE = 20, 26, 20  # An op's height, the distance between rows, the gap between columns.
_MOST_BOXES, _MOST_ROWS, _TITLE_LETTERS = 120, 6, 96
_KINDS = {"kernel": "", "library": "library call  ", "fallback": "fallback  "}


@dataclass(eq=False)
class _Chip:
    """An op as the user wrote it, or an argument."""

    name: str
    operands: dict[_Chip, None] = field(default_factory=dict)
    is_argument: bool = False
    column: int = 0
    x: float = 0
    y: float = 0

    @property
    def width(self) -> float:
        return text_width(self.name) + 14


def graph(section: Section) -> Markup:
    explanation = section.explanation
    parts = [part for part in explanation.parts if not is_chore(part)]
    seconds = {part: row.seconds / row.runs for row in section.rows for part in row.parts if row.runs}
    spans: dict[Part, tuple[float, float]] = {}  # The top and bottom of the box that stands for each.
    shapes, y, drawn = list[Markup](), 4.0, 0
    for start, length, repeats in _repetitions([part.likeness for part in parts]):
        block, top = parts[start : start + length], y
        for offset, part in enumerate(block[: max(_MOST_BOXES - drawn, 0)]):
            box, height = _box(explanation, part, seconds.get(part, 0), y)
            shapes += [*_arrows(explanation, part, spans, y), box]
            spans |= dict.fromkeys(parts[start + offset : start + length * repeats : length], (y, y + height))
            y, drawn = y + height + _GAP, drawn + 1
        if repeats > 1 and y > top:
            shapes.append(path("bracket", "M", _RIGHT + 6, top, "h 6 V", y - _GAP, "h -6"))
            shapes.append(tag("text.strong", f"\N{MULTIPLICATION SIGN}{repeats}", x=_RIGHT + 18, y=top + 19))
    if left_out := len(parts) - len(spans):
        shapes.append(tag("text.muted", f"and {left_out:,} more steps", x=_LEFT, y=y + 6))
    return drawing(f"The steps of {explanation.name}", _WIDTH, y + _GAP * bool(left_out), *shapes)


def _repetitions(items: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Covers a sequence with blocks: where each starts, its length, and how many times it comes in a row."""
    start = 0
    while start < len(items):
        best = 1, 1
        for length in range(1, (len(items) - start) // 2 + 1):
            matched = 0
            while (at := start + matched) + length < len(items) and items[at] == items[at + length]:
                matched += 1
            if matched // length * length > best[0] * (best[1] - 1):
                best = length, matched // length + 1
        yield start, *best
        start += best[0] * best[1]


def _arrows(
    explanation: Explanation, part: Part, spans: dict[Part, tuple[float, float]], y: float
) -> Iterator[Markup]:
    """From the box just above, straight down; from any other, round the left side."""
    sources = explanation.sources(part)
    for _, bottom in dict.fromkeys(spans[source] for source in sources if source in spans):
        if bottom + _GAP == y:
            yield path("flow", "M", _LEFT + 28, bottom, "V", y, "m -4 -6 l 4 6 l 4 -6")
        else:
            bulge = _LEFT - min(14 + (y - bottom) / 7, 1.25 * _LEFT)
            curve = "C", bulge, bottom - 10, bulge, y + 15, _LEFT - 7, y + 15
            yield path("flow", "M", _LEFT, bottom - 10, *curve, "h 7 m -6 -4 l 6 4 l -6 4")


def _box(explanation: Explanation, part: Part, seconds: float, y: float) -> tuple[Markup, float]:
    inside: list[Markup] = []
    height = float(_TITLE)
    if part.kind == "kernel":
        chips = _chips(explanation, part)
        if not _lay_out(chips):
            chips = _chips(explanation, part, with_arguments=False)
        if not _lay_out(chips):  # There is room only to list the ops.
            chips = [_Chip(few(ops_of(part), 14)[:108])]
        inside = [*(_edge(a, b) for b in chips for a in b.operands), *map(_chip, chips)]
        height += max((chip.y + _PITCH + 6 for chip in chips), default=0)
    name, kind = part.name[:_TITLE_LETTERS], _KINDS[part.kind]
    where = (kind + places(part.lines))[: _TITLE_LETTERS - len(name)]
    shapes = [
        tag(f"rect.box.{part.kind}", width=_RIGHT - _LEFT, height=height, rx=7),
        tag("text", tag("tspan.strong", name), tag("tspan.muted", where, dx=12), x=_PADDING, y=19),
        tag("text.end", in_units(seconds, "s"), x=_RIGHT - _LEFT - _PADDING, y=19),
        tag("g", *inside, transform=f"translate({_PADDING} {_TITLE + 2})"),
    ]
    return tag("g", *shapes, transform=f"translate({_LEFT} {y})"), height


def _chips(explanation: Explanation, part: Part, with_arguments: bool = True) -> list[_Chip]:
    """Operands first. The primitives of one of PyTorch's ops share a chip, and views have none."""
    chips: list[_Chip] = []
    arguments: dict[str, _Chip] = {}
    ends: dict[Node, dict[_Chip, None]] = {}  # The chips that each node's value comes from.
    last: tuple[Node, _Chip] | None = None
    for node in part.nodes:
        operands: dict[_Chip, None] = {}
        for arg in node.args:
            if with_arguments and arg.op == "read" and arg.args[0].op == "argument":
                name = shortened(explanation.labels[arg.args[0].attr])[-24:]
                ends[arg] = {arguments.setdefault(name, _Chip(name, is_argument=True)): None}
            operands |= ends.get(arg, {})
        if prominence(node):
            if not (last and node.origin and node.origin.op and _same_op(node, last[0])):
                chips.append(_Chip(op_name(node)))
            last = node, chips[-1]
            chips[-1].operands |= {chip: None for chip in operands if chip is not chips[-1]}
            operands = {chips[-1]: None}
        ends[node] = operands
    return [*arguments.values(), *chips]


def _same_op(a: Node, b: Node) -> bool:
    return a.origin == b.origin and op_name(a) == op_name(b)


def _lay_out(chips: list[_Chip]) -> bool:
    """Each op goes in the column after its operands, and each argument just before its first use."""
    for chip in chips:
        chip.column = max((operand.column + 1 for operand in chip.operands), default=0)
    for chip in (chip for chip in chips if chip.is_argument):
        chip.column = min((user.column - 1 for user in chips if chip in user.operands), default=0)
    x, counts = 0.0, Counter(chip.column for chip in chips)
    for column in sorted(counts):
        members = sorted((chip for chip in chips if chip.column == column), key=lambda chip: chip.is_argument)
        for row, chip in enumerate(members):
            chip.x, chip.y = x, row * _PITCH
        x += max(chip.width for chip in members) + _STRIDE
    return x - _STRIDE <= _RIGHT - _LEFT - 2 * _PADDING and max(counts.values(), default=0) <= _MOST_ROWS


def _edge(a: _Chip, b: _Chip) -> Markup:
    """One that skips columns along a row dips under the chips between."""
    if b.column - a.column > 1 and a.y == b.y:
        start, end, y = a.x + a.width / 2, b.x + b.width / 2, a.y + _CHIP
        return path("edge", "M", start, y, "q 0 5 8 5 H", end - 8, "q 8 0 8 -5")
    (left, y0), (right, y1) = (a.x + a.width, a.y + _CHIP / 2), (b.x, b.y + _CHIP / 2)
    return path("edge", "M", left, y0, "H", right - _STRIDE, "c 10 0 10", y1 - y0, _STRIDE, y1 - y0)


def _chip(chip: _Chip) -> Markup:
    kind, radius = ("argument", _CHIP / 2) if chip.is_argument else ("op", 4)
    box = tag(f"rect.{kind}", x=chip.x, y=chip.y, width=chip.width, height=_CHIP, rx=radius)
    return tag("g", box, tag("text.middle", chip.name, x=chip.x + chip.width / 2, y=chip.y + 14))
