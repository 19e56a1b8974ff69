"""What a profile found, and its text."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from stridewise.diagnostics import ceilings, page
from stridewise.explanation.parts import Explanation, Part
from stridewise.explanation.text import in_units, places

_MOST_ROWS = 15


@dataclass(frozen=True)
class Row:
    """A kernel or a library call. The figures are totals over the `runs` that it has in one call."""

    parts: list[Part] = field(repr=False)
    runs: int
    seconds: float
    bytes: int
    operations: int

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def kind(self) -> str:
        """One of "kernel", "library" and "fallback"."""
        return self.parts[0].kind


@dataclass
class Section:
    """One compiled program's rows, slowest first."""

    explanation: Explanation
    rows: list[Row]

    def __post_init__(self) -> None:
        self.bandwidth = ceilings.bandwidth(self.explanation.compilation.placement.arrays)

    def share_of_bandwidth(self, row: Row) -> float:
        return row.bytes / row.seconds / self.bandwidth


@dataclass(repr=False)
class Profile:
    """Print it, show it in a notebook, or `save` it as a web page. Times are medians, in seconds."""

    HEADINGS: ClassVar = ("time", "share", "runs", "bytes", "bandwidth", "ops/s")
    WHERE: ClassVar = {
        "kernel": "in kernels",
        "library": "in library calls",
        "fallback": "in fallbacks",
        "outside": "outside compiled code",
    }

    name: str
    seconds: float
    plain_seconds: float | None  # None if the call runs a loaded program, which has no plain function.
    sections: list[Section]
    notes: list[str]

    @property
    def rows(self) -> list[Row]:
        return [row for section in self.sections for row in section.rows]

    @property
    def total(self) -> float:
        """What shares are of. Steps that are timed apart may add up to more than the whole call."""
        return max(self.seconds, sum(row.seconds for row in self.rows))

    def split(self) -> dict[str, float]:
        """The share of the time in each kind of row, and "outside" any."""
        shares = dict.fromkeys(("kernel", "library", "fallback"), 0.0)
        for row in self.rows:
            shares[row.kind] += row.seconds / self.total
        return shares | {"outside": max(1 - sum(shares.values()), 0)}

    def cells(self, section: Section, row: Row) -> tuple[str, ...]:
        return (
            in_units(row.seconds, "s"),
            f"{row.seconds / self.total:.1%}",
            f"{row.runs:,}",
            in_units(row.bytes, "B") if row.bytes else "",
            f"{section.share_of_bandwidth(row):.0%}" if row.bytes else "",
            in_units(row.operations / row.seconds, "") if row.operations else "",
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file, which needs no other and no network."""
        Path(path).write_bytes(page.document(self).encode(errors="replace"))

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def __repr__(self) -> str:
        times = f"{in_units(self.seconds, 's')} a call"
        if plain := self.plain_seconds:
            times += f", against {in_units(plain, 's')} uncompiled ({plain / self.seconds:.2f}x)"
        split = ", ".join(f"{share:.0%} {self.WHERE[kind]}" for kind, share in self.split().items() if share)
        lines = [f"{self.name}: {times}", split, *self.notes]
        return "\n".join([*lines, *(line for section in self.sections for line in self._table(section))])

    def _table(self, section: Section) -> Iterator[str]:
        shown, rest = section.rows[:_MOST_ROWS], section.rows[_MOST_ROWS:]
        table = [self.HEADINGS, *(self.cells(section, row) for row in shown)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        names = ["", *map(_label, shown)]
        yield ""
        yield f"{section.explanation.name}, where memory gives {in_units(section.bandwidth, 'B/s')}"
        for cells, name in zip(table, names, strict=True):
            yield f"  {'  '.join(map(str.rjust, cells, widths))}  {name}".rstrip()
        if rest:
            share = sum(row.seconds for row in rest) / self.total
            yield f"  and {len(rest)} more, with {share:.1%} of the time"


def _label(row: Row) -> str:
    return f"{row.name}{' (fallback)' * (row.kind == 'fallback')}  {places(row.parts[0].lines)}"
