"""HTML in which every string is text, unless `tag` made it."""

import html

from phalanx_launcher.util.text import printable

_MAX_TEXT = 2000  # characters; --json has the rest


class Markup(str):
    pass


def tag(name: str, *children: str, kind: str = "", **attributes: str) -> Markup:
    """`kind` is the element's class."""
    given = "".join(f' {key}="{_escaped(value)}"' for key, value in {"class": kind, **attributes}.items() if value)
    inside = "".join(child if isinstance(child, Markup) else _escaped(child) for child in children)
    return Markup(f"<{name}{given}>{inside}</{name}>")


def _escaped(text: str) -> str:
    cut = text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "…"
    return html.escape(printable(cut)).encode("ascii", "xmlcharrefreplace").decode()
