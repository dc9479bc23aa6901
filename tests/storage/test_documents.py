"""Stored files that are damaged, edited by hand, or someone else's."""

import json
import shutil
from dataclasses import asdict, dataclass, field
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import orchestra
from orchestra.blocks.format import Column
from orchestra.blocks.manifest import Manifest
from orchestra.runs import claim
from orchestra.runs.journal import Journal, json_safe, read_events
from orchestra.storage import Location
from orchestra.storage.documents import MisfitError, conform
from tests.storage.damage import HERE, READERS, train, use_spoiled
from tests.support import journal

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    train(storage := tmp_path_factory.mktemp("sound"))
    return storage


@pytest.fixture
def storage(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "storage")


def edit(path, *keys, to):
    holder = stored = json.loads(path.read_text())
    for key in keys[:-1]:
        holder = holder[key]
    holder[keys[-1]] = to
    path.write_text(json.dumps(stored))


@pytest.mark.parametrize("file", READERS)
def test_a_spoiled_file_never_gives_a_traceback(sound, tmp_path, monkeypatch, file):
    monkeypatch.setattr(claim, "_WATCH_S", 0.0)
    random = Random(file)
    for use in READERS[file]:
        for _ in range(20 if use in ("status", "inspect", "load") else 2):
            use_spoiled(sound, tmp_path, file, use, random)


@settings(max_examples=30)
@given(st.text(), st.lists(st.integers(1, 2**62)), st.booleans(), VALUES)
def test_what_was_stored_comes_back_whatever_else_is_there(name, shape, origin, unknown):
    column = Column(name, "int8", tuple(shape), origin)
    assert conform(Column, json.loads(json.dumps({**asdict(column), "later": unknown}))) == column


@settings(max_examples=30)
@given(st.lists(VALUES, max_size=3), st.integers(1, 40))
def test_a_journal_cut_anywhere_keeps_its_whole_lines(tmp_path_factory, details, lost):
    directory = tmp_path_factory.mktemp("journal")
    written = Journal(Location.of(directory))
    for detail in [*details, "last"]:
        written.event("fault", kind="error", detail=detail)
    path = directory / "events.jsonl"
    path.write_bytes(path.read_bytes()[: -1 - lost])
    Journal(Location.of(directory)).event("fault", kind="error", detail="next")
    found = [event["detail"] for event in read_events(Location.of(directory))]
    assert found == [*json_safe(details), "next"]


@pytest.mark.parametrize("path", ["../other", "/other", "train/../../other.arrow"])
def test_a_path_in_place_of_a_name_is_refused(storage, path):
    (manifest,) = storage.glob("blocks/*/manifest.json")
    edit(manifest, "splits", "valid", "blocks", 0, "file", to=path)
    with pytest.raises(orchestra.StorageError, match=r"splits\.valid\.blocks\.0\.file is '"):
        orchestra.evaluate(storage / "run", HERE)
    edit(storage / "run/orchestra.json", "blocks", to=path)
    with pytest.raises(orchestra.StorageError, match=r"orchestra\.json is damaged: blocks is '"):
        orchestra.evaluate(storage / "run", HERE)


@pytest.mark.parametrize(
    ("keys", "value"), [(("rows", "train"), 1), (("shapes", "x"), [4]), (("dtypes", "x"), "int32")]
)
def test_a_manifest_must_agree_with_itself(storage, keys, value):
    (manifest,) = storage.glob("blocks/*/manifest.json")
    edit(manifest, *keys, to=value)
    with pytest.raises(orchestra.StorageError, match=f"{keys[0]} disagrees.*prepare again"):
        Manifest.read(Location.of(manifest.parent))


@pytest.mark.parametrize("content", [b"", b"{}"])
@pytest.mark.parametrize(
    ("file", "deleted"),
    [
        ("blocks/*/manifest.json", "blocks/*/manifest.json"),
        ("blocks/*/metadata.safetensors", "blocks/*/manifest.json"),
        ("run/summary.json", "run/summary.json"),
    ],
)
def test_what_can_be_made_again_needs_no_copy(storage, file, deleted, content):
    next(storage.glob(file)).write_bytes(content)
    steps = 5 if file.startswith("blocks") else 4  # Only a finished run needs its summary.
    with pytest.raises(orchestra.StorageError, match=r"damaged.* Delete "):
        train(storage, steps)
    next(storage.glob(deleted)).unlink()
    assert train(storage, steps).summary["step"] == steps


def test_a_manifest_must_agree_with_its_blocks(storage):
    (manifest,) = storage.glob("blocks/*/manifest.json")
    edit(manifest, "shapes", "x", to=[4])
    edit(manifest, "columns", 0, "shape", to=[4])
    with pytest.raises(orchestra.InputError, match=f"{manifest} is damaged"):
        train(storage, 5)


def test_a_damaged_record_is_named_by_its_line_and_stray_lines_do_not_stop_a_run(storage):
    path = storage / "run/metrics.jsonl"
    before = path.read_text()
    path.write_text(f'{before}{{"step": 4, "split": "valid", "time": 1, "loss": "low"}}\n')
    with pytest.raises(orchestra.StorageError, match=r"Line 5 of .*metrics\.jsonl.*loss is 'low'"):
        train(storage, 5)
    path.write_text(f'{{"note": "mine"}}\n{before}')
    assert train(storage, 5).summary["step"] == 5
    assert [r["step"] for r in journal(storage / "run", "metrics", split="valid")] == [2, 4, 5]


@dataclass
class Grown:
    __required_keys__ = ("old_with_default",)
    old: int
    old_with_default: int = 0
    new: int = 7
    newer: list[int] = field(default_factory=list)


def test_a_document_can_gain_a_field_but_not_lose_one():
    stored = {"old": 1, "old_with_default": 2}
    assert conform(Grown, stored) == Grown(1, 2, 7, [])
    assert conform(Grown, stored | {"newer": [3]}) == Grown(1, 2, 7, [3])
    with pytest.raises(MisfitError, match="new is 'x'"):
        conform(Grown, stored | {"new": "x"})
    for lost in stored:
        with pytest.raises(MisfitError, match=f"{lost} is missing"):
            conform(Grown, {key: 1 for key in stored if key != lost})


@pytest.mark.parametrize("key", ["order_version", "metadata", "totals"])
def test_a_field_that_every_release_wrote_is_not_guessed(storage, key):
    stored = json.loads((path := storage / "run/orchestra.json").read_text())
    del stored[key]
    path.write_text(json.dumps(stored))
    with pytest.raises(orchestra.StorageError, match=f"{key} is missing"):
        orchestra.evaluate(storage / "run", HERE)
