"""Each export's own example, in a process that has no Orchestra."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import orchestra
from orchestra import ArraySource, Mean, Workload
from orchestra.workloads.genome.layers import as_read
from orchestra.workloads.genome.tokens import LETTERS, PAD
from tests.audio import sounds
from tests.expression import matrices
from tests.finetune.helpers import QUICK, labelled, predictions, saved
from tests.modern.helpers import tones
from tests.results.small_runs import HERE, embedded

SEQUENCES = ["GATTACAGATTACA", "ttagggNttaggg"]
# The model, what it is tuned on, with which head; and the class that takes the export.
CASES = {
    ("llama", None, None): "LlamaForCausalLM",
    ("encoder", None, None): "EuroBertForMaskedLM",
    ("hyenadna", None, None): "HyenaDNAForCausalLM",
    ("caduceus-ps", None, None): "CaduceusForMaskedLM",
    ("caduceus-ph", None, None): "CaduceusForMaskedLM",
    ("wav2vec2", None, None): "Wav2Vec2ForPreTraining",
    ("bert", None, None): "BertForMaskedLM",
    ("bert-v2", None, None): "BertForMaskedLM",
    ("encoder", "gc", "mean"): "EuroBertForSequenceClassification",
    ("encoder", "positions", "auto"): "EuroBertForTokenClassification",
    ("llama", "positions", "auto"): "LlamaForTokenClassification",
    ("llama", "label", "position"): "TunedModel",
    ("hyenadna", "positions", "auto"): "TunedModel",
    ("caduceus-ps", "gc", "max"): "TunedModel",
    ("wav2vec2", "label", "mean"): "Wav2Vec2ForSequenceClassification",
    ("wav2vec2", "label", "max"): "TunedModel",
    ("wav2vec2", "positions", "auto"): "Wav2Vec2ForAudioFrameClassification",
    ("wav2vec2", "text", "auto"): "Wav2Vec2ForCTC",
    ("bert-v2", "kind", "position"): "TunedModel",
}


def _labelled(model, labels, run, desk):
    if model.startswith("bert"):
        return run.input, labels, {}
    if model != "wav2vec2" and labels == "positions":
        (desk / "a.bed").write_text("c300\t0\t90\tx\nc300\t200\t250\tx\nc250\t100\t200\tx\n")
        return run.input, desk / "a.bed", {"task": labels}
    if model != "wav2vec2":
        return saved(labelled(60), desk / "table.csv"), labels, {}
    texts = tones(desk / "tones", 14)
    table = pd.DataFrame({"name": [f"{n}.wav" for n in texts], "text": list(texts.values())})
    table["label"] = ["x", "y"] * 7
    if labels == "positions":
        table = table.assign(start=0.1, end=0.3).drop(columns="text")
    options = {"column": labels} if labels == "label" else {"task": labels}
    options |= {"column": "text"} if labels == "text" else {}
    return desk / "tones", saved(table, desk / f"{labels}.csv"), options


@pytest.fixture(scope="module")
def desk(small_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    sounds.save(folder / "speech.wav", sounds.speech(0.7))
    for number, (model, labels, head) in enumerate(CASES):
        run = small_run(model)
        if labels:
            path, labels, options = _labelled(model, labels, run, folder)
            settings = {"finetune.head": head, "run.storage": folder / "runs", "optim.lr": 0.03}
            run = orchestra.finetune(run.path, path, labels, QUICK | settings, **options)
        orchestra.export(run.path, folder / f"e{number}", with_code=True)
    script = Path(__file__).with_name("without_orchestra.py")
    exports = [folder / f"e{number}" for number in range(len(CASES))]
    environment = os.environ | {"HF_MODULES_CACHE": str(folder / "modules"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, script, *exports], cwd=folder, env=environment, check=True)
    return folder


def _raw_input(model, workload, desk):
    """The card's input, as Orchestra's blocks have it."""
    if model == "wav2vec2":
        samples = torch.tensor(sounds.speech(0.7) * 32768).short()[None]
        return {
            "waveform": samples,
            "scale": torch.tensor([2.0**-15]),
            "length": torch.tensor([11_200]),
        }
    if not model.startswith("bert"):
        rows = [[LETTERS[ord(letter)] for letter in one] for one in SEQUENCES]
        return {"tokens": torch.tensor([row + [PAD] * (14 - len(row)) for row in rows])}
    inner = getattr(workload, "inner", workload)
    genes = inner.dataset.metadata["genes"]
    counts = pd.DataFrame([[5, 0, 12, 1] + [0] * (len(genes) - 4)], ["cell"], genes)
    inner.config.data.path, inner.config.data.min_genes = (
        str(matrices.h5ad(desk / "a.h5ad", counts)),
        1,
    )
    source = inner.embedding_source(())
    (rows,) = source.read(source.pieces()[0], inner.dataset.metadata)
    columns = {name: torch.tensor(one.astype(np.int64)) for name, one in rows.columns.items()}
    return columns | {"tokens": columns["tokens"][:, : columns["length"][0]]}


@pytest.mark.parametrize(("number", "case"), list(enumerate(CASES)), ids=[str(c) for c in CASES])
def test_the_cards_example_goes_from_raw_input_to_our_logits(number, case, desk):
    export, (name, labels, _) = desk / f"e{number}", case
    found = torch.load(export / "found.pt")
    assert found["class"] == CASES[case]
    assert bool(list(export.glob("*.py"))) == (not hasattr(transformers, found["class"]))
    model, workload = orchestra.load(export), orchestra.load_workload(export)
    batch = _raw_input(name, workload, desk)
    with torch.no_grad():
        if labels:
            logits = model(batch)
        elif name == "wav2vec2":
            logits = model.project_hid(workload.embed_positions(model, batch).vectors)
        elif name.startswith("caduceus"):
            logits = model(as_read(batch["tokens"], workload.config.model), batch["tokens"] != PAD)
        else:
            logits = model(batch["tokens"])
    real = batch["tokens"] != PAD if logits.ndim == 3 and batch.keys() == {"tokens"} else ...
    assert logits[real].std() > 1e-3
    torch.testing.assert_close(found["logits"][real], logits[real], atol=2e-5, rtol=1e-6)
    if labels == "text":
        heard = predictions(export, desk / "speech.wav", desk / "heard.parquet")
        assert found["text"] == heard.prediction[0]


def test_code_is_added_only_when_asked_and_only_where_there_is_some(small_run, tmp_path):
    plain = orchestra.export(small_run("hyenadna").path, tmp_path / "a")
    assert not [name for name in plain.files if name.endswith(".py")]
    assert "auto_map" not in json.loads((tmp_path / "a/config.json").read_text())
    assert "--with-code" in (tmp_path / "a/README.md").read_text()
    with pytest.raises(orchestra.ConfigError, match="no model file"):
        orchestra.export(small_run("apc").path, tmp_path / "b", with_code=True)
    assert not (tmp_path / "b").exists()


def test_orchestra_runs_nothing_from_an_export(small_run, tmp_path):
    orchestra.export(small_run("hyenadna").path, tmp_path, with_code=True)
    (tmp_path / "modeling_genome.py").write_text("raise SystemExit('run')")
    assert orchestra.load(tmp_path)(torch.tensor([[7, 8]])).shape == (1, 2, 16)


def test_tokenizers_read_as_orchestra_does_and_never_guess_a_gene(desk):
    genome = transformers.AutoTokenizer.from_pretrained(desk / "e1")
    letters = bytes(LETTERS).decode()
    assert genome(f"{letters}\n[MASK]").input_ids == [*LETTERS.values(), 3]
    assert genome.decode(genome("acgu").input_ids) == "ACGT"
    cells = transformers.AutoTokenizer.from_pretrained(desk / "e7")
    genes = orchestra.load_workload(desk / "e7").dataset.metadata["genes"]
    assert cells(" ".join(genes)).input_ids == [2, *range(4, 4 + len(genes)), 3]
    with pytest.raises(Exception, match="WordLevel"):
        cells("NO-SUCH-GENE")


@pytest.mark.parametrize("name", ["llama", "encoder", "wav2vec2"])
def test_what_transformers_saves_again_is_a_release(name, small_run, tmp_path):
    run = small_run(name)
    orchestra.export(run.path, tmp_path / "a")
    kind = json.loads((tmp_path / "a/config.json").read_text())["architectures"][0]
    getattr(transformers, kind).from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "b")
    assert embedded(
        tmp_path / "b", run.input, tmp_path / "b.pq", {"train.batch_size": 1}
    ) == embedded(run, run.input, tmp_path / "a.pq", {"train.batch_size": 1})


class FromFolder(Workload):
    def source(self):
        return ArraySource({"tokens": np.random.default_rng(0).integers(0, 20, (40, 8))})

    def model(self, dataset):
        return transformers.AutoModelForCausalLM.from_pretrained(self.config.data.path)

    def step(self, model, batch):
        tokens = batch["tokens"]
        count = tokens[:, 1:].numel()
        return {"loss": Mean(model(tokens, labels=tokens).loss * count, count)}


def test_a_users_stock_model_exports_its_config_and_outlives_its_folder(tmp_path):
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "start")
    settings = {"data.path": tmp_path / "start", "train.steps": 2, "train.batch_size": 4}
    run = orchestra.pretrain(FromFolder, HERE | settings | {"run.storage": tmp_path / "runs"})
    tokens = torch.arange(8)[None]
    expected = orchestra.load(run)(tokens).logits
    shutil.rmtree(tmp_path / "start")
    orchestra.export(run, tmp_path / "out")
    assert str(tmp_path) not in (tmp_path / "out/config.json").read_text()
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for model in orchestra.load(run), orchestra.load(tmp_path / "out"), stock:
        torch.testing.assert_close(model(tokens).logits, expected, atol=1e-6, rtol=0)
