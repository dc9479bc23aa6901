"""The README and the manual, parsed."""

import re
from functools import cache

from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WALKTHROUGHS = [page for page in PAGES if page.parent.name == "walkthroughs"]


def name_of(page):
    return str(page.relative_to(ROOT))


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(page):
    """The line, language and text of each code block. An indented one has no language."""
    found = (token for token in _tokens(page) if token.type in ("fence", "code_block"))
    return [(token.map[0] + 1, token.info, token.content) for token in found]


def code_spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    targets = (token.attrGet("href") or token.attrGet("src") for token in _inline(page))
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = _tokens(page)
    titles = (tokens[i + 1].content for i, one in enumerate(tokens) if one.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
