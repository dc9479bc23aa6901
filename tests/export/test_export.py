"""`orchestra export`, and what reads its result."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from pyarrow import parquet
from safetensors.torch import load_file, save_file

import orchestra
from orchestra import ConfigError, InputError, StorageError
from orchestra.cli import main
from tests.audio import sounds
from tests.genome.helpers import dna, encode, write
from tests.support import ROOT, final_weights, tree_bytes

TOKENS = torch.tensor(encode(dna(64))).view(2, 32)
HERE = {"cluster.address": "none", "train.steps": 2, "train.batch_size": 4}
STILL = {"optim.lr": 1e-30, "optim.weight_decay": 0}
IN_TRANSFORMERS = """
import sys, torch
from safetensors.torch import save_file
from transformers import AutoModelForMaskedLM

model, notes = AutoModelForMaskedLM.from_pretrained(sys.argv[1], output_loading_info=True)
assert type(model).__name__ == "BertForMaskedLM" and not any(notes.values()), notes
tokens = torch.tensor(eval(sys.argv[2]))
save_file({"logits": model(tokens, attention_mask=tokens != 0).logits}, sys.argv[3])
"""


class Tied(orchestra.Workload):
    def source(self):
        return orchestra.ArraySource({"x": np.arange(120, dtype="float32").reshape(40, 3) / 99})

    def model(self, dataset):
        model = torch.nn.Sequential(
            torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
        )
        model[2].weight = model[0].weight
        return model

    def step(self, model, batch):
        return {"loss": orchestra.Mean(model(batch["x"]).square().sum(), len(batch.ids))}


@pytest.fixture
def train(tmp_path):
    def run(recipe, settings=None):
        return orchestra.pretrain(
            recipe, {**HERE, "run.storage": tmp_path, **(settings or {})}
        ).path

    return run


@pytest.fixture
def exported(genome_run, tmp_path):
    return Path(orchestra.export(genome_run(), tmp_path / "export").path)


@pytest.mark.parametrize(
    "kind", [("hyenadna",), ("caduceus-ph",), ("caduceus-ps",), ("caduceus-ps", False)]
)
def test_a_genome_export_gives_the_runs_outputs_with_its_record_or_without(
    genome_run, tmp_path, kind
):
    expected = orchestra.load(genome_run(*kind))(TOKENS)
    orchestra.export(genome_run(*kind), tmp_path)
    assert torch.equal(orchestra.load(tmp_path)(TOKENS), expected)
    (tmp_path / "orchestra-export.json").unlink()
    assert torch.equal(orchestra.load(tmp_path)(TOKENS), expected)


def test_transformers_gives_the_same_logits_for_bert(train, tmp_path):
    run = train("demo-expression", {"data.length": 16, "optim.lr": 0.05, "optim.warmup": 0})
    export = orchestra.export(run, tmp_path / "bert").path
    tokens = torch.tensor([[5, 1, 700, 9, 31, 2], [44, 8, 1, 0, 0, 0]])
    expected = orchestra.load(run)(tokens)
    assert torch.equal(orchestra.load(export)(tokens), expected)
    arguments = [export, str(tokens.tolist()), tmp_path / "logits"]
    subprocess.run([sys.executable, "-c", IN_TRANSFORMERS, *arguments], check=True)
    theirs = load_file(tmp_path / "logits")["logits"]
    torch.testing.assert_close(theirs, expected, rtol=0, atol=1e-5)

    with pytest.raises(ConfigError, match=r"data\.genes cannot change"):
        train("demo-expression", {"data.genes": "other.txt", "run.init_from": export})
    later = train("demo-expression", {"run.init_from": export, **STILL})
    torch.testing.assert_close(orchestra.load(later)(tokens), expected, rtol=0, atol=1e-12)
    first, second = (orchestra.load_workload(path).dataset.metadata for path in (run, export))
    assert first["genes"] == second["genes"]
    assert np.array_equal(first["medians"], second["medians"])


@pytest.mark.parametrize("recipe", ["demo-expression", "demo-audio"])
def test_models_with_no_counterpart_keep_their_names(train, tmp_path, recipe):
    performer = {"data.encoding": "bins", "data.length": None, "model.head_width": 8}
    settings = {"data.valid_fraction": 0, **(performer if "expression" in recipe else {})}
    run = train(recipe, {"cluster.workers": 1, **settings})
    export = orchestra.export(run, tmp_path / "export").path
    own = orchestra.load(run).state_dict()
    torch.testing.assert_close(load_file(f"{export}/model.safetensors"), own, rtol=0, atol=0)
    torch.testing.assert_close(orchestra.load(export).state_dict(), own, rtol=0, atol=0)
    assert "were not evaluated" in Path(export, "README.md").read_text()


def test_an_export_starts_a_run_when_its_own_run_is_gone(train, tmp_path):
    first = train(Tied, {"optim.lr": 0.1})
    before = orchestra.load(first)
    export = orchestra.export(first, tmp_path / "export").path
    shutil.rmtree(first)
    after = orchestra.load(train(Tied, {"run.init_from": export, **STILL}))
    assert after[2].weight is after[0].weight
    torch.testing.assert_close(list(after.parameters()), list(before.parameters()))


def test_an_export_brings_its_model_settings_to_a_run(genome_run, train_genome, exported):
    later = train_genome({"data.length": 32, "run.init_from": exported, **STILL})
    assert final_weights(later) == final_weights(genome_run())


def test_an_export_brings_its_audio_features_and_they_cannot_change(train, tmp_path):
    audio = {"data.path": sounds.save(tmp_path / "a.wav"), "data.valid_fraction": 0}
    audio |= {"cluster.workers": 1, "data.length": 10, "train.batch_size": 2}
    features = {"data.bins": 20, "data.normalize": "none"}
    export = orchestra.export(train("demo-audio", audio | features), tmp_path / "export").path
    later = audio | {"run.init_from": export}
    data = orchestra.load_workload(train("demo-audio", later)).config.data
    assert (data.bins, data.normalize) == (20, "none")
    with pytest.raises(ConfigError, match=r"trained with data\.sample_rate=16000\. Leave it out"):
        train("demo-audio", later | {"data.sample_rate": 8000})


def test_evaluate_and_embed_take_an_export_or_a_release(genome_run, exported, tmp_path):
    genome = write(tmp_path / "new.fa", {"a": dna(300, 1), "b": dna(70, 2)})
    here = {"cluster.address": "none", "run.storage": tmp_path / "storage"}

    def results(path):
        orchestra.embed(path, genome, tmp_path / "out.parquet", {"cluster.address": "none"})
        vectors = parquet.read_table(tmp_path / "out.parquet")["embedding"].to_pylist()
        loss = orchestra.evaluate(path, {**here, "data.path": genome})["loss"]
        return [loss, *np.ravel(vectors)]

    # An export does not keep the run's batch size for evaluation, so sums may round otherwise.
    expected = pytest.approx(results(genome_run()), abs=1e-5)
    assert results(exported) == expected
    (exported / "orchestra-export.json").unlink()
    assert results(exported) == expected


def test_a_workload_of_your_own_reads_its_own_releases(train, tmp_path):
    @dataclass
    class Sizes:
        outputs: int = 1

    class Reader(Tied):
        model_settings = Sizes

        def model(self, dataset):
            return torch.nn.Linear(3, self.config.model.outputs, bias=False)

        def import_config(self, config):
            return {"model.outputs": config["n_out"]}

        def import_weights(self, weights):
            return {"weight": weights["kernel"].T}

    release, kernel = tmp_path / "release", torch.arange(6.0).view(3, 2) + 1
    write(release / "config.json", b'{"n_out": 2}')
    save_file({"kernel": kernel}, release / "model.safetensors")
    for path in (release, train(Reader, {"run.init_from": release, **STILL})):
        assert torch.equal(orchestra.load(path, workload=Reader).weight, kernel.T)


def test_an_import_hook_alone_does_not_touch_an_export(train, tmp_path):
    class FineTuned(Tied):
        def import_weights(self, weights):
            return {f"backbone.{name}": tensor for name, tensor in weights.items()}

    run = train(FineTuned)
    export = orchestra.export(run, tmp_path / "export", workload=FineTuned).path
    loaded = [orchestra.load(path, workload=FineTuned).state_dict() for path in (run, export)]
    torch.testing.assert_close(*loaded, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {f"x.{name}": w for name, w in weights.items()}, "x.0.bias: only in"),
        (lambda weights: {name: 2 * w for name, w in weights.items()}, "come back changed"),
    ],
)
def test_an_export_that_would_not_load_back_is_refused(train, tmp_path, change, message):
    class OneWay(Tied):
        def export_weights(self, weights):
            return change(weights)

    with pytest.raises(ConfigError, match=f"(?s)must undo.*{message}"):
        orchestra.export(train(OneWay), tmp_path / "export", workload=OneWay)
    assert not (tmp_path / "export").exists()


def test_the_command_exports_the_chosen_checkpoint_with_its_own_figures(
    genome_run, tmp_path, capsys
):
    run = genome_run()
    assert main(["export", run, "--checkpoint", "2", str(tmp_path), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["step"], shown["files"]) == (2, sorted(tree_bytes(tmp_path)))
    assert torch.equal(orchestra.load(tmp_path)(TOKENS), orchestra.load(run, checkpoint=2)(TOKENS))
    assert not torch.equal(orchestra.load(tmp_path)(TOKENS), orchestra.load(run)(TOKENS))
    records = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    (valid,) = (one for one in records if (one["split"], one["step"]) == ("valid", 2))
    card = (tmp_path / "README.md").read_text()
    assert f"| `loss` | {valid['loss']:.5g} |" in card
    assert f"`markov_2` | {valid['baselines']['markov_2']:.5g} |" in card
    with pytest.raises(ConfigError, match="holds one set of weights"):
        orchestra.load(tmp_path, checkpoint=3)


def test_an_export_names_no_local_path(exported):
    assert not any(b"private-place" in content for content in tree_bytes(exported).values())


def test_a_users_text_stays_text_in_the_card(train, tmp_path):
    class Odd(Tied):
        def step(self, model, batch):
            loss = super().step(model, batch)["loss"]
            return {"loss": loss, "a|`<b>\n# c": loss}

    export = orchestra.export(train(Odd), tmp_path / "export", workload=Odd).path
    assert "| `` a\\|`<b> # c `` |" in Path(export, "README.md").read_text()


def test_nothing_is_overwritten(genome_run, exported):
    for taken in (exported, Path(genome_run()), exported / "README.md"):
        before = tree_bytes(taken.parent)
        with pytest.raises(InputError, match="overwrites nothing"):
            orchestra.export(genome_run(), taken)
        assert tree_bytes(taken.parent) == before


def test_changed_weights_are_noticed(exported):
    weights = exported / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(StorageError, match="is not the file that was exported"):
        orchestra.load(exported)


def test_an_export_never_imports_what_it_names(exported, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    record = exported / "orchestra-export.json"
    record.write_text(record.read_text().replace('"genome"', '"planted:Planted"'))
    with pytest.raises(ConfigError, match="never imports code"):
        orchestra.load(exported)


@pytest.mark.parametrize("words", [["--help"], ["genome", "score", "--help"]])
def test_help_names_a_workloads_commands_and_imports_nothing_heavy(words):
    command = [sys.executable, "-X", "importtime", "-m", "orchestra", *words]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "score" in shown.stdout
    assert "orchestra.cli.command" in imported
    assert not imported & {"torch", "ray", "pyarrow"}
