"""What a checkpoint adds to a worker's peak memory, with 60M parameters and Adam's moments."""

import tempfile

import safetensors.torch
import torch

from benchmarks.harness import Row, at_most, in_fresh_process, peak_mb
from orchestra.storage import Location
from orchestra.training.checkpoint import Checkpoint
from orchestra.training.state import TrainingState


def ours(state, run):
    checkpoint = Checkpoint.at(run, 1)
    checkpoint.write(state.snapshot().files)
    checkpoint.verify()


def copied_and_saved(state, run):
    """What any save that lets training go on must do, with the library's own writer."""
    moments = (one for kept in state.optimizer.state.values() for one in kept.values())
    tensors = [*state.model.state_dict().values(), *moments]
    copies = {str(number): one.clone() for number, one in enumerate(tensors)}
    (run / "state.safetensors").write_bytes(safetensors.torch.save(copies))


def three_saves(save, width):
    """The rise of the peak as a multiple of the state's size."""
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(15)))
    state = TrainingState(
        model, torch.optim.AdamW(model.parameters(), fused=True), torch.device("cpu")
    )
    model(torch.ones(width)).sum().backward()
    state.optimizer.step()
    before = peak_mb()
    with tempfile.TemporaryDirectory() as run:
        for _ in range(3):
            save(state, Location(run))
    size_mb = 3 * sum(one.nbytes for one in model.parameters()) / 1e6
    return (peak_mb() - before) / size_mb


def rows(quick):
    added, plain = (
        in_fresh_process(three_saves, save, 200 if quick else 2000)
        for save in (ours, copied_and_saved)
    )
    what = "Memory that saving 60M parameters adds"
    yield Row(what, "× the state", [added], target=at_most(1.2))
    yield Row(what, "× the state", [added], "A copy, and `safetensors.torch.save`", [plain])
