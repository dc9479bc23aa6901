"""A longer context for a model that was trained with no thought of one."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import orchestra
from orchestra.workloads.genome import score
from tests.finetune.helpers import labelled, saved
from tests.formats.frozen import thaw
from tests.genome.helpers import dna, encode
from tests.results.small_runs import HERE, embedded, fasta, vectors

TOKENS = torch.tensor(encode(dna(24)))[None].long()
STILL = {"optim.lr": 1e-30, "optim.min_lr": 0, "optim.name": "adamw"}


@pytest.fixture
def genome(tmp_path):
    return fasta(tmp_path / "longer.fa", [("chr1", dna(3000))])


@pytest.fixture
def go_on(tmp_path, genome):
    def train(origin, length, settings=STILL, recipe="hyenadna", path=genome):
        stage = {"run.init_from": origin, "data.length": length, "data.path": path}
        short = {"train.steps": 2, "train.batch_size": 2, "optim.warmup": 0}
        short |= {"run.storage": tmp_path / "later", "data.valid_fraction": 0.2}
        return orchestra.pretrain(recipe, HERE | stage | short | settings).path

    return train


@torch.no_grad()
def outputs(path, tokens=TOKENS):
    return orchestra.load(path)(tokens)


def tables(path):
    return [one for name, one in orchestra.load(path).state_dict().items() if ".pos_emb." in name]


def as_release(run, folder):
    Path(orchestra.export(run, folder).path, "orchestra-export.json").unlink()
    return folder


@pytest.mark.parametrize("name", ["hyenadna", "caduceus-ps", "caduceus-ph", "llama", "encoder"])
def test_longer_rows_leave_the_outputs_on_short_ones(small_run, go_on, genome, tmp_path, name):
    first = small_run(name).path
    torch.testing.assert_close(outputs(go_on(first, 200)), outputs(first), atol=1e-7, rtol=0)
    rows = embedded(first, genome, tmp_path / "out.parquet", {"data.length": 1000}, windows=True)
    workload = orchestra.load_workload(first)
    with torch.no_grad():
        whole = workload.embed(orchestra.load(first), workload.encode(dna(3000), length=1000).batch)
    assert vectors(rows) == pytest.approx(whole.numpy(), abs=1e-5)


def test_hyenadna_goes_on_from_the_first_release_and_from_exports(go_on, tmp_path):
    stored = thaw("hyenadna", tmp_path)
    tokens = TOKENS[:, : orchestra.load_workload(stored.run).config.data.length]
    for origin in stored.run, stored.export, as_release(stored.run, tmp_path / "release"):
        later = go_on(origin, 200)
        torch.testing.assert_close(
            outputs(later, tokens), outputs(origin, tokens), atol=1e-7, rtol=0
        )
        assert {table.shape[1] for table in tables(later)} == {202}
    # The last has the release's `model.max_length`, which its rows have outgrown.
    for copy in orchestra.export(later, tmp_path / "a").path, as_release(later, tmp_path / "b"):
        torch.testing.assert_close(tables(copy), tables(later), atol=0, rtol=0)


def test_the_tables_do_not_depend_on_the_stages_before(small_run, go_on):
    first = small_run("hyenadna").path
    direct = tables(go_on(first, 300))
    for between in 10, 100:
        torch.testing.assert_close(tables(go_on(go_on(first, between), 300)), direct)
    time = direct[1].flatten()
    torch.testing.assert_close(time.diff(), torch.full((301,), 1 / 33))


def test_the_new_reach_is_trained_and_the_run_resumes(small_run, go_on):
    first, moving = small_run("hyenadna").path, {"optim.lr": 0.2, "run.name": "long"}
    go_on(first, 200, moving)
    later = go_on(first, 200, moving | {"train.steps": 3})
    rows = torch.tensor(encode(dna(200))).repeat(2, 1).long()
    rows[1, :20] = 17 - rows[1, :20]
    near, far = (outputs(run, rows)[:, -1].diff(dim=0).abs().max() for run in (first, later))
    assert near < 1e-5 < far / 10


@pytest.mark.parametrize("name", ["hyenadna", "llama"])
def test_a_variant_is_scored_in_a_longer_window(small_run, genome, tmp_path, name):
    run, bases = small_run(name).path, dna(3000)
    ref, alt = bases[899], "A" if bases[899] != "A" else "C"
    (table := tmp_path / "a.tsv").write_text(f"chrom\tpos\tref\talt\nchr1\t900\t{ref}\t{alt}\n")
    out = score(run, genome, table, tmp_path / "scores.tsv", window=200, settings=HERE).path
    rows = [encode(bases[799:899] + base + bases[900:999]) for base in (ref, alt)]
    tokens = torch.stack([torch.tensor(row) for row in rows]).long()
    each = outputs(run, tokens)[:, :-1].double().log_softmax(-1).gather(-1, tokens[:, 1:, None])
    expected = float(each.diff(dim=0).sum())
    assert pd.read_csv(out, sep="\t").score[0] == pytest.approx(expected, abs=1e-5)


def test_hyenadna_is_applied_to_rows_longer_than_its_own(small_run, tune, genome, tmp_path):
    run = small_run("hyenadna").path
    longer, losses = HERE | {"data.path": genome, "data.length": 200}, []
    for model in run, as_release(run, tmp_path / "release"):
        losses.append(orchestra.evaluate(model, longer)["loss"])
        table = saved(labelled(30, 100), tmp_path / "table.csv")
        tuned = tune(table, None, {"data.length": 100}, str(model))
        torch.testing.assert_close(tables(tuned), tables(run), atol=0, rtol=0)
    assert losses[0] == pytest.approx(losses[1])


def test_bert_goes_on_with_more_genes_for_each_cell(small_run, go_on):
    first = small_run("bert")
    later = go_on(
        first.path,
        40,
        STILL | {"data.min_genes": 5, "data.obs": []},
        "demo-expression",
        first.input,
    )
    torch.testing.assert_close(outputs(later), outputs(first.path), atol=1e-7, rtol=0)
    assert outputs(later, TOKENS.repeat(1, 2)[:, :40]).shape[1] == 40


def test_a_reach_below_the_rows_of_a_new_model_is_refused_at_once(go_on, tmp_path):
    with pytest.raises(orchestra.ConfigError, match=r"exceeds model\.max_length=50"):
        go_on(None, 200, {"model.max_length": 50})
    assert not (tmp_path / "later/blocks").exists()
