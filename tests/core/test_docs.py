"""The manual keeps up with the code. `python -m tests.core.test_docs` rewrites its table."""

import dataclasses
import json
import re

from orchestra.config.fields import rule_of
from orchestra.config.schema import Config
from tests.support import ROOT

PAGE = ROOT / "docs" / "configuration.md"


def settings_rows(kind=Config, prefix=""):
    for field in dataclasses.fields(kind):
        default = field.default_factory() if callable(field.default_factory) else field.default
        if dataclasses.is_dataclass(default):
            yield from settings_rows(type(default), f"{field.name}.")
            continue
        rule = rule_of(field)
        choices = f" One of {', '.join(f'`{c}`' for c in rule.choices)}." if rule.choices else ""
        shown = "" if default in (None, "") else f"`{json.dumps(default)}`".replace('"', "")
        yield f"| `{prefix}{field.name}` | {shown} | {rule.doc}{choices} |\n"


def current_page():
    head, rule, _ = PAGE.read_text().rpartition("|---|---|---|\n")
    return head + rule + "".join(settings_rows())


def test_the_settings_table_is_the_schemas():
    assert PAGE.read_text() == current_page()


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(p, link) for p in pages for link in re.findall(r"\]\(([^):#]+)[)#]", p.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


if __name__ == "__main__":
    PAGE.write_text(current_page())
