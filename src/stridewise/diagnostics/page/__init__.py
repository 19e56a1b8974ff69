"""A profile as a web page, with no script and nothing to fetch.

markup       builds elements, and escapes all text
roofline     each step's speed against the machine's limits
graph        the steps in order, with what each kernel fuses
"""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator
from importlib import resources
from typing import TYPE_CHECKING

from stridewise.codegen import machine
from stridewise.diagnostics.page.graph import graph
from stridewise.diagnostics.page.markup import Markup, tag
from stridewise.diagnostics.page.roofline import roofline
from stridewise.explanation import text
from stridewise.explanation.parts import Part, ops_of
from stridewise.explanation.text import in_units, places
from stridewise.runtime.kernels import llvm_text
from stridewise.schedule.launch import Launch

if TYPE_CHECKING:
    from stridewise.diagnostics.table import Profile, Row, Section

_HEAD = """<meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
_ROWS_IN_SIGHT = 15


def document(profile: Profile) -> str:
    head = tag("head", Markup(_HEAD), tag("title", f"{profile.name}: Stridewise profile"))
    body = tag("body", fragment(profile), style="margin:0")
    return "<!doctype html>\n" + tag("html", head, body, lang="en")


def fragment(profile: Profile) -> Markup:
    """Its style applies only within it, so it can stand in a notebook."""
    style = Markup(resources.files(__name__).joinpath("style.css").read_text("utf-8"))
    sections = [_section(profile, section) for section in profile.sections]
    return tag("div.stridewise", tag("style", style), *_summary(profile), *roofline(profile), *sections)


def _summary(profile: Profile) -> Iterator[Markup]:
    split = {kind: share for kind, share in profile.split().items() if share >= 0.001}
    figures = {"a call": in_units(profile.seconds, "s")}
    if plain := profile.plain_seconds:
        figures["uncompiled"] = in_units(plain, "s")
        figures["speed-up"] = f"{plain / profile.seconds:.2f}\N{MULTIPLICATION SIGN}"
    if profile.sections:
        figures["measured memory bandwidth"] = in_units(profile.sections[0].bandwidth, "B/s")
    yield tag("p.eyebrow", "Stridewise profile")
    yield tag("h1", profile.name)
    yield tag("div.figures", *(tag("div", tag("b", value), label) for label, value in figures.items()))
    yield tag("div.split", *(tag(f"i.{kind}", style=f"flex:{share:.4f}") for kind, share in split.items()))
    keys = [tag(f"span.{kind}", f"{share:.0%} {profile.WHERE[kind]}") for kind, share in split.items()]
    yield tag("p.legend", *keys)
    if profile.notes:
        yield tag("ul.notes", *(tag("li", note) for note in profile.notes))


def _section(profile: Profile, section: Section) -> Markup:
    name, _, counts = text.heading(section.explanation).rpartition(": ")
    shown: dict[str, str] = {}
    rows = [_row(profile, section, row, shown) for row in section.rows]
    rest = rows[_ROWS_IN_SIGHT:]
    return tag(
        "section",
        tag("h2", name),
        tag("p.aside", f"{counts}. Open a row for its source lines, operands and code."),
        tag(
            "div.row.head",
            tag("span", "slowest first"),
            tag("span"),
            *(tag("span", x) for x in profile.HEADINGS),
        ),
        *rows[:_ROWS_IN_SIGHT],
        *([tag("details.more", tag("summary", f"{len(rest)} more"), *rest)] if rest else []),
        tag("h3", "Graph"),
        tag(
            "p.aside", "In the order that they run. What a blue box holds is fused; arrows go through memory."
        ),
        graph(section),
    )


def _row(profile: Profile, section: Section, row: Row, shown: dict[str, str]) -> Markup:
    part, slowest = row.parts[0], max(each.seconds for each in profile.rows)
    name = tag(
        f"span.name.{row.kind}", tag("code", row.name), tag("small", places(part.lines)), title=row.name
    )
    bar = tag("span.bar", tag(f"i.{row.kind}", style=f"width:{row.seconds / slowest:.1%}"))
    cells = [tag("span", cell) for cell in profile.cells(section, row)]
    if isinstance(part.work, Launch):
        facts = [f"fuses {', '.join(ops_of(part))}", *text.details(section.explanation, part)]
        code = [_code(section, part.name, part.work, shown)]
    else:
        facts, code = [text.why_called(part)], []
    body = tag("div.body", *_source(part), tag("ul", *(tag("li", fact) for fact in facts)), *code)
    return tag("details", tag("summary.row", name, bar, *cells), body)


def _source(part: Part) -> Iterator[Markup]:
    for file, number, _ in part.lines:
        line = linecache.getline(file, number).strip()
        yield tag(
            "div.source", tag("span", f"{os.path.basename(file)}:{number}", title=file), tag("code", line)
        )


def _code(section: Section, name: str, launch: Launch, shown: dict[str, str]) -> Markup:
    """Kernels of one schedule differ only in their parameters, so its code is shown once."""
    if launch.schedule.key in shown:
        return tag("p.aside", f"Its code is that of {shown[launch.schedule.key]}.")
    shown[launch.schedule.key], target = name, section.explanation.compilation.target
    assembly = machine.assembly(llvm_text({name: launch.schedule}, target), target)
    title = f"Generated code: {text.count(len(assembly.splitlines()), 'line')} for {target.cpu}"
    return tag("details.code", tag("summary", title), tag("pre", assembly))
