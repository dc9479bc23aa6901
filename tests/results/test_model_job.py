"""`genome score` and `genome track` have the workers and the resuming of `predict`."""

import logging
from pathlib import Path

import pandas as pd
import pytest
import torch

import orchestra
from orchestra.inference.worker import Inference
from orchestra.workloads.genome import score, track
from tests.results.small_runs import bases, fasta

LETTERS = bases(200)


@pytest.fixture
def commands(small_run, tmp_path):
    run, genome = small_run("hyenadna").path, fasta(tmp_path / "g.fa", [("c", LETTERS)])
    lines = (f"c\t{n + 1}\t.\t{LETTERS[n : n + 2]}\t{LETTERS[n]},<DEL>\n" for n in range(50, 90))
    (vcf := tmp_path / "v.vcf").write_text("".join(lines))

    def command(verb, **options):
        out, what = tmp_path / "out.parquet", vcf if verb is score else "all"
        return pd.read_parquet(verb(run, genome, what, out, **{"batch_size": 2, **options}).path)

    return command


@pytest.mark.parametrize("verb", [score, track])
@pytest.mark.parametrize("change", ["nothing", "genome", "window", "strands"])
def test_only_the_same_command_resumes(commands, tmp_path, monkeypatch, caplog, verb, change):
    real, firsts, stop = Inference._apply, [], [2]

    def apply(inference, task):
        if len(firsts) in stop:
            raise KeyboardInterrupt
        firsts.append(task.first)
        return real(inference, task)

    monkeypatch.setattr(Inference, "_apply", apply)
    with pytest.raises(KeyboardInterrupt):
        commands(verb)
    assert not (tmp_path / "out.parquet").exists()
    done = 2 * firsts[1]
    firsts.clear()
    stop.clear()
    if change == "genome":
        fasta(tmp_path / "g.fa", [("c", LETTERS[:40] + "N" + LETTERS[41:])])
    options = {"window": {"window": 30}, "strands": {"both_strands": True}}.get(change, {})
    with caplog.at_level(logging.INFO, "orchestra"):
        resumed = commands(verb, batch_size=3, **options)
    assert firsts[0] == (done if change == "nothing" else 0)
    assert ("Scoring " if verb is score else "Tracking ") in caplog.text
    pd.testing.assert_frame_equal(resumed, commands(verb, **options), atol=1e-5)


@pytest.mark.slow
def test_two_workers_give_the_scores_of_one(commands, ray_address):
    settings = {"cluster.address": ray_address, "cluster.workers": 2}
    for verb in score, track:
        pd.testing.assert_frame_equal(commands(verb, settings=settings), commands(verb), atol=1e-5)


def test_rows_are_drawn_only_a_little_ahead(small_run, tmp_path):
    job, rows = orchestra.ModelJob(small_run("hyenadna").path), iter(range(10_000))

    def double(model, numbers, device):
        return 2 * torch.tensor(numbers)[:, None]

    with job.output(tmp_path / "out.txt") as file:
        results = job.map(double, rows, 10_000, identity=None, batch_size=2)
        assert [next(results)[0] for _ in range(100)] == list(range(0, 200, 2))
        assert next(rows) < 500
        file.touch()


def test_scoring_needs_no_writable_storage(commands, small_run, monkeypatch, caplog):
    expected, storage = commands(score), Path(small_run("hyenadna").path).parent
    monkeypatch.setattr("os.access", lambda path, mode: False)
    monkeypatch.setenv("ORCHESTRA_STORAGE", str(storage.parent / "genome.fa/runs"))
    assert commands(score).equals(expected)
    assert "is read-only, so this cannot resume" in caplog.text
