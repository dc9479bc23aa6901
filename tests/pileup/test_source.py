"""PEPPER's file layout, as rows."""

import shutil

import h5py
import numpy as np
import pytest

import orchestra
from orchestra import ConfigError, InputError
from orchestra.workloads.pileup import PileupSource
from tests.own_workload.helpers import stored
from tests.pileup.simulate import write_corpus, write_region
from tests.support import tree_bytes


@pytest.fixture
def prepare(tmp_path):
    def run(path, more=None, **data):
        settings = {"cluster.address": "none", "run.storage": tmp_path / "runs", **(more or {})}
        return orchestra.prepare("pepper", {**settings, "data": {"path": path, **data}})

    return run


def sites(blocks, split):
    rows = stored(blocks.path, split)
    return set(zip(rows["name"], rows["start"], strict=True))


def test_every_labelled_image_becomes_one_row_and_the_rest_is_counted(
    prepare, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("orchestra.workloads.pileup.rows.PIECE_BYTES", 7 * (21 * 26 + 64))
    blocks = prepare(write_corpus(tmp_path / "in", rows=10), valid_contigs="chr20")
    assert blocks.dataset.rows == {"train": 60, "valid": 20}
    assert blocks.dataset.dtypes == {"images": "int8", "type_label": "uint8"}
    skipped = {"files with no summaries": 1, "empty groups": 1, "images with no label": 7}
    assert blocks.dataset.skipped == skipped
    assert "inference.hdf5, which was made for inference" in caplog.text
    for split, contigs in (("train", ["chr1", "chr2", "chr3"]), ("valid", ["chr20"])):
        files = [h5py.File(tmp_path / f"in/thread_{i}.hdf5") for i in range(2)]
        groups = [file[f"summaries/{contig}_0_100000"] for file in files for contig in contigs]
        rows = stored(blocks.path, split)
        for column, name in (("images",) * 2, ("type_label",) * 2, ("start", "positions")):
            assert np.array_equal(
                rows[column].ravel(), np.concatenate([g[name] for g in groups], None)
            )
        assert list(rows["candidate"]) == [c for g in groups for c in g["candidates"].asstr()[:, 0]]
    counts = np.bincount(stored(blocks.path)["type_label"])
    assert blocks.dataset.totals["training_genotypes"].tolist() == counts.tolist()
    row = {"images": groups[0]["images"][0], "type_label": 2}
    assert PileupSource.decode(row, blocks.dataset)["genotype"] == "hom_alt"


def test_blocks_do_not_depend_on_where_the_files_lie(prepare, tmp_path):
    here = prepare(write_corpus(tmp_path / "in", rows=3))
    moved = shutil.copytree(tmp_path / "in", tmp_path / "elsewhere")
    there = prepare(moved, {"run.storage": tmp_path / "other"})
    assert tree_bytes(here.path) == tree_bytes(there.path)


def test_a_stretch_stays_on_its_side_in_every_file_and_as_files_are_added(prepare, tmp_path):
    for file, stretches in (("30x.hdf5", 20), ("50x.hdf5", 30)):
        for stretch in range(stretches):
            write_region(tmp_path / file, "chr1", stretch * 1_000_000, 2)
    one = prepare(tmp_path / "30x.hdf5", valid_fraction=0.3)
    both = prepare(tmp_path / "*.hdf5", valid_fraction=0.3)
    for split in ("train", "valid"):
        assert set() < sites(one, split) < sites(both, split)
    train, valid = ({at // 10**6 for _, at in sites(both, s)} for s in ("train", "valid"))
    assert not train & valid


@pytest.mark.parametrize(
    ("by", "column"), [("contig", "name"), ("file", "file"), ("stretch", "name")]
)
def test_small_input_holds_out_one_whole_part(prepare, tmp_path, by, column):
    blocks = prepare(write_corpus(tmp_path / "in", rows=3), split_by=by, valid_fraction=1e-6)
    train, valid = (set(stored(blocks.path, split)[column]) for split in ("train", "valid"))
    assert len(valid) == 1
    assert train.isdisjoint(valid)


def test_one_stretch_is_split_by_site_and_a_fraction_of_zero_holds_out_nothing(prepare, tmp_path):
    write_region(file := tmp_path / "a.hdf5", "chr1", 0, 100)
    assert 10 < prepare(file, valid_fraction=0.2).dataset.rows["valid"] < 30
    assert prepare(file, valid_fraction=0).dataset.rows == {"train": 100, "valid": 0}


def test_a_held_out_directory_may_lie_inside_the_other_and_repeat_its_names(prepare, tmp_path):
    (tmp_path / "in/test").mkdir(parents=True)
    write_region(tmp_path / "in/a.hdf5", "chr1", 0, 5, window=33)
    write_region(tmp_path / "in/test/a.hdf5", "chr20", 0, 3, window=33)
    dataset = prepare(tmp_path / "in", valid_path=tmp_path / "in/test").dataset
    assert (dataset.rows, dataset.shapes["images"]) == ({"train": 5, "valid": 3}, (33, 26))


def test_held_out_files_and_contigs_add_up(prepare, tmp_path):
    for file, contig, rows in (("a", "chr1", 5), ("a", "chr2", 3), ("b", "chr1", 4)):
        write_region(tmp_path / f"{file}.hdf5", contig, 0, rows)
    blocks = prepare(tmp_path / "a.hdf5", valid_path=tmp_path / "b.hdf5", valid_contigs="chr2")
    assert blocks.dataset.rows == {"train": 5, "valid": 7}


def test_files_of_one_name_are_told_apart(prepare, tmp_path):
    folders = [tmp_path / "30x/images", tmp_path / "50x/images"]
    for folder in folders:
        folder.mkdir(parents=True)
        write_region(folder / "a.hdf5", "chr1", 0, 2)
    files = set(stored(prepare(folders, valid_fraction=0).path)["file"])
    assert files == {"30x/images/a.hdf5", "50x/images/a.hdf5"}


def replacing(name, change):
    def harm(path, group):
        with h5py.File(path, "a") as file:
            values = change(file[group].pop(name)[:])
            if values is not None:
                file[group][name] = values

    return harm


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path, _: path.write_bytes(path.read_bytes()[:3000]), "cannot be read as HDF5"),
        (lambda path, _: path.write_bytes(b""), "cannot be read as HDF5"),
        (lambda path, _: path.unlink() or path.symlink_to("gone"), "cannot be read as HDF5"),
        (replacing("positions", lambda _: None), "chr2_0_100000 has no array 'positions'"),
        (replacing("images", lambda _: None), "has no array 'images'"),
        (replacing("type_label", lambda v: v[1:]), r"type_label is uint8 of shape \[3\]"),
        (replacing("images", lambda v: v / 2), "images is float64"),
        (replacing("images", lambda v: v[:, 0]), r"images is int8 of shape \[4, 26\]"),
        (replacing("images", lambda v: v.astype(int) * 100), "row 0 .* a value beyond int8"),
        (replacing("type_label", lambda v: [0, 1, 3, 0]), "row 2 .* other than 0, 1 or 2"),
        (replacing("images", lambda v: np.zeros((4, 21, 48), "i1")), r"has \[21, 48\]"),
        (replacing("images", lambda v: np.zeros((4, 300, 300), "i1")), "limit is 65,536 values"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(prepare, tmp_path, harm, message):
    write_region(tmp_path / "good.hdf5", "chr1", 0, 4)
    harm(tmp_path / "bad.hdf5", write_region(tmp_path / "bad.hdf5", "chr2", 0, 4))
    with pytest.raises(InputError, match=f"bad.hdf5.*{message}"):
        prepare(tmp_path / "*.hdf5")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"valid_contigs": [20]}, "No image lies on '20'.* include chr1"),
        ({"valid_contigs": ["chr1"]}, "left to train on"),
        ({"valid_path": "a.hdf5"}, "left to train on"),
        ({"valid_path": "inference.hdf5"}, "inference.hdf5 holds no labelled image"),
        ({"split_by": "contig"}, "All images are of one contig"),
        ({"length": 33}, "windows of 21 positions"),
        ({"path": "inference.hdf5"}, "make_train_images"),
    ],
)
def test_settings_that_the_files_cannot_meet_are_refused(
    prepare, tmp_path, monkeypatch, data, message
):
    monkeypatch.chdir(tmp_path)
    write_region("a.hdf5", "chr1", 0, 4)
    write_region("inference.hdf5", "chr1", 0, 4, labelled=False)
    with pytest.raises((InputError, ConfigError), match=message):
        prepare(**{"path": "a.hdf5", **data})


def test_a_small_file_that_claims_huge_arrays_is_refused(prepare, tmp_path):
    group = write_region(tmp_path / "a.hdf5", "chr1", 0, 4)
    with h5py.File(tmp_path / "a.hdf5", "a") as file:
        for name in list(file[group]):
            old = file[group].pop(name)
            file[group].create_dataset(name, (10**11, *old.shape[1:]), old.dtype, chunks=True)
    with pytest.raises(InputError, match=r"a\.hdf5: with 'summaries/chr1_.* 2,000 times the size"):
        prepare(tmp_path / "a.hdf5")


def test_positions_may_be_of_any_integer_type(prepare, tmp_path):
    group = write_region(file := tmp_path / "a.hdf5", "chr1", 0, 4)
    replacing("positions", lambda _: np.arange(4, dtype=np.uint16))(file, group)
    assert list(stored(prepare(file, valid_fraction=0).path)["start"]) == [0, 1, 2, 3]
