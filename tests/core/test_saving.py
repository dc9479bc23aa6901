"""Checkpoints and exports in several files, the one copy on the host, and saves that must wait."""

import json
import os
import subprocess
import threading
import tracemalloc
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import orchestra
from orchestra.storage import Location
from orchestra.storage import disk as disk_storage
from orchestra.training import checkpoint as checkpoints
from orchestra.training import tensor_files
from orchestra.training.checkpoint import Checkpoint, DamagedCheckpointError
from orchestra.training.state import TrainingState
from orchestra.training.tensor_files import TensorFiles
from tests.support import final_weights, journal, require, wait_until
from tests.workloads import Toy

TYPES = torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool
SHAPES = st.lists(st.integers(0, 5), max_size=3)


@pytest.fixture
def train(tmp_path):
    def run(name, **settings):
        base = {"cluster.address": "none", "run.storage": tmp_path, "run.name": name}
        base |= {"train.steps": 8, "optim.decay_steps": 8, "model.batch_norm": True}
        return orchestra.pretrain(
            Toy, base | {k.replace("__", "."): v for k, v in settings.items()}
        )

    return run


@given(
    st.dictionaries(st.text("a.é0", min_size=1), st.tuples(st.sampled_from(TYPES), SHAPES)),
    st.integers(1, 500),
)
def test_the_library_reads_back_any_tensors_however_they_are_divided(described, most):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, (kind, shape) in described.items():
        tensor = torch.randint(0, 2, shape, generator=generator).to(kind)
        tensors[name] = tensor.mT if tensor.ndim > 1 else tensor
    with mock.patch.object(tensor_files, "FILE_BYTES", most):
        files = (layout := TensorFiles("model")).fill(tensors)
    found = {name: safetensors.torch.load(bytes(content)) for name, content in files.items()}
    assert sum(map(len, found.values())) == len(tensors)
    for name, tensor in tensors.items():
        torch.testing.assert_close(found[layout.places[name]][name], tensor, rtol=0, atol=0)
    for part in found.values():
        assert len(part) == 1 or sum(one.nbytes for one in part.values()) <= most


def test_each_save_goes_into_the_same_memory():
    layout = TensorFiles("model")
    (first,) = layout.fill({"x": torch.zeros(3)}).values()
    layout.fill({"x": torch.ones(3)})
    assert safetensors.torch.load(bytes(first))["x"].tolist() == [1, 1, 1]


def test_a_run_in_several_files_resumes_loads_and_exports_alike(train, tmp_path, monkeypatch):
    whole = orchestra.load(train("whole").path).state_dict()
    train("split", train__steps=2)
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 5000)
    train("split", train__steps=5)
    run = train("split")
    export = orchestra.export(run.path, tmp_path / "export")
    last = Path(run.path, "checkpoints/step-8")
    assert min(len(list(last.glob(f"{stem}-*-of-*"))) for stem in ("model", "optimizer")) > 2
    assert json.loads((last / "checkpoint.json").read_text())["format_version"] == 2
    for path in (run.path, export.path):
        torch.testing.assert_close(orchestra.load(path).state_dict(), whole, rtol=0, atol=0)

    first, second, *_ = sorted(Path(export.path).glob("model-*"))
    second.write_bytes(second.read_bytes()[:-1] + b"\x07")
    with pytest.raises(orchestra.StorageError, match="not the file that was exported"):
        orchestra.load(export.path)
    first.unlink()
    with pytest.raises(orchestra.InputError, match=f"has no {first.name}"):
        orchestra.load(export.path)
    (last / first.name).unlink()
    with pytest.raises(DamagedCheckpointError, match="is missing"):
        Checkpoint(Location(str(last))).verify()


def test_transformers_loads_an_export_of_several_files(tmp_path, monkeypatch):
    from transformers import BertForMaskedLM

    settings = {"cluster.address": "none", "run.storage": tmp_path, "train.steps": 2}
    run = orchestra.pretrain("demo-expression", settings)
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 50_000)
    export, tokens = orchestra.export(run.path, tmp_path / "export"), torch.arange(2, 12)[None]
    assert "model.safetensors" not in export.files
    theirs = BertForMaskedLM.from_pretrained(export.path)(tokens).logits
    torch.testing.assert_close(theirs, orchestra.load(run.path)(tokens))


def test_verifying_holds_no_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_READ_BYTES", 1 << 16)
    checkpoint = Checkpoint.at(Location.of(tmp_path), 1)
    names = "model.safetensors", "optimizer.safetensors", "state.json"
    checkpoint.write(dict.fromkeys(names, os.urandom(4 << 20)))
    tracemalloc.start()
    checkpoint.verify()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_a_checkpoints_state_may_gain_a_field(train):
    checkpoint = Checkpoint.at(Location(train("run", train__steps=4).path), 4)
    files = {name: checkpoint.read(name) for name in ("model.safetensors", "optimizer.safetensors")}
    state = checkpoint.state()
    state["added"] = state["guards"]["added"] = 1
    checkpoint.write({**files, "state.json": json.dumps(state).encode()})
    assert final_weights(train("run").path) == final_weights(train("whole").path)


def test_a_rescue_chooses_its_own_gpu_before_it_makes_a_stream(monkeypatch):
    model, cuda = torch.nn.Linear(1, 1), mock.Mock(stream=nullcontext)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        state = TrainingState(model, mock.Mock(state_dict=dict), torch.device("cuda:3"))
        state.freeze(1)
        state.snapshot()
    assert cuda.mock_calls[1:3] == [
        mock.call.set_device(state.device),
        mock.call.Stream(state.device),
    ]


def test_a_full_disk_holds_training_until_there_is_space(train, tmp_path, monkeypatch, caplog):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=20m", "tmpfs", disk]
    require(subprocess.run(mount, capture_output=True).returncode == 0, "needs root, to mount")
    monkeypatch.setattr(disk_storage, "RETRY_DELAYS_S", (0.01,))
    step, reached, held_at = Toy.step, [0], []

    def filling(self, model, batch):
        if batch.training and batch.step == 70 > reached[0]:
            subprocess.run(["dd", "if=/dev/zero", f"of={disk}/other"], capture_output=True)
        reached[0] = batch.step
        return step(self, model, batch)

    def free_later():
        wait_until(lambda: "is full" in caplog.text)
        threading.Event().wait(1)
        held_at.append(reached[0])
        (disk / "other").unlink()

    settings = {"train__steps": 240, "checkpoint__every": 20}
    calm = train("calm", **settings)
    monkeypatch.setattr(Toy, "step", filling)
    threading.Thread(target=free_later, daemon=True).start()
    try:
        run = train("run", run__storage=disk, **settings)
        assert (run.summary["steps_lost"], run.summary["restarts"]) == (0, 0)
        assert 80 <= held_at[0] <= 100
        assert final_weights(run.path) == final_weights(calm.path)
        assert [one["step"] for one in journal(run.path, "metrics")][:24] == [*range(10, 241, 10)]
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
