"""Every code block of the README and the manual is run, or listed with the reason why not."""

import shutil
from contextlib import chdir
from pathlib import Path

import pytest

import orchestra
from orchestra.runs.settings import configure
from tests.docs import stand_ins
from tests.docs.pages import PAGES, WALKTHROUGHS, blocks, name_of
from tests.docs.reader import AT_MOST, HERE, NOT_RUN, TESTED_BY, Reader, commands, listed, shrinking
from tests.support import ROOT

RUNS = {
    "GENOME_RUN": ("hyenadna", "hg38.fa"),
    "AUDIO_RUN": ("apc", "recordings"),
    "CELL_RUN": ("geneformer", "cells.h5ad"),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    stand_ins.write_all(folder := tmp_path_factory.mktemp("stand-ins"))
    return folder


@pytest.fixture(scope="module")
def runs(files, tmp_path_factory):
    def train(recipe, path):
        given = {"data.path": files / path, "run.storage": tmp_path_factory.mktemp("runs")}
        return orchestra.pretrain(recipe, given | shrinking(configure(recipe, given).config))

    made = {name: train(*how) for name, how in RUNS.items()}
    with chdir(files):  # In place of releases from the Hugging Face hub.
        orchestra.export(made["GENOME_RUN"], tiny := "hub/LongSafari/hyenadna-tiny-1k-seqlen-hf")
        Path(tiny, "orchestra-export.json").unlink()
        made["SPEECH_RUN"] = train("wav2vec2", "recordings")
        made["LLAMA_RUN"] = train("genome-llama", "hg38.fa")
        tuning = {"cluster.address": "none", "train.steps": 1}
        tuned = orchestra.finetune(
            made["SPEECH_RUN"], "recordings", "transcripts.csv", tuning, task="text"
        )
        orchestra.export(tuned, "hub/facebook/wav2vec2-base-960h")
        orchestra.export(made["CELL_RUN"], "hub/ctheodoris/Geneformer/Geneformer-V2-104M")
    return made


@pytest.fixture
def reader(files, runs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "desk"))
    monkeypatch.setenv("ORCHESTRA_STORAGE", str(tmp_path / "runs"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.syspath_prepend(Path.cwd())
    reader = Reader(monkeypatch, runs)
    yield reader
    reader.notebook.names.clear()  # Or `load` would find these classes in other tests.


def follow(page, reader):
    for line, language, text in blocks(page):
        try:
            reader.follow(language, text)
        except (Exception, SystemExit) as error:
            raise AssertionError(f"The block at {page.name}:{line} fails") from error


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page not in WALKTHROUGHS], ids=name_of
)
def test_the_pages_blocks_run(page, reader):
    follow(page, reader)


@pytest.mark.parametrize("page", WALKTHROUGHS, ids=name_of)
def test_a_walkthrough_needs_only_an_empty_folder(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ORCHESTRA_STORAGE", raising=False)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.syspath_prepend(tmp_path / "hf")
    monkeypatch.setitem(AT_MOST, "data.length", 128)  # Its items fit in a row, as on the page.
    monkeypatch.setitem(HERE, "train.batch_size", 32)
    reader = Reader(monkeypatch, {})
    for name in ("np", "torch", "orchestra"):  # It must import what it uses.
        del reader.notebook.names[name]
    follow(page, reader)
    shown = {text.splitlines()[0] for _, language, text in blocks(page) if language == "csv"}
    assert shown <= {file.read_text().splitlines()[0] for file in tmp_path.glob("*.csv")}
    assert len(list(tmp_path.glob("*/orchestra-export.json"))) == 1


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("", "orchestra recipes", "Tag the block"),
        ("sh", "helm install orchestra", "Nothing covers"),
        ("sh", "kubectl apply -k k8s/overlays/gone", "k8s/overlays/gone"),
        ("sh", "sbatch slurm/pretrain.sbatch hyenadna data.path=gone.fa", "gone.fa"),
        ("sh", "ray job submit --gone -- orchestra recipes", "--gone"),
        ("sh", "make gone", "exit status 2"),
        ("yaml", "extends: demo\ntrain: {gone: 1}", "train.gone"),
        ("python", "class A(orchestra.Workload):\n    def gone(self): ...", "never call"),
    ],
)
def test_a_wrong_block_fails(reader, language, text, complaint):
    with pytest.raises(Exception, match=complaint):
        reader.follow(language, text)


def test_the_lists_of_exceptions_are_current():
    scripts = [text for page in PAGES for _, language, text in blocks(page) if language == "sh"]
    exceptions = TESTED_BY | NOT_RUN
    used = {listed(words, exceptions) for script in scripts for words in commands(script)}
    assert used - {None} == exceptions.keys()
    assert all((ROOT / test).exists() for test in TESTED_BY.values())
