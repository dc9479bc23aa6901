"""The forms that labelled input takes, its split, and the refusal of bad labels."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import orchestra
from orchestra.config.schema import FinetuneSettings
from orchestra.inference.labelling import Labelled
from orchestra.inference.tuning import split as sets
from orchestra.inference.tuning.targets import read_targets
from tests.audio import sounds
from tests.finetune.helpers import held_out, labelled, predictions, probabilities, saved, sequences
from tests.results.small_runs import HERE, embedded, fasta, vectors

TABLE = labelled(60)[["name", "sequence", "label"]].replace({"=g": "g", "c/x": "c"})
SPLITS = ["train"] * 40 + ["val"] * 10 + ["test"] * 10
PARTS = dict(list(TABLE.groupby(np.array(SPLITS))))


def tables(folder):
    for name, part in PARTS.items():
        saved(part, folder / f"task_{name}.tsv", sep="\t", index=True, encoding="utf-16")
    (folder / "README.txt").write_text("Notes.")
    return folder, {}


def parquet(folder):
    for name, part in PARTS.items():
        part.to_parquet(folder / f"{name}-00000-of-00001.parquet", index=False)
    return folder, {}


def column(folder):
    return saved(TABLE.assign(Split=SPLITS), folder / "all.csv", sep=";"), {}


def text_files(folder):
    for (name, bases, label), split in zip(TABLE.to_numpy(), SPLITS, strict=True):
        (folder / split / label).mkdir(parents=True, exist_ok=True)
        (folder / split / label / f"{name}.txt").write_text(bases)
    return folder, {}


def fasta_for_each_class(folder):
    for (split, label), part in TABLE.groupby([np.array(SPLITS), "label"]):
        fasta(folder / split / label / "all.fa", part[["name", "sequence"]].to_numpy())
    return folder, {}


def fasta_and_tables(folder):
    for name, part in PARTS.items():
        saved(part[["name", "label"]], folder / f"{name}.csv")
    fasta(folder / "all.fa", TABLE[["name", "sequence"]].to_numpy())
    return folder, {}


def intervals(folder):
    genome = fasta(folder / "genome.fa", [("chr1", "".join(TABLE.sequence))])
    places = {"chrom": "chr1", "start": range(0, 1440, 24), "end": range(24, 1441, 24)}
    regions = pd.DataFrame(places | {"label": TABLE.label, "split": SPLITS})
    return genome, {"labels": saved(regions, folder / "regions.tsv", sep="\t")}


def bed_with_its_genome(folder):
    genome, options = intervals(folder)
    pd.read_table(options["labels"]).to_csv(folder / "r.bed", sep="\t", header=False, index=False)
    return [folder / "r.bed", genome], {}


@pytest.mark.parametrize(
    "write",
    [
        tables,
        parquet,
        column,
        text_files,
        fasta_for_each_class,
        fasta_and_tables,
        intervals,
        bed_with_its_genome,
    ],
)
def test_every_form_gives_the_same_items_labels_and_split(write, tune, small_run, tmp_path):
    (tmp_path / "in").mkdir()
    path, options = write(tmp_path / "in")
    run = tune(path, **options)
    assert orchestra.load_workload(run).dataset.rows == {"train": 40, "valid": 10}
    found, wanted = held_out(run), PARTS["test"]
    clean = predictions(run, saved(wanted, tmp_path / "clean.csv"), tmp_path / "p.parquet")
    one, other = (np.argsort(probabilities(table)[:, 0]) for table in (found, clean))
    assert probabilities(found)[one] == pytest.approx(probabilities(clean)[other], abs=1e-6)
    assert list(found.label.to_numpy()[one]) == list(wanted.label.to_numpy()[other])
    if not options:
        assert orchestra.probe(small_run("hyenadna").path, path, settings=HERE)["items"] == 60


@pytest.mark.parametrize(
    "options", [{}, {"header": False}, {"index": True, "sep": " "}, {"lineterminator": "\r\n"}]
)
def test_a_table_embeds_as_its_fasta_does(options, small_run, tmp_path):
    table = TABLE.head(6).assign(sequence=[sequences(1, 20 * n)[0].lower() for n in range(1, 7)])
    files = (
        fasta(tmp_path / "a.fa", table.to_numpy()[:, :2]),
        saved(table, tmp_path / "a.csv", **options),
    )
    one, other = (embedded(small_run("hyenadna"), file, tmp_path / "e.parquet") for file in files)
    assert [(r["name"], r["end"]) for r in one] == [(r["name"], r["end"]) for r in other]
    assert vectors(one) == pytest.approx(vectors(other))


def test_recordings_take_their_split_from_tables_and_else_from_speakers(tune, tmp_path):
    takes = pd.DataFrame({"file": [f"{n}.wav" for n in range(24)], "label": [0, 1] * 12})
    for number, name in enumerate(takes.file):
        sounds.save(tmp_path / "in" / name, sounds.speech(0.1, number))
    saved(takes.assign(speaker=np.arange(24) // 6), tmp_path / "in/labels.csv")
    by_speaker = held_out(tune(tmp_path / "in", model="apc")).file
    assert len(by_speaker) == 6
    assert len({int(name[:-4]) // 6 for name in by_speaker}) == 1
    saved(takes[:20], tmp_path / "in/train.csv"), saved(takes[20:], tmp_path / "in/test.csv")
    assert set(held_out(tune(tmp_path / "in", model="apc")).file) == set(takes.file[20:])
    apart = takes.assign(file="../in/" + takes.file)
    saved(apart[:19], tmp_path / "lists/train.csv"), saved(apart[19:], tmp_path / "lists/test.csv")
    assert list(held_out(tune(tmp_path / "lists", model="apc")).label) == list(takes.label[19:])


def test_equal_and_overlapping_items_stay_on_one_side(tune, tmp_path):
    twice = pd.concat([TABLE, TABLE.assign(name=TABLE.name + "-copy")])
    run = tune(saved(twice, tmp_path / "twice.csv"))
    assert run.summary["test"]["also_in_training"] == 0
    assert set(held_out(run).name.str.removesuffix("-copy").value_counts()) == {2}

    genome = fasta(tmp_path / "genome.fa", [("chr1", sequences(1, 3000)[0])])
    starts = [at + shift for at in range(0, 3000, 100) for shift in (0, 5, 10)]
    (tmp_path / "r.bed").write_text(
        "".join(f"chr1\t{s}\t{s + 24}\t{s // 100 % 2}\n" for s in starts)
    )
    assert set((held_out(tune(genome, tmp_path / "r.bed")).start // 100).value_counts()) == {3}


@settings(max_examples=60)
@given(st.integers(0, 999), st.integers(3, 200), st.integers(1, 6))
def test_a_split_keeps_groups_whole_and_trains_on_every_class(seed, groups, classes):
    random = np.random.default_rng(seed)
    units = random.permutation(400) % groups
    strata = np.where(np.arange(400) == 0, classes, random.integers(classes, size=400))
    parts = sets.split(np.zeros(400, np.int8), strata, [units], FinetuneSettings(), seed)
    assert set(parts) == {sets.TRAIN, sets.VALID, sets.TEST}
    assert len(set(zip(units, parts, strict=True))) == groups
    assert set(strata[parts == sets.TRAIN]) == set(strata)
    assert groups < 40 or abs((parts == sets.TEST).mean() - 0.15) < 0.03


@pytest.mark.parametrize(
    ("labels", "kind", "classes"),
    [
        (["10", "2", "2.0", "NA"], "class", ["2", "10"]),
        (["0.5", "1.5", "0.5"], "class", ["0.5", "1.5"]),
        (["0,5", "1,25", "-3,5"], "number", []),
        (list(map(str, range(0, 90, 3))), "number", []),
        (list(map(str, range(30))) * 5, "class", list(map(str, range(30)))),
        (
            ["CD4, alpha-beta T", "CD8, alpha-beta T"],
            "class",
            ["CD4, alpha-beta T", "CD8, alpha-beta T"],
        ),
        (["a, b", "a", "b", ""], "labels", ["a", "b"]),
        (["a|b", "b|c", "a|c", "a|b|c"], "labels", ["a", "b", "c"]),
    ],
)
def test_the_task_follows_from_the_labels(labels, kind, classes):
    found = Labelled({"label": labels}, "here", [True] * len(labels), None, None, None)
    targets = read_targets(found, labels, "auto", None, False)
    assert (targets.kind, targets.classes) == (kind, classes)


def test_spaces_and_separators_of_thousands_are_not_misread():
    def read(labels, kind):
        found = Labelled({"label": labels}, "here", [True] * len(labels), None, None, None)
        return read_targets(found, labels, kind, None, False)

    assert read(["T cell", "B cell", ""], "labels").classes == ["B cell", "T cell"]
    assert read(["a b", "a", "b"], "labels").classes == ["a", "b"]
    assert list(read(["1,000", "12.5", "3,073"], "auto").values) == [1000, 12.5, 3073]
    assert list(read(["1,250", "0,125", "3"], "auto").values) == [1.25, 0.125, 3]
    with pytest.raises(orchestra.InputError, match="'3,073', the comma may mark thousands"):
        read(["950", "3,073", "1,000"], "auto")
    for number in "3 073", "3\xa0073,5", "1.250,5":
        with pytest.raises(orchestra.InputError, match="with a separator of thousands"):
            read(["950", number], "auto")


def test_a_new_input_is_never_scored_by_the_labels_of_the_old(tune, tmp_path):
    labels = saved(TABLE[["name", "label"]], tmp_path / "labels.csv")
    run = tune(fasta(tmp_path / "a.fa", TABLE.to_numpy()[:, :2]), labels)
    other = TABLE.assign(label=np.roll(TABLE.label, 1), sequence=sequences(60, seed=5))
    new = saved(other, tmp_path / "new.csv")
    right = predictions(run, new, tmp_path / "p.parquet").prediction == other.label
    found = orchestra.evaluate(run, HERE | {"data.path": new})
    assert found["task"]["accuracy"] == pytest.approx(right.mean())
    bare = HERE | {"data.path": fasta(tmp_path / "b.fa", other.to_numpy()[:, :2])}
    with pytest.raises(orchestra.InputError, match=r"no labels.*finetune\.labels"):
        orchestra.evaluate(run, bare)
    own = saved(other[["name", "label"]], tmp_path / "own.csv")
    assert orchestra.evaluate(run, bare | {"finetune.labels": own})["task"] == found["task"]


def test_a_model_tuned_on_intervals_is_evaluated_on_others(tune, tmp_path):
    genome, options = intervals(tmp_path)
    run = tune(genome, **options)
    few = saved(pd.read_table(options["labels"])[50:], tmp_path / "few.csv")
    found = orchestra.evaluate(run, HERE | {"data.path": genome, "finetune.labels": few})
    assert found["rows"] == 10
    assert found["task"]["accuracy"] == pytest.approx(run.summary["test"]["accuracy"])
    with pytest.raises(orchestra.ConfigError, match="is fine-tuned, so pretraining cannot"):
        orchestra.pretrain(
            "demo", HERE | {"run.init_from": run.path, "run.storage": tmp_path / "runs"}
        )


NUMBERS = [f"{n / 7:.2f}" for n in range(59)]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"label": "a"}, {}, "the column label have a single class, 'a'"),
        ({"label": [*NUMBERS, "high"]}, {}, "label of 's0-59' in the column label is 'high'"),
        ({"label": [*"ab" * 29, "a", "z"], "split": SPLITS}, {}, "'z' .* in the test set, but no"),
        ({"split": [*SPLITS[1:], "tset"]}, {}, "has the split 'tset'"),
        ({"label": ["1", "2", "1,2"] * 20}, {}, "--task number or --task labels"),
        ({"label": TABLE.name}, {}, "more like names than classes"),
        ({"sequence": [*TABLE.sequence[1:], "ACGT!"]}, {}, r"t\.csv, line 61: '!' is not a base"),
        ({"lab": TABLE.label}, {"groups": "lab"}, "cannot be split"),
        ({}, {"labels": "colour"}, "'colour' is neither a file nor a column"),
        ({}, {"task": "positions"}, "as --labels one BED file"),
    ],
)
def test_bad_labels_get_one_clear_error(change, options, message, tune, tmp_path):
    with pytest.raises(orchestra.InputError, match=message):
        tune(saved(TABLE.assign(**change), tmp_path / "t.csv"), **options)


def test_labels_that_name_no_item_are_refused(tune, tmp_path):
    labels = saved(TABLE[["name", "label"]].assign(name="x" + TABLE.name), tmp_path / "labels.csv")
    with pytest.raises(orchestra.InputError, match=r"No line of .*labels.csv .* such as 's0-0'"):
        tune(fasta(tmp_path / "a.fa", TABLE.to_numpy()[:, :2]), labels)
    with pytest.raises(orchestra.InputError, match="The input has no labels"):
        tune(tmp_path / "a.fa")
