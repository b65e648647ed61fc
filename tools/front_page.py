"""A Sphinx extension: the site's front page, which leads from a pasted error to its cause.

All that it says of errors is read from the field guide. docs/templates/front_page.html lays it out.
"""

import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from markdown_it import MarkdownIt
from myst_parser.mdit_to_docutils.base import default_slugify
from sphinx.application import Sphinx

from tools.build_workshop import DOCS, read_table

GUIDE = "field-guide.md"
_QUOTED = re.compile('"(.*?)"')
_LINK = re.compile(r"\[([^][]*)\]\(([^)#]*)#?([^)]*)\)")


def _html(app: Sphinx, markdown: str, page: str = GUIDE, inline: bool = True) -> str:
    """Markdown from a page in docs/, with its links as the front page needs them."""

    def code(_: Any, tokens: Any, index: int, *__: Any) -> str:
        return app.builder.highlighter.highlight_block(tokens[index].content, tokens[index].info)

    def link(renderer: Any, tokens: Any, index: int, *rest: Any) -> str:
        path, mark, anchor = tokens[index].attrs["href"].partition("#")
        if ":" not in path:
            stem = posixpath.splitext(posixpath.normpath(f"docs/{path or page}"))[0]
            tokens[index].attrs["href"] = f"{stem}.html{mark}{anchor}"
        return renderer.renderToken(tokens, index, *rest)

    parser = MarkdownIt("commonmark")
    parser.add_render_rule("fence", code)
    parser.add_render_rule("link_open", link)
    return parser.renderInline(markdown) if inline else parser.render(markdown)


def _section(page: str, anchor: str) -> str:
    """The Markdown from a heading to the next."""
    text = (DOCS / page).read_text(encoding="utf-8-sig")
    sections = re.findall(r"^##+ (.*?)\n(.*?)(?=^##|\Z)", text, re.MULTILINE | re.DOTALL)
    return {default_slugify(title): body for title, body in sections}[anchor]


def _causes(app: Sphinx) -> dict[str, dict[str, Any]]:
    causes = {}
    for row in read_table(GUIDE, "The causes"):
        lessons = [path[1] for path in re.finditer(r"(notebooks/\w+)\.ipynb", row["lesson"])]
        causes[_LINK.match(row["cause"])[1]] = {
            "happened": _html(app, row["what happened"]),
            "fix": _html(app, row["fix"]),
            "lessons": [(lesson, app.env.titles[lesson].astext()) for lesson in lessons],
        }
    return causes


def _entries(app: Sphinx, heading: str, title: str) -> Iterator[dict[str, Any]]:
    """Each row of a table, with its likely causes, and the programs of the first."""
    causes = _causes(app)
    # The text above the table is for the messages that it quotes.
    preface = _section(GUIDE, default_slugify(heading)).partition("\n|")[0]
    for row in read_table(GUIDE, heading):
        links: dict[str, re.Match[str]] = {}
        for link in _LINK.finditer(row["likely causes"]):
            links.setdefault(link[1], link)
        _, page, anchor = next(iter(links.values())).groups()
        # Words beside the links tell the causes apart. Bare links would only repeat the list.
        has_advice = re.search(r"\w", _LINK.sub("", row["likely causes"]))
        is_quoted = any(words in row[title] for words in _QUOTED.findall(preface))
        yield {
            "title": _html(app, row[title]),
            "phrases": json.dumps(_QUOTED.findall(row[title])),
            "meaning": _html(app, row.get("meaning", "")),
            "preface": _html(app, preface) if is_quoted else "",
            "likely": _html(app, row["likely causes"]) if has_advice else "",
            "causes": [{"link": _html(app, links[name][0]), **causes[name]} for name in links],
            "example": _html(app, _section(page, anchor), page, inline=False),
        }


def _front_page(app: Sphinx) -> Iterator[tuple[str, dict[str, Any], str]]:
    # A build of a few pages, as in a test, has nothing to link to.
    if "docs/field-guide" in app.env.titles:
        context = {
            "title": "From a PyTorch autograd error to its cause and fix",
            "messages": list(_entries(app, "Start from the message", "message")),
            "symptoms": list(_entries(app, "If there is no message", "what you see")),
        }
        yield "index", context, "front_page.html"


def _make_it_home(_: Sphinx, __: str, ___: str, context: dict[str, Any], ____: Any) -> None:
    """The theme links the site's name to this page."""
    context["master_doc"] = "index"


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("html-collect-pages", _front_page)
    app.connect("html-page-context", _make_it_home)
    return {"parallel_read_safe": True}
