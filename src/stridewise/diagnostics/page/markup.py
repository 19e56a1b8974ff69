"""HTML and SVG in which every string is escaped, unless `tag` has made it."""

from __future__ import annotations

import html


class Markup(str):
    pass


def tag(name: str, *children: str, **attributes: str | float) -> Markup:
    """`tag("p.note.wide", "a < b")` is `<p class="note wide">a &lt; b</p>`. Write `_` for `-` in keywords."""
    name, *classes = name.split(".")
    spelled = "".join(
        f' {key.replace("_", "-")}="{html.escape(value) if isinstance(value, str) else round(value, 1)}"'
        for key, value in (attributes | ({"class": " ".join(classes)} if classes else {})).items()
    )
    inner = "".join(child if isinstance(child, Markup) else html.escape(child) for child in children)
    return Markup(f"<{name}{spelled}>{inner}</{name}>")


def path(classes: str, *commands: str | float) -> Markup:
    return tag(f"path.{classes}", d=" ".join(x if isinstance(x, str) else f"{x:.1f}" for x in commands))


def drawing(title: str, width: float, height: float, *children: str) -> Markup:
    return tag("svg", *children, viewBox=f"0 0 {width:.0f} {height:.0f}", role="img", aria_label=title)


def text_width(text: str) -> float:
    """In the drawings' fixed-width font."""
    return 7.3 * len(text)
