"""What the manual's prose points to exists: pages, headings, files, settings and names."""

import re

import pytest

import orchestra
from orchestra.config.merge import flat_settings
from orchestra.config.recipes import recipe_names
from orchestra.runs.settings import configure
from tests.docs.pages import PAGES, anchors, code_spans, links, name_of
from tests.docs.reader import PROJECT_PATH
from tests.support import ROOT

SETTING = re.compile(
    r"(?<![\w./])(?:run|data|model|objective|train|optim|eval|checkpoint|cluster|log)\.\w+\b(?![(\[])"
)
NOT_SETTINGS = {
    "checkpoint.json",
    "data.h5",
    "data.npz",
    "model.safetensors",
    "run.path",
    "run.summary",
}

# `orchestra.json`, and the keys of an embeddings file.
METADATA = {"json", "format_version", "step", "width", "workloads", "__all__", "__version__"}

every_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


@pytest.fixture(scope="module")
def settings():
    return {key for name in recipe_names() for key in flat_settings(configure(name).config)}


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not leads_somewhere(link)] == []


@every_page
def test_the_settings_names_and_files_in_the_prose_exist(page, settings):
    spans = code_spans(page)
    text = "\n".join(spans)
    assert set(SETTING.findall(text)) - NOT_SETTINGS - settings == set()
    names = set(re.findall(r"(?<![\w/.])orchestra\.(\w+)\b(?![.:])", text))
    assert names - {*orchestra.__all__, *METADATA} == set()
    assert [s for s in filter(PROJECT_PATH.fullmatch, spans) if not any(ROOT.glob(s))] == []


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("docs/README.md", [page for page in PAGES if page.name != "README.md"]),
        ("docs/credits.md", [*ROOT.glob("orchestra/samples/*/CREDITS.md"), ROOT / "LICENSE"]),
    ],
)
def test_the_index_leads_to_every_page_and_the_credits_to_every_licence(name, wanted):
    page = ROOT / name
    reached = {(page.parent / link.partition("#")[0]).resolve() for link in links(page)}
    assert set(wanted) - reached == set()
