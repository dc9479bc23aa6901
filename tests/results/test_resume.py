import json
import logging
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import orchestra
from orchestra.blocks.format import checksum
from orchestra.inference import resume
from orchestra.inference.worker import Inference
from tests.results import own
from tests.results.small_runs import HERE, bases, embedded, fasta, vectors
from tests.storage.conftest import gcs_emulator, google_bucket  # noqa: F401
from tests.support import ROOT, command_line, tree_bytes, wait_until

ROWS, STOP = 64, 48
"""With SMALL, a task has 16 rows, so one begins at STOP."""
SMALL = {"train.batch_size": 2}


class Waits(own.Embeds):
    """While the file `hold` is there, it takes long enough to save, and then waits at STOP."""

    def embed(self, model, batch):
        hold = Path(self.config.data.path).with_name("hold")
        if hold.exists() and STOP - 1 in batch.ids:
            time.sleep(2.1)
        while hold.exists() and STOP in batch.ids:
            hold.write_text("reached")
            time.sleep(0.05)
        return super().embed(model, batch)


class Scaled(own.Embeds):
    scale = 1

    def embed(self, model, batch):
        return super().embed(model, batch) * self.scale


class Rows:
    """Notes the rows that the model is given in this process, and can fail at one."""

    def __init__(self, monkeypatch):
        self.seen, self.stop, self.error = [], None, KeyboardInterrupt
        real = Inference._embed

        def embed(inference, task):
            if self.stop in task.rows:
                self.stop = None
                raise self.error
            self.seen += task.rows
            return real(inference, task)

        monkeypatch.setattr(Inference, "_embed", embed)

    def take(self):
        seen, self.seen = self.seen, []
        return seen


class Job:
    def __init__(self, folder, rows):
        self.run, self.rows = own.trained(Scaled, folder), rows
        self.input, self.out = folder / "new.npy", folder / "out/out.parquet"
        self.blocks, self.workload = folder / "runs/blocks", Scaled
        np.save(self.input, own.points(ROWS))

    def embed(self, settings=None, out=None):
        settings = SMALL | (settings or {})
        return embedded(self.run, self.input, out or self.out, settings, workload=self.workload)

    def interrupt(self, settings=None):
        """Gives the number of rows that were finished."""
        self.rows.stop = STOP
        with pytest.raises(KeyboardInterrupt):
            self.embed(settings)
        return len(self.rows.take())

    def kept(self):
        return sorted(self.blocks.glob(".resume-*/work/vectors-*/0*"))

    def leftovers(self):
        return [*self.blocks.glob(".[rt]*"), *self.out.parent.glob(".*")]


@pytest.fixture
def rows(monkeypatch):
    return Rows(monkeypatch)


@pytest.fixture
def job(tmp_path, rows):
    return Job(tmp_path, rows)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_process_is_resumed_and_a_live_one_left_alone(job, rows, tmp_path, number):
    job.workload, hold = Waits, tmp_path / "hold"
    job.embed(out=tmp_path / "whole.parquet")
    hold.touch()
    settings = HERE | SMALL | {"workload": f"{__name__}:Waits"}
    words = command_line("embed", job.run, job.input, job.out, settings=settings)
    with subprocess.Popen(words, cwd=ROOT) as p:
        try:
            wait_until(lambda: p.poll() is not None or (hold.read_text() and job.kept()), 60)
            before = job.kept()
            with pytest.raises(orchestra.ConfigError, match="Another command is already writing"):
                job.embed({"run.seed": 5})
            job.workload = Scaled
            job.embed(out=tmp_path / "other.parquet")
            assert job.kept() == before
            p.send_signal(number)
            assert p.wait(60) == (4 if number == signal.SIGTERM else -number)
        finally:
            p.kill()
    hold.unlink()
    rows.take()
    job.workload = Waits
    job.embed()
    assert rows.take() == list(range(STOP, ROWS))
    assert job.out.read_bytes() == (tmp_path / "whole.parquet").read_bytes()
    assert not job.leftovers()


@pytest.mark.parametrize("name", ["hyenadna", "apc"])
def test_windows_are_pooled_across_an_interruption(small_run, name, rows, tmp_path, caplog):
    run, out = small_run(name), tmp_path / "out.parquet"
    whole = embedded(run, run.input, out, SMALL)
    total, rows.stop = len(rows.take()), 7
    with pytest.raises(KeyboardInterrupt):
        embedded(run, run.input, out, SMALL)
    done = len(rows.take())
    with caplog.at_level(logging.INFO, "orchestra"):
        resumed = embedded(run, run.input, out, {"train.batch_size": 5})
    assert f"Resuming with {done} of {total} rows done" in caplog.text
    assert rows.take() == list(range(done, total))
    np.testing.assert_allclose(vectors(resumed), vectors(whole), atol=1e-5, rtol=0)


def test_a_failure_or_the_end_of_the_allocation_keeps_the_work(job, rows, monkeypatch):
    rows.stop, rows.error = 20, RuntimeError("The device is gone")
    with pytest.raises(orchestra.OrchestraError, match="device is gone"):
        job.embed()
    with pytest.raises(orchestra.InputError):  # A slip in the path must not cost the work.
        embedded(job.run, job.input.with_name("none.npy"), job.out)
    end, noted = int(time.time()) + 3, Inference._embed

    def late(inference, task):
        time.sleep(max(0, end - time.time()))
        return noted(inference, task)

    monkeypatch.setattr(Inference, "_embed", late)
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(end))
    with pytest.raises(KeyboardInterrupt):
        job.embed()
    job.embed()
    assert rows.take() == list(range(ROWS))


@pytest.mark.parametrize("what", ["input", "weights", "value", "code", "precision", "seed"])
def test_work_of_another_kind_is_deleted_and_not_used(job, rows, tmp_path, monkeypatch, what):
    if what == "weights":
        orchestra.export(job.run, export := tmp_path / "runs/export")
        job.run = export
    monkeypatch.setattr(resume, "_SAVE_BYTES", 1)
    job.interrupt()
    earlier = job.kept()
    settings = {"precision": {"train.precision": "bf16"}, "seed": {"run.seed": 9}}.get(what)
    if what == "input":
        np.save(job.input, np.vstack([np.ones((1, 4), np.float32), own.points(ROWS)[1:]]))
    elif what == "weights":
        weights, record = export / "model.safetensors", export / "orchestra-export.json"
        doubled = {k: 2 * v for k, v in safetensors.numpy.load_file(weights).items()}
        safetensors.numpy.save_file(doubled, weights)
        stored = json.loads(record.read_text())
        stored["weights"]["checksum"] = checksum(weights.read_bytes())
        record.write_text(json.dumps(stored))
    elif what == "value":
        monkeypatch.setattr(Scaled, "scale", 2)
    elif what == "code":
        monkeypatch.setattr(Scaled, "embed", lambda self, model, batch: batch["x"][:, :3])
    assert job.interrupt(settings) == STOP
    assert len(earlier) == len(job.kept()) > 0
    assert not set(earlier) & set(job.kept())


@pytest.mark.parametrize("doubt", ["pickled", "auto"])
def test_nothing_is_kept_where_sameness_cannot_be_known(job, monkeypatch, caplog, doubt):
    if doubt == "pickled":
        monkeypatch.setattr(Scaled, "draws", (n for n in range(3)), raising=False)
    job.interrupt({"train.precision": "auto"} if doubt == "auto" else None)
    assert re.search(f"cannot resume.*{doubt}", caplog.text)
    assert not job.leftovers()


def test_only_damaged_files_are_computed_again(job, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(resume, "_SAVE_BYTES", 1)
    whole = job.embed(out=tmp_path / "whole.parquet")
    rows.take()
    job.interrupt()
    cut, sound, flipped = job.kept()
    cut.write_bytes(cut.read_bytes()[:50])
    flipped.write_bytes(flipped.read_bytes()[:-4] + b"abcd")
    shutil.copy(sound, sound.with_name(f"{STOP:012d}-{ROWS:012d}"))
    assert job.embed() == whole
    assert set(range(ROWS)) - set(rows.take()) == set(range(*map(int, sound.name.split("-"))))


def test_bad_input_deletes_the_work(small_run, rows, tmp_path):
    run, out = small_run("hyenadna"), tmp_path / "out.parquet"
    storage = Path(run.path).parent
    before, rows.stop = tree_bytes(storage), 7
    with pytest.raises(KeyboardInterrupt):
        embedded(run, fasta(tmp_path / "in.fa", [("a", bases(400))]), out, SMALL)
    assert tree_bytes(storage) != before
    with pytest.raises(orchestra.InputError, match="line 2"):
        embedded(run, fasta(tmp_path / "in.fa", [("a", "AC!GT")]), out, SMALL)
    assert tree_bytes(storage) == before


def test_work_is_kept_in_a_bucket(job, rows, tmp_path, google_bucket):  # noqa: F811
    settings = {"run.storage": google_bucket.uri, "cluster.scratch_dir": tmp_path / "scratch"}
    done = job.interrupt(settings)
    assert not job.kept()
    resumed = job.embed(settings)
    assert rows.take() == list(range(done, ROWS))
    assert resumed == job.embed()
    assert not google_bucket.objects()
