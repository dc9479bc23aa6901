"""What is held out, and what stays with a row."""

import numpy as np
import pandas as pd
import pytest

import orchestra
from orchestra import InputError
from orchestra.workloads.expression import ExpressionData, ExpressionSource
from tests.expression import matrices as save

COUNTS = save.random_counts(cells=200)
DONORS = [f"donor {cell % 8}" for cell in range(200)]


def held(found, column="name"):
    return {
        key for key, split in zip(found[column], found["split"], strict=True) if split == "valid"
    }


def test_a_cell_is_held_out_by_its_barcode_alone(prepare, tmp_path):
    whole = held(prepare(save.h5ad(tmp_path / "a.h5ad", COUNTS)))
    part = held(prepare(save.h5ad(tmp_path / "b.h5ad", COUNTS[:50:-1]), encoding="bins"))
    assert 25 < len(whole) < 55
    assert part == whole & set(COUNTS.index[51:])


@pytest.mark.parametrize("fraction", [1e-6, 0.999999])
@pytest.mark.parametrize("by", ["name", "obs.donor"])
def test_one_is_held_out_when_the_fraction_gives_none_or_all(prepare, tmp_path, fraction, by):
    path = save.h5ad(tmp_path / "m.h5ad", COUNTS, obs={"donor": DONORS})
    split_by = "cell" if by == "name" else "donor"
    found = prepare(path, split_by=split_by, obs=["donor"], valid_fraction=fraction)
    assert len(held(found, by)) == 1


WITH_DONORS = {
    "0.6": save.h5ad_06,
    "0.7": save.h5ad_07,
    "new": lambda path, frame, donors: save.h5ad(path, frame, obs={"donor": donors}),
    "table": lambda path, frame, donors: save.table(
        path.with_suffix(".csv"), frame.assign(donor=donors)
    ),
}


@pytest.mark.parametrize("form", WITH_DONORS)
def test_donors_stay_whole(prepare, tmp_path, form):
    donors = [*DONORS[:-1], None]
    path = WITH_DONORS[form](tmp_path / "m.h5ad", COUNTS, donors)
    found = prepare(path, split_by="donor", obs=["donor"], valid_fraction=0.4)
    assert found["obs.donor"] == [*DONORS[:-1], ""]
    expected = [orchestra.held_out(donor, 0.4) for donor in found["obs.donor"]]
    assert [split == "valid" for split in found["split"]] == expected
    assert 0 < sum(expected) < 200


def test_kept_columns_are_text_with_gaps_empty(prepare, tmp_path):
    obs = {
        "age": pd.array([7, None, 9], "Int64"),
        "dose": [7.0, np.nan, 0.5],
        "sick": pd.array([True, None, False], "boolean"),
    }
    found = prepare(save.h5ad(tmp_path / "m.h5ad", COUNTS[:3], obs=obs), obs=list(obs))
    assert found["obs.age"] == ["7", "", "9"]
    assert found["obs.dose"] == ["7", "", "0.5"]
    assert found["obs.sick"] == ["True", "", "False"]


def test_an_unusable_column_is_explained(prepare, tmp_path):
    path = save.h5ad(tmp_path / "m.h5ad", COUNTS, obs={"donor": ["one"] * 200})
    with pytest.raises(InputError, match=r"no column 'Donor'.*it has donor.*data\.split_by"):
        prepare(path, split_by="Donor")
    with pytest.raises(InputError, match="Every cell has the same donor"):
        prepare(path, split_by="donor")


def test_files_can_be_held_out_whole(prepare, tmp_path):
    for number in range(4):
        save.h5ad(tmp_path / f"{number}.h5ad", COUNTS[number::4])
    by_hash = prepare(tmp_path, split_by="file", valid_fraction=0.01)
    assert by_hash.dataset.rows == {"train": 150, "valid": 50}
    assert len(held(by_hash, "file")) == 1
    named = prepare(tmp_path, valid_path=tmp_path / "2.h5ad")
    assert held(named) == set(COUNTS.index[2::4])
    assert named.dataset.rows["train"] == 150


def test_held_out_cells_shape_neither_medians_nor_baseline(prepare, tmp_path):
    training = save.h5ad(tmp_path / "train.h5ad", COUNTS[:150])
    alone = prepare(training, valid_fraction=0).dataset
    beside = prepare(training, valid_path=save.h5ad(tmp_path / "v.h5ad", COUNTS[150:] ** 2)).dataset
    assert alone.rows["valid"] == 0
    assert (alone.metadata["medians"] == beside.metadata["medians"]).all()
    assert (alone.totals["frequencies"] == beside.totals["frequencies"]).all()


def test_new_files_are_read_with_an_earlier_vocabulary_and_medians(prepare, tmp_path):
    earlier = prepare(save.h5ad(tmp_path / "a.h5ad", COUNTS))
    later = save.h5ad(tmp_path / "b.h5ad", COUNTS.iloc[:9, ::-1].assign(AAA=0))
    source = ExpressionSource(ExpressionData(path=str(later), length=64, min_genes=1))
    (piece,) = source.pieces()
    items = source.read(piece, earlier.dataset.metadata)
    (rows,) = (item for item in items if isinstance(item, orchestra.Rows))
    assert rows.columns["tokens"].tolist() == earlier["tokens"][:9]
    shown = source.decode({"tokens": rows.columns["tokens"][0]}, earlier.dataset)
    assert set(shown["genes"].split()) == set(COUNTS.columns[COUNTS.iloc[0] > 0])


def test_raw_and_filtered_matrices_never_cross_the_split(prepare, tmp_path, caplog):
    droplets = save.random_counts(cells=3000, seed=1).set_axis(COUNTS.columns, axis=1) // 9
    save.market(tmp_path / "raw", pd.concat([droplets, COUNTS[:20]]), 3)
    filtered = save.tenx_h5(tmp_path / "filtered.h5", COUNTS[:20], 3)
    for settings in ({"split_by": "file"}, {"valid_path": filtered}):
        with pytest.raises(InputError, match=r"repeats cells of.*Narrow data\.path"):
            prepare(tmp_path, **settings)
    prepare(tmp_path)
    assert "so they are there twice" in caplog.text


def test_samples_that_share_barcodes_and_a_file_name_are_told_apart(prepare, tmp_path, caplog):
    folders = [
        save.market(tmp_path / f"s{n}", COUNTS[n::4].set_axis(COUNTS.index[:50]), 3)
        for n in range(4)
    ]
    listed, whole = (prepare(path, split_by="file") for path in (folders, tmp_path))
    assert (listed["file"], listed["split"]) == (whole["file"], whole["split"])
    assert "repeats cells" not in caplog.text


def test_a_converted_file_stays_on_its_side(prepare, tmp_path):
    writers = {"h5ad": save.h5ad, "csv": save.table, "": lambda *given: save.market(*given, 3)}
    for suffix, write in writers.items():
        (folder := tmp_path / f"as-{suffix}").mkdir()
        for n in range(8):
            write(folder / f"s{n}.{suffix}".rstrip("."), COUNTS[n::8])
        found = prepare(folder, split_by="file", valid_fraction=0.5)
        expected = {f"s{n}" for n in range(8) if orchestra.held_out(f"s{n}", 0.5)}
        assert {name[:2] for name in held(found, "file")} == expected
