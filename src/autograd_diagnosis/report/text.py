"""Small helpers for wording."""

import html
import re
import textwrap
from collections.abc import Sequence

WIDTH = 100
_MOST_NAMES = 3
# A translucent colour reads in the light and the dark theme.
_MARK = "font-weight:bold;background:#d55e0030"


def printable(text: str) -> str:
    """With control characters shown as escapes, so that the user's text can't steer a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def wrapped(text: str, start: str = "") -> str:
    """In lines that fit a terminal, indented under `start`. A piece of code stays on one line."""
    joined = re.sub("`[^`]{1,60}`", lambda code: code[0].replace(" ", "\0"), printable(text))
    wrapper = textwrap.TextWrapper(WIDTH, start, " " * len(start), break_on_hyphens=False)
    return wrapper.fill(joined).replace("\0", " ")


def as_html(text: str) -> str:
    parts = html.escape(printable(text)).split("`")
    return "".join(f"<code>{part}</code>" if i % 2 else part for i, part in enumerate(parts))


def text_table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows]


def html_table(rows: Sequence[Sequence[str]], marked: Sequence[Sequence[str]]) -> str:
    """The first row has the headings."""
    lines = []
    for index, cells in enumerate(rows):
        tag = "td" if index else "th"
        row = ""
        for cell in cells:
            # Only a long name may break: a narrow column would split every number too.
            wrap = "anywhere" if re.search(r"\S{16}", cell) else "normal"
            style = f"text-align:left;overflow-wrap:{wrap};{_MARK * (cells in marked)}"
            row += f'<{tag} style="{style}">{html.escape(cell)}</{tag}>'
        lines.append(f"<tr>{row}</tr>")
    return f'<table style="margin-left:0;table-layout:auto">{"".join(lines)}</table>'


def listing(names: Sequence[str]) -> str:
    """As in "`a`, `b`, `c` and 4 more". A shape stands for a tensor that has no name."""
    shown = [f"a tensor of shape {n}" if n.startswith("(") else f"`{n}`" for n in names]
    if len(shown) > _MOST_NAMES + 1:
        shown[_MOST_NAMES:] = [f"{len(shown) - _MOST_NAMES} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
