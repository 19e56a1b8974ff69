"""The roofline chart: each step's operations a second against its operations a byte, on log scales."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from stridewise.diagnostics import ceilings
from stridewise.diagnostics.page.markup import Markup, drawing, path, tag, text_width
from stridewise.explanation.text import in_units

if TYPE_CHECKING:
    from stridewise.diagnostics.table import Profile, Row

_WIDTH, _HEIGHT = 960, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 944, 12, 336
_MOST_LABELS, _LONGEST_LABEL = 6, 30
_FEW_DECADES = 4
_NEGLIGIBLE = 0.002  # Of the time. Such steps would stretch the axes.

Box = tuple[float, float, float, float]  # Left, top, right, bottom.


class _Scale(NamedTuple):
    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        return self.start + (self.end - self.start) * math.log(value / self.low, self.high / self.low)

    def ticks(self) -> list[float]:
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
        steps = (1, 2, 5) if len(powers) <= _FEW_DECADES else (1,)
        return [
            tick
            for power in powers
            for step in steps
            if self.low <= (tick := step * 10.0**power) <= self.high
        ]


def roofline(profile: Profile) -> Iterator[Markup]:
    rows = sorted((row for row in profile.rows if row.operations and row.bytes), key=lambda row: -row.seconds)
    rows = [row for row in rows if row.seconds >= _NEGLIGIBLE * profile.total] or rows
    if not rows:
        return
    section = profile.sections[0]
    intensities, speeds = [r.operations / r.bytes for r in rows], [r.operations / r.seconds for r in rows]
    peak = max(ceilings.arithmetic(section.explanation.compilation.placement.arrays), *speeds)
    ridge = peak / section.bandwidth
    x = _Scale(min(*intensities, ridge / 10) / 2, max(*intensities, ridge * 3) * 3, _LEFT, _RIGHT)
    y = _Scale(min(*speeds, x.low * section.bandwidth) / 2, peak * 2, _BOTTOM, _TOP)
    corner = x(ridge), y(peak)
    roof = "M", _LEFT, y(x.low * section.bandwidth), "L", *corner, "H", _RIGHT
    slope = math.degrees(math.atan2(corner[1] - y(x.low * section.bandwidth), corner[0] - _LEFT))
    along = f"translate({corner[0]:.1f} {corner[1]:.1f}) rotate({slope:.1f})"
    spots = [
        (x(a), y(b), 3 + 14 * math.sqrt(row.seconds / profile.total))
        for row, a, b in zip(rows, intensities, speeds, strict=True)
    ]
    yield tag("h2", "Roofline")
    yield tag(
        "p.aside",
        "A step near the slope is limited by memory, and one near the top by arithmetic. One above the slope "
        "found its data in the cache. Larger dots take more of the time.",
    )
    yield drawing(
        "Roofline chart",
        _WIDTH,
        _HEIGHT,
        path("under", *roof, "V", _BOTTOM, "H", _LEFT, "Z"),
        *_axes(x, y),
        path("roof", *roof),
        tag("text.muted.end", f"memory: {in_units(section.bandwidth, 'B/s')}", x=-16, y=-8, transform=along),
        tag("text.muted.end", f"best measured: {in_units(peak, 'op/s')}", x=_RIGHT - 6, y=_TOP + 14),
        *(_dot(row, *spot) for row, spot in zip(rows, spots, strict=True)),
        *_labels(rows, spots, (corner[0], corner[1] - 1, _RIGHT, corner[1] + 1)),
    )


def _axes(x: _Scale, y: _Scale) -> Iterator[Markup]:
    for tick in x.ticks():
        yield path("grid", "M", x(tick), _TOP, "V", _BOTTOM)
        yield tag("text.muted.middle", f"{tick:g}", x=x(tick), y=_BOTTOM + 16)
    for tick in y.ticks():
        yield path("grid", "M", _LEFT, y(tick), "H", _RIGHT)
        yield tag("text.muted.end", in_units(tick, ""), x=_LEFT - 8, y=y(tick) + 4)
    yield tag("text.muted.middle", "operations a byte", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 8)
    yield tag("text.muted.middle", "operations a second", x=-_BOTTOM / 2, y=14, transform="rotate(-90)")


def _dot(row: Row, x: float, y: float, radius: float) -> Markup:
    rates = in_units(row.operations / row.seconds, "op/s"), in_units(row.bytes / row.seconds, "B/s")
    tip = tag("title", f"{row.name}: {in_units(row.seconds, 's')}, {', '.join(rates)}")
    return tag(f"circle.{row.kind}", tip, cx=x, cy=y, r=radius)


def _labels(rows: list[Row], spots: list[tuple[float, float, float]], roof: Box) -> Iterator[Markup]:
    """The slowest steps' names, each in the nearest free place, with a line to its dot."""
    taken = [roof, *((x - radius, y - radius, x + radius, y + radius) for x, y, radius in spots)]
    for row, (x, y, radius) in zip(rows[:_MOST_LABELS], spots, strict=False):
        name = row.name.removeprefix("aten.").strip("_")
        name = name if len(name) <= _LONGEST_LABEL else f"...{name[-_LONGEST_LABEL:]}"
        width = text_width(name)
        options = [
            (left, y + drop - 8, left + width, y + drop + 8)
            for left in (x + radius + 6, x - radius - 6 - width)
            for drop in range(0, 140, 18)
        ]
        if box := next((box for box in options if _is_free(box, taken)), None):
            taken.append((box[0] - 12, box[1], box[2] + 12, box[3]))
            yield path("leader", "M", x, y, "L", box[0] - 2 if box[0] > x else box[2] + 2, box[1] + 8)
            yield tag("text.halo", name, x=box[0], y=box[1] + 12)


def _is_free(box: Box, taken: list[Box]) -> bool:
    left, top, right, bottom = box
    inside = left >= _LEFT and right <= _RIGHT and bottom <= _BOTTOM
    return inside and not any(left < r and a < right and top < b and t < bottom for a, t, r, b in taken)
