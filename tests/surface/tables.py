"""The tables of docs/configuration.md, from the settings' own declarations."""

import json

from orchestra.config.fields import default_of, rule_of
from tests.support import ROOT
from tests.surface.listing import declared_settings

PAGE = ROOT / "docs" / "configuration.md"


def current():
    """The page's prose, which ends where the first table's heading begins, and the tables."""
    page = PAGE.read_text().partition("\n## Core\n")[0]
    for owner, keys in declared_settings().items():
        page += f"\n## {owner.title()}\n\n"
        if owner == "fine-tuning":
            page += "The further keys of [`orchestra finetune`](fine-tuning.md).\n\n"
        elif owner != "core":
            page += f"The keys of `workload: {owner}`, which has [its own page]({owner}.md).\n\n"
        page += "| Key | Default | Meaning |\n|---|---|---|\n"
        page += "".join(_row(key, field) for key, field, _ in keys)
    return page


def _row(key, field):
    rule, default = rule_of(field), default_of(field)
    shown = "" if default in (None, "") else f"`{json.dumps(default)}`".replace('"', "")
    meaning = [
        rule.doc,
        rule.choices and f"Choices: {', '.join(f'`{choice}`' for choice in rule.choices)}.",
        rule.fixed and "*Fixed.*",
        rule.per_input and "*Per input.*",
    ]
    return f"| `{key}` | {shown} | {' '.join(filter(None, meaning))} |\n"
