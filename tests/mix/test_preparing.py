"""A mixture's blocks: copies among sources, joint metadata, and input that grows."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import orchestra
from orchestra.blocks.loader import Reader
from orchestra.blocks.manifest import Manifest
from orchestra.config.recipes import PACKAGE
from orchestra.storage import Location
from orchestra.workloads.audio import plan
from orchestra.workloads.genome import GenomeSource, fasta, rows
from tests.mix.helpers import TINY, Numbers, bases, write_fasta, write_numbers
from tests.support import tree_bytes

SAMPLES = PACKAGE / "samples"


def prepare(recipe, storage, settings):
    settings = {"run.storage": str(storage), "cluster.address": "none"} | settings
    return Manifest.read(Location.of(orchestra.prepare(recipe, settings).path))


def rows_by_source(manifest, split, column):
    sizes = manifest.source_rows(split)
    values = Reader(manifest, split).gather(np.arange(sum(sizes)))[column]
    return dict(
        zip([one.name for one in manifest.mix], np.split(values, np.cumsum(sizes)), strict=False)
    )


def words(tokens):
    return {
        row[at : at + 20].tobytes()
        for row in tokens
        for at in range(len(row) - 19)
        if row[at + 19] != rows.PAD
    }


@pytest.mark.parametrize("key", ["valid_contigs", "test_contigs"])
def test_a_held_out_contig_is_not_trained_on_under_another_name(tmp_path, key):
    one, two, three = (bases(np.random.default_rng(seed), 5000) for seed in range(3))
    first = write_fasta(tmp_path / "first.fa", {"chr1": one, "chr2": two})
    second = write_fasta(tmp_path / "second.fa", {"x": three, "copy": two.lower()})
    mix = {"a": {"path": first, key: "chr2"}, "b": {"path": second, "valid_contigs": []}}
    manifest = prepare("demo", tmp_path, TINY | {"mix": mix})
    trained = rows_by_source(manifest, "train", "tokens")["b"]
    assert not words(trained) & words(rows.encoded(two.encode(), 5000))
    assert len(trained) >= 4500 // 33


@pytest.mark.parametrize("joins_at", [0, 50])
def test_stretches_are_kept_apart_though_rows_begin_at_other_bases(tmp_path, genomes, joins_at):
    mix = {"a": {"path": genomes["a"], "valid_fraction": 0.1}}
    mix["b"] = {"path": genomes["a"], "valid_fraction": 0.31, "weight": {joins_at: 1}}
    manifest = prepare("demo", tmp_path, TINY | {"mix": mix})
    trained, held = (rows_by_source(manifest, split, "tokens") for split in ("train", "valid"))
    assert not (words(trained["a"]) | words(trained["b"])) & (words(held["a"]) | words(held["b"]))
    # What has been trained on stays, so a source that joins later loses held-out rows instead.
    sizes = 33 * len(trained["a"]), 33 * len(held["b"])
    assert sizes == pytest.approx((27_000, 3000) if joins_at else (20_700, 9300), abs=120)


def test_equal_rows_are_kept_apart_in_any_workload(tmp_path, caplog):
    a = write_numbers(tmp_path / "a.npy", range(1, 101))
    b = write_numbers(tmp_path / "b.npy", range(56, 156))
    manifest = prepare(Numbers(), tmp_path, {"mix": {"a": a, "b": b}})
    trained, held = (rows_by_source(manifest, split, "number") for split in ("train", "valid"))
    assert set(range(1, 101)) - set(trained["a"]) == {*held["a"], 56, 66, 76, 86, 96}
    assert set(range(56, 156)) - set(trained["b"]) == {*held["b"], 61, 71, 81, 91}
    assert "5 rows of a are not trained on" in caplog.text


def test_cells_share_one_vocabulary_and_one_set_of_medians(tmp_path):
    import anndata

    cells = anndata.read_h5ad(SAMPLES / "expression/pbmc68k_counts.h5ad")
    paths = {"a": tmp_path / "a.h5ad", "b": tmp_path / "b.h5ad"}
    cells[:300, 40:].write_h5ad(paths["a"])
    cells[300:, :-40].write_h5ad(paths["b"])
    settings = {"data.min_genes": 20}
    together = prepare("demo-expression", tmp_path, settings | {"data.path": list(paths.values())})
    mixed = prepare("demo-expression", tmp_path, settings | {"mix": paths})
    later = prepare("demo-expression", tmp_path, settings | {"mix": paths, "mix.b.weight": {9: 1}})
    assert mixed.dataset.metadata["genes"] == together.dataset.metadata["genes"]
    assert np.array_equal(mixed.dataset.metadata["medians"], together.dataset.metadata["medians"])
    assert len(later.dataset.metadata["genes"]) == len(mixed.dataset.metadata["genes"]) - 40
    every = np.arange(together.dataset.rows["train"])
    one, other = (Reader(own, "train").gather(every)["tokens"] for own in (mixed, together))
    assert np.array_equal(one, other)


def test_recordings_share_the_statistics_of_all(tmp_path):
    paths = {name: str(SAMPLES / f"audio/prompts/{name}-*") for name in ("pbx", "queue")}
    settings = {"data.normalize": "dataset", "data.valid_fraction": 0}
    together = prepare("demo-audio", tmp_path, settings | {"data.path": list(paths.values())})
    mixed = prepare("demo-audio", tmp_path, settings | {"mix": paths})
    assert mixed.dataset.metadata["mean"] == pytest.approx(together.dataset.metadata["mean"])


def test_a_workload_that_ignores_the_path_is_refused(tmp_path):
    class Fixed(Numbers):
        def source(self):
            return orchestra.ArraySource({"x": np.eye(40, 8)})

    mix = {name: write_numbers(tmp_path / f"{name}.npy", [len(name)]) for name in ("a", "bb")}
    with pytest.raises(orchestra.ConfigError, match=r"Make it read self\.config\.data\.path"):
        prepare(Fixed(), tmp_path, {"mix": mix})


def blocks_of(manifest):
    files = tree_bytes(manifest.directory.uri).items()
    return {name: content for name, content in files if name.endswith(".arrow")}


def test_only_new_or_changed_files_are_read(tmp_path):
    (folder := tmp_path / "input").mkdir()
    for name in "bd":
        write_numbers(folder / f"{name}.npy", np.arange(50) + 100 * ord(name))
    first = prepare(Numbers(), tmp_path / "runs", {"data.path": str(folder)})
    write_numbers(folder / "a.npy", range(30))
    write_numbers(folder / "d.npy", range(500, 550))
    grown = prepare(Numbers(), tmp_path / "runs", {"data.path": str(folder)})
    assert [(tmp_path / f"{name}.npy.reads").read_text() for name in "abd"] == ["x", "x", "xx"]
    shutil.rmtree(first.directory.uri)
    assert blocks_of(grown) == blocks_of(
        prepare(Numbers(), tmp_path / "fresh", {"data.path": str(folder)})
    )


def linked_share(manifest):
    files = list(Path(manifest.directory.uri).glob("train/*"))
    return sum(f.stat().st_size for f in files if f.stat().st_nlink > 1) / sum(
        f.stat().st_size for f in files
    )


def test_a_genome_that_is_added_is_prepared_alone(tmp_path, monkeypatch):
    from orchestra.workloads.genome import indexed

    (folder := tmp_path / "input").mkdir()
    letters, settings = np.frombuffer(b"ACGT", "u1"), {"data.path": str(folder)}

    def add(name):
        own = np.random.default_rng(ord(name)).choice(letters, 1_100_000).tobytes().decode()
        write_fasta(folder / f"{name}.fa", {name: own})

    for name in "acd":
        add(name)
    prepare("demo", tmp_path / "runs", settings)
    add("b")
    fresh, scanned, scan = prepare("demo", tmp_path / "fresh", settings), [], indexed.scan
    monkeypatch.setattr(GenomeSource, "glance", lambda *_: None)
    monkeypatch.setattr(indexed, "scan", lambda file: scanned.append(file.name) or scan(file))
    grown = prepare("demo", tmp_path / "runs", settings)
    assert scanned == ["b.fa"]
    assert linked_share(grown) == pytest.approx(0.75)
    assert blocks_of(grown) == blocks_of(fresh)
    assert grown.dataset.totals["bases_read"] == grown.dataset.totals["bases_kept"] == 4_400_000


@pytest.mark.parametrize("normalize", ["recording", "dataset"])
def test_added_recordings_leave_most_pieces_unless_they_change_the_metadata(
    tmp_path, monkeypatch, normalize
):
    monkeypatch.setattr(plan, "PIECE_BYTES", 400_000)
    prompts = SAMPLES / "audio/prompts"
    settings = {"data.normalize": normalize, "data.path": [f"{prompts}/[ap]*", f"{prompts}/vm-r*"]}
    prepare("demo-audio", tmp_path / "runs", settings)
    settings["data.path"].append(f"{prompts}/queue-y*")
    grown, fresh = (prepare("demo-audio", tmp_path / name, settings) for name in ("runs", "fresh"))
    assert blocks_of(grown) == blocks_of(fresh)
    assert linked_share(grown) > 0.7 if normalize == "recording" else linked_share(grown) == 0


def test_another_release_of_a_contig_and_an_excerpt_of_it_are_copies(tmp_path):
    letters, other = (bases(np.random.default_rng(seed), 20_000) for seed in (1, 2))
    held = write_fasta(tmp_path / "held.fa", {"chr1": letters, "chr2": other[:9000]})
    edited = {
        "1": letters[:777] + "N" + letters[778:],
        "part": letters[330:990],
        "own": other[::-1],
    }
    mix = {
        "a": {"path": held, "valid_contigs": "chr1"},
        "b": write_fasta(tmp_path / "b.fa", edited),
    }
    trained = rows_by_source(prepare("demo", tmp_path, TINY | {"mix": mix}), "train", "tokens")["b"]
    assert not words(trained) & words(rows.encoded(letters.encode(), 20_000))
    assert len(trained) >= 18_000 // 33


def test_a_contigs_sample_does_not_depend_on_how_it_is_read(tmp_path, monkeypatch):
    letters = bases(np.random.default_rng(0), 16_500)
    (file,) = orchestra.find_files(write_fasta(tmp_path / "g.fa", {"c": letters}))
    whole, text = fasta.scan(file).contigs, Path(file.uri).read_bytes()
    for size in 7, 4099, 16_387:
        parts = [text[at : at + size] for at in range(0, len(text), size)]
        monkeypatch.setattr(fasta, "_chunks", lambda *_, parts=parts: parts)
        assert fasta.scan(file).contigs["sample"] == whole["sample"] != whole["digest"]
