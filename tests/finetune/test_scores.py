"""Each task learns, and its figures are scikit-learn's on the file that `predict` writes."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import pearsonr, spearmanr
from sklearn import metrics

import orchestra
from orchestra.cli import main
from orchestra.runs.report.scores import matrices
from tests.audio import sounds
from tests.finetune.helpers import (
    LEARNS,
    held_out,
    labelled,
    predictions,
    probabilities,
    saved,
    sequences,
)
from tests.results.small_runs import HERE, fasta
from tests.support import journal


def class_scores(true, predicted):
    return pytest.approx(
        {
            "accuracy": metrics.accuracy_score(true, predicted),
            "macro_f1": metrics.f1_score(true, predicted, average="macro"),
            "mcc": metrics.matthews_corrcoef(true, predicted),
        }
    )


def figures(record):
    return {key: record[key] for key in ("accuracy", "macro_f1", "mcc")}


@pytest.fixture
def folder(tmp_path):
    for seed, (name, count) in enumerate({"train": 400, "dev": 80, "test": 90}.items()):
        saved(labelled(count, seed=seed), tmp_path / f"task/{name}.csv.gz")
    return tmp_path / "task"


def test_classes_with_a_given_split(tune, folder, tmp_path, capsys):
    copied = labelled(400).head(3).assign(name=["x", "y", "z"])
    test_set = pd.concat([labelled(90, seed=2), copied])
    saved(test_set, folder / "test.csv.gz")
    run = tune(folder, settings=LEARNS)
    test = run.summary["test"]
    assert (test["items"], test["also_in_training"], test["head"]) == (93, 3, "position")
    assert test["interval"][0] <= test["mcc"] <= test["interval"][1]
    assert min(test["mcc"], test["baselines"]["simple_features"]["mcc"]) > 0.9

    found = predictions(run, folder / "test.csv.gz", tmp_path / "p.parquet")
    assert list(found)[:6] == ["file", "name", "start", "end", "reason", "prediction"]
    assert list(found)[6:] == ["probability.=g", "probability.a", "probability.c/x"]
    assert figures(test) == class_scores(test_set.label, found.prediction)
    assert figures(test["baselines"]["constant"]) == class_scores(test_set.label, ["a"] * 93)
    assert test["matrix"] == metrics.confusion_matrix(test_set.label, found.prediction).tolist()

    evaluations = journal(run.path, "metrics", split="valid")
    best = max(evaluations, key=lambda one: (one["task"]["mcc"], -one["loss"]))
    assert test["step"] == best["step"]
    first = evaluations[0]
    early = predictions(
        run, folder / "dev.csv.gz", tmp_path / "d.parquet", checkpoint=first["step"]
    )
    assert figures(first["task"]) == class_scores(labelled(80, seed=1).label, early.prediction)
    again = orchestra.evaluate(run, HERE | {"data.path": folder / "test.csv.gz"})
    assert figures(again["task"]) == pytest.approx(figures(test))

    capsys.readouterr()
    assert main(["status", run.path]) == 0
    shown = capsys.readouterr().out
    assert test["verdict"] in shown
    assert f"{test['mcc']:.3f}" in shown
    assert main(["status", run.path, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["test"] == test


def test_a_number(tune, folder, tmp_path):
    run = tune(folder, "gc", LEARNS)
    test, true = run.summary["test"], labelled(90, seed=2).gc
    found = predictions(run, folder / "test.csv.gz", tmp_path / "p.parquet").prediction
    assert (test["task"], len(test["points"])) == ("number", 90)
    assert test["pearson"] == pytest.approx(pearsonr(true, found)[0], abs=1e-4)
    assert test["spearman"] == pytest.approx(spearmanr(true, found)[0], abs=1e-3)
    assert test["rmse"] == pytest.approx(metrics.root_mean_squared_error(true, found), abs=1e-3)
    assert min(test["pearson"], test["baselines"]["simple_features"]["pearson"]) > 0.9
    assert test["baselines"]["constant"]["pearson"] == 0


def test_several_labels_as_a_list_or_as_columns(tune, folder, tmp_path):
    run = tune(folder, "marks", LEARNS)
    test, true = run.summary["test"], labelled(90, seed=2).marks.str.get_dummies(";")
    found = predictions(run, folder / "test.csv.gz", tmp_path / "p.parquet")
    assert (test["task"], test["items"], test["classes"]) == ("labels", 90, ["A", "C", "G"])
    assert test["auroc"] == pytest.approx(metrics.roc_auc_score(true, probabilities(found)))
    marked = found.prediction.str.get_dummies(";")
    assert test["macro_f1"] == pytest.approx(metrics.f1_score(true, marked, average="macro"))
    assert test["auroc"] > 0.9

    for file in folder.iterdir():
        table = pd.read_csv(file, keep_default_na=False)
        saved(table[["sequence"]].join(table.marks.str.get_dummies(";")), file)
    assert tune(folder, "A,C,G", LEARNS).summary["test"]["auroc"] == test["auroc"]


def test_positions_of_a_genome(tune, tmp_path):
    (bases,) = sequences(1, 6000)
    true = np.array([{"A": "purine", "G": "purine", "C": "C"}.get(base, "none") for base in bases])
    lines = [f"chr1\t{at}\t{at + 1}\t{one}\n" for at, one in enumerate(true) if one != "none"]
    (tmp_path / "genes.bed").write_text("".join(lines))
    genome = fasta(tmp_path / "genome.fa", [("chr1", bases), ("gap", "N" * 40)])
    run = tune(genome, tmp_path / "genes.bed", LEARNS | {"train.steps": 40}, task="positions")
    found = predictions(run, genome, tmp_path / "p.parquet")
    assert found[found.name == "gap"].reason.notna().all()
    found = found[found.name == "chr1"]
    assert [*found.start, 6000] == [0, *found.end]
    predicted = np.repeat(found.prediction.to_numpy(), found.end - found.start)
    places = np.concatenate([np.arange(*one) for one in held_out(run)[["start", "end"]].to_numpy()])
    test = run.summary["test"]
    assert figures(test) == class_scores(true[places], predicted[places])
    assert min(test["mcc"], test["baselines"]["simple_features"]["mcc"]) > 0.9


def test_positions_of_recordings(tune, tmp_path):
    lines = ["file,start,end,label"]
    for take, start in enumerate(np.random.default_rng(0).uniform(0.05, 0.3, 24).round(2)):
        samples = np.random.default_rng(take).normal(0, 0.001, 9600)
        samples[round(start * 16000) :][:3200] *= 300
        sounds.save(tmp_path / f"audio/{take}.wav", samples)
        lines.append(f"{take}.wav,{start},{start + 0.2:.2f},noise")
    (tmp_path / "segments.csv").write_text("\n".join(lines))
    run = tune(tmp_path / "audio", tmp_path / "segments.csv", LEARNS | {"train.steps": 40}, "apc")
    assert run.summary["test"]["task"] == "positions"
    found = predictions(run, tmp_path / "audio/0.wav", tmp_path / "p.parquet")
    loud, (start, end) = found[found.prediction == "noise"], map(float, lines[1].split(",")[1:3])
    assert [loud.start.min(), loud.end.max()] == pytest.approx([start, end], abs=0.04)


def test_a_rare_class_is_not_given_up(tune, tmp_path):
    table = labelled(1500)
    # Even where it is likeliest it is the less likely, so the plain loss would never choose it.
    is_rare = (table.sequence.str[5] == "A") & (table.index % 5 < 2)
    table["label"] = np.where(is_rare, "rare", "usual")
    test = tune(saved(table, tmp_path / "t.csv"), settings=LEARNS).summary["test"]
    assert test["baselines"]["constant"]["accuracy"] > 0.85
    assert test["matrix"][0][0] > sum(test["matrix"][0]) / 2


def test_the_commands_write_text_that_no_spreadsheet_runs(small_run, folder, tmp_path, capsys):
    here = ["cluster.address=none", f"run.storage={tmp_path}", "--json"]
    assert main(["finetune", small_run("hyenadna").path, str(folder), "train.steps=2", *here]) == 0
    tuned = json.loads(capsys.readouterr().out)["path"]
    new = fasta(tmp_path / "new.fa", [("=A1", "ACGT"), ("none", ""), ("long", "ACGGT" * 30)])
    for name, separator in ("p.csv", ","), ("p.tsv", "\t"):
        assert main(["predict", tuned, str(new), str(tmp_path / name), *here]) == 0
        assert json.loads(capsys.readouterr().out)["skipped"] == {"the sequence has no bases": 1}
        found = pd.read_csv(tmp_path / name, sep=separator)
        assert [*found.name, *found.end] == ["'=A1", "none", "long", 4, 0, 150]
        assert set(found.prediction.dropna()) <= {"'=g", "a", "c/x"}
        assert probabilities(found).sum(1) == pytest.approx([1, np.nan, 1], nan_ok=True)
    assert main(["predict", tuned, str(folder), str(folder / "dev.csv.gz"), *here]) == 2
    assert main(["predict", small_run("hyenadna").path, str(new), "p.csv", *here]) == 2
    assert "not fine-tuned" in capsys.readouterr().err


@pytest.mark.parametrize(("classes", "numbered"), [(["fly", "2"], False), (["human", "1"], True)])
def test_a_matrix_numbers_all_its_columns_or_none(classes, numbered):
    (shown,) = matrices({"test": {"classes": classes, "matrix": [[1, 0], [0, 1]]}}, {})
    assert shown["numbered"] == numbered


def test_a_workloads_own_confusion_is_shown(small_run, capsys):
    run = small_run("pepper")
    confusion = run.summary["valid"]["confusion"]
    counts = np.ravel(confusion["matrix"])
    assert figures(confusion) == class_scores(*np.divmod(np.repeat(range(9), counts), 3))
    assert main(["status", run.path]) == 0
    assert re.search(rf"Held-out confusion MCC +{confusion['mcc']:.4f}", capsys.readouterr().out)
    assert "Confusion matrix (confusion)" in Path(run.path, "report.html").read_text()
