"""Scripts and cells from outside the checkout, on workers that cannot import them."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from orchestra.blocks.loader import Reader, training_order
from orchestra.blocks.manifest import Manifest
from orchestra.storage import Location
from orchestra.training.step_file import read_step_file
from tests.ddp import train_on_processes
from tests.own_workload.helpers import Notebook, stored
from tests.support import ROOT, final_weights, journal, wait_until

pytestmark = pytest.mark.slow
CELLS = Path(__file__).with_name("notebook.py").read_text()


def kill_in_training(run, pid):
    """The run lasts a second, so the worker is let run only a moment at a time."""
    while True:
        os.kill(pid, signal.SIGSTOP)
        if read_step_file(Location.of(run)) >= 5:
            return os.kill(pid, signal.SIGKILL)
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.005)


def test_the_manuals_example_survives_a_killed_worker(ray_address, tmp_path, monkeypatch):
    manual = (ROOT / "docs/your-own-workload.md").read_text()
    script = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    (tmp_path / "denoise.py").write_text(script)
    np.save(tmp_path / "spectra.npy", np.random.default_rng(0).random((2000, 16), "float32"))
    monkeypatch.chdir(tmp_path)
    environment = {**os.environ, "RAY_ADDRESS": ray_address, "ORCHESTRA_STORAGE": "runs"}
    driver = subprocess.Popen([sys.executable, "denoise.py"], env=environment)
    try:

        def started():
            assert driver.poll() is None
            runs = tmp_path.glob("runs/denoise-*")
            return [(r, e["pid"]) for r in runs for e in journal(r, event="worker_started", rank=1)]

        ((run, pid),) = wait_until(started)
        kill_in_training(run, pid)
        assert driver.wait(300) == 0
    finally:
        driver.kill()
    summary = json.loads((run / "summary.json").read_text())
    assert [summary[key] for key in ("step", "restarts", "steps_lost")] == [200, 1, 0]
    with monkeypatch.context() as patch:
        workload = Notebook(patch).run(script.partition("\nrun = ")[0])["Denoise"]
    calm = train_on_processes(workload, {"train.steps": 200}, 2, tmp_path / "runs")
    assert final_weights(run) == final_weights(calm.run)


@pytest.fixture(scope="module")
def seen(ray_address, tmp_path_factory):
    directory = tmp_path_factory.mktemp("notebook")
    arguments = ray_address, str(directory), str(ROOT / "LICENSE"), str(ROOT / "examples")
    command = [sys.executable, "-c", f"exec({CELLS!r}); session(*{arguments!r})"]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    # The session's own Ray may print after it.
    return json.loads(
        next(line for line in done.stdout.splitlines() if line.startswith('{"normed'))
    )


def test_batch_norm_and_an_unfused_optimiser_survive_a_killed_worker(seen, tmp_path):
    from tests.own_workload.notebook import SETTINGS, Normed

    summary = seen["normed"]["summary"]
    assert [summary[key] for key in ("workers", "restarts", "steps_lost")] == [2, 1, 0]
    settings = {**SETTINGS, "train.steps": 20, "optim.decay_steps": 30}
    calm = train_on_processes(Normed, settings, 2, tmp_path)
    assert final_weights(seen["normed"]["path"]) == final_weights(calm.run)


def test_a_cells_metric_and_check_travel_and_its_callback_stays_and_ends_the_run(seen):
    summary = seen["normed"]["summary"]
    assert (summary["status"], summary["step"]) == ("finished", 20)
    assert seen["evaluations"] == [
        [step, summary["valid"]["rows"], seen["pid"]] for step in (10, 20)
    ]
    assert "fine on cpu" in json.dumps(journal(seen["normed"]["path"], event="node_checked"))


def test_the_callers_ray_is_left_running(seen):
    assert seen["mine"] == "still here"


def test_the_transformers_example_on_two_workers_matches_a_plain_loop(seen):
    from transformers import LlamaConfig, LlamaForCausalLM

    run = Path(seen["language"]["path"])
    assert seen["language"]["summary"]["workers"] == 2
    blocks = json.loads((run / "orchestra.json").read_text())["blocks"]
    manifest = Manifest.read(Location.of(run.parent / "blocks" / blocks))
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=257, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    )
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == matrix], "weight_decay": decay}
        for matrix, decay in ((True, 0.01), (False, 0))
    ]
    optimizer, losses = torch.optim.AdamW(groups, lr=1e-3), []
    for rows in training_order(manifest, 0, 7).rows(range(1, 13), range(7)):
        batch = {
            k: torch.tensor(v).long() for k, v in Reader(manifest, "train").gather(rows).items()
        }
        labels = batch["tokens"].masked_fill(torch.arange(64) >= batch["length"][:, None], -100)
        optimizer.zero_grad()
        (loss := model(batch["tokens"], labels=labels).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    ours = [record["loss"] for record in journal(run, "metrics", split="train")]
    print("Largest difference:", np.abs(np.subtract(ours, losses)).max())
    assert ours == pytest.approx(losses, abs=1e-5)


def test_a_ray_dataset_is_named_by_its_rows_however_it_was_cut(seen):
    path, *description = seen["parquet"]
    assert description == [{"train": 200, "valid": 200}, {"x": [2, 3]}, {"x": "float32"}]
    assert seen["recut"][0] == path != seen["changed"][0]
    expected = np.random.default_rng(0).normal(size=(400, 6)).astype("float32")
    assert np.array_equal(stored(path, "valid")["x"], expected[1::2])


def test_a_ray_dataset_keeps_equal_rows_on_one_side(seen):
    train, valid = (stored(seen["copied"][0], split)["x"] for split in ("train", "valid"))
    assert len(valid)
    assert len(train) + len(valid) == 800
    assert not {row.tobytes() for row in train} & {row.tobytes() for row in valid}


def test_a_changed_ray_dataset_gives_a_new_run_and_the_same_one_its_old_run(seen):
    first, changed, again = seen["runs"]
    assert (changed, again) == (f"{first}-2", first)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("ragged", "column 'words' .* orchestra.token_rows"),
        ("ragged across blocks", "column 'words' .* orchestra.token_rows"),
        ("missing", "column 'count' has missing values"),
        ("text", "column 'note'"),
    ],
)
def test_a_ray_datasets_unusable_column_is_refused_by_name(seen, case, message):
    assert re.search(message, seen[case])
