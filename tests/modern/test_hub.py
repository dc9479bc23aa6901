import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pandas as pd
import pytest
import soundfile
import torch
import transformers

import orchestra
from orchestra.runs import hub
from tests.finetune.helpers import QUICK, labelled, predictions, saved
from tests.modern.helpers import WAV2VEC2
from tests.results.small_runs import HERE, embedded
from tests.support import require, run_cli, shared_file

COMMIT = "ab" * 20


@pytest.fixture
def cached(small_run, tmp_path, monkeypatch):
    """The hub's cache as a download leaves it, in offline mode."""
    home = tmp_path / "cache/models--lab--dna"
    orchestra.export(small_run("llama").path, home / f"snapshots/{COMMIT}/small")
    (home / "refs").mkdir()
    for name in "main", "v1":
        (home / "refs" / name).write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(home.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub._fetched.cache_clear()
    return home


def recorded(run):
    return json.loads(Path(run.path, "orchestra.json").read_text())["started_from"]


def test_an_address_serves_wherever_a_model_does(cached, small_run, tmp_path):
    run, pinned = small_run("llama"), f"hf://lab/dna/small@{COMMIT}"
    expected = embedded(run, run.input, tmp_path / "a.pq")
    for address in "hf://lab/dna/small", "hf://lab/dna/small/@v1", pinned:
        assert embedded(address, run.input, tmp_path / "b.pq") == expected
    assert orchestra.embed(address, run.input, tmp_path / "b.pq", HERE)["revision"] == pinned
    assert (
        orchestra.evaluate("hf://lab/dna/small", HERE | {"data.path": run.input})["path"] == pinned
    )
    table, here = saved(labelled(60), tmp_path / "a.csv"), {"run.storage": tmp_path / "runs"}
    tuned = orchestra.finetune("hf://lab/dna/small", table, None, QUICK | here)
    settings = {
        "run.init_from": "hf://lab/dna/small",
        "data.path": run.input,
        "train.batch_size": 2,
    }
    further = orchestra.pretrain("genome-llama", QUICK | here | settings | {"data.length": 32})
    assert recorded(tuned) == recorded(further) == pinned
    orchestra.export(further, tmp_path / "out")
    assert pinned in (tmp_path / "out/README.md").read_text()
    shutil.rmtree(cached)  # A run that has begun needs the hub no more.
    hub._fetched.cache_clear()
    again = orchestra.pretrain(f"{further.path}/config.yaml", {"train.steps": 5})
    assert (again.path, again.summary["step"]) == (further.path, 5)


@pytest.mark.slow
def test_a_cluster_reads_one_copy_on_its_storage(cached, small_run, ray_address, tmp_path):
    settings = QUICK | {
        "cluster.address": ray_address,
        "cluster.workers": 2,
        "run.storage": tmp_path,
    }
    orchestra.finetune(
        "hf://lab/dna/small", saved(labelled(60), tmp_path / "a.csv"), None, settings
    )
    (copy,) = tmp_path.glob("blocks/release-*/model.safetensors")
    written = copy.stat().st_mtime_ns
    (cached / f"snapshots/{COMMIT}/small/model.safetensors").write_bytes(b"no worker reads this")
    run = small_run("llama")
    own = {key: value for key, value in settings.items() if key.startswith(("cluster", "run"))}
    assert len(embedded("hf://lab/dna/small", run.input, tmp_path / "a.pq", own)) == 7
    assert copy.stat().st_mtime_ns == written


@pytest.mark.parametrize(
    ("address", "complaint"),
    [
        ("hf://dna", "hf://OWNER/NAME"),
        ("hf://lab/dna/../../x", "hf://OWNER/NAME"),
        ("hf://lab/other", "Cannot fetch hf://lab/other"),
        ("hf://lab/dna", "no config.json"),
        ("hf://lab/dna/small", "a pickle"),
    ],
)
def test_an_address_that_gives_no_model_gets_one_message(address, complaint, cached):
    weights = cached / f"snapshots/{COMMIT}/small/model.safetensors"
    weights.rename(weights.with_name("pytorch_model.bin"))
    with pytest.raises(orchestra.OrchestraError, match=complaint):
        orchestra.load(address)


@pytest.fixture(scope="module")
def release():
    try:
        return hub.find_model(WAV2VEC2).directory.uri
    except orchestra.InputError:
        require(False, f"needs the download of {WAV2VEC2}")


@pytest.mark.slow
def test_a_real_release_transcribes_as_it_does_in_transformers(release, tmp_path):
    folder = shared_file("data/audio/librispeech")
    settings = HERE | {"run.storage": tmp_path}
    done = run_cli("predict", WAV2VEC2, folder, tmp_path / "out.csv", "--json", settings=settings)
    assert json.loads(done.stdout)["revision"] == f"{WAV2VEC2}@{Path(release).name}", done.stderr
    found = pd.read_csv(tmp_path / "out.csv").set_index("name").prediction
    assert found["1688/1688-142285-0002.flac"] == "YOU DON'T MEAN THAT YOU THOUGHT ME SO SILLY"
    processor = transformers.AutoProcessor.from_pretrained(release)
    stock = transformers.AutoModelForCTC.from_pretrained(release)
    assert len(found) == 80
    for name in found.index[:: 1 if os.environ.get("ALL_RECORDINGS") else 8]:
        inputs = processor(
            soundfile.read(folder / name)[0], sampling_rate=16000, return_tensors="pt"
        )
        with torch.no_grad():
            assert processor.batch_decode(stock(**inputs).logits.argmax(-1)) == [found[name]]


@pytest.mark.slow
def test_tuning_a_real_release_goes_on_from_its_letters(release, tmp_path):
    digits, words = shared_file("data/audio/fsdd"), {1: "one", 7: "seven"}
    rows = [(digits / f"{d}_jackson_{n}.wav", word) for d, word in words.items() for n in range(7)]
    table = saved(pd.DataFrame(rows, columns=["file", "text"]), tmp_path / "list.csv")
    settings = {
        "train.steps": 1,
        "optim.lr": 1e-9,
        "finetune.tune": "head",
        "run.storage": tmp_path,
    }
    run = orchestra.finetune(WAV2VEC2, table, table, HERE | settings, task="text")
    before, after = (
        predictions(model, table, tmp_path / "a.pq", {"run.storage": tmp_path}).prediction
        for model in (WAV2VEC2, run)
    )
    # It mishears many of these, and with letters that the new head lacks.
    can_be_spelt = before.str.fullmatch("[ENOSV]+")
    assert can_be_spelt.sum() >= 4
    assert list(after[can_be_spelt]) == list(before[can_be_spelt].str.lower())
