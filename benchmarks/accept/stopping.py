"""Saving while the training thread waits for a device, or for a peer, that does not answer."""

import multiprocessing
import os
import queue
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import orchestra
from benchmarks.accept.lines import Line, require
from orchestra.runs.settings import configure
from orchestra.storage import Location
from orchestra.training import messages
from orchestra.training.checkpoint import WEIGHTS, Checkpoint
from orchestra.training.loop import work
from orchestra.training.messages import NCCL_SETTINGS
from orchestra.training.state import TrainingState
from orchestra.training.step import HostReader
from orchestra.training.weights import read_tensors

_BUSY_S, _CYCLES_A_SECOND = 4.0, 2 * 10**9
_LAST_STEP, _HEARD_AFTER_S, _LIMIT_S = 3, 1.0, 120


def blocked_copy(machine):
    """The step's wait for the device must not hold up the rescue's copy, as `tolist` may."""
    device = machine.device
    model = torch.nn.Linear(1024, 1024, device=device)
    tally = torch.zeros(5, dtype=torch.float64, device=device)

    def copy_seconds(read):
        state = TrainingState(model, torch.optim.AdamW(model.parameters()), device)
        with state.advancing():
            model(model.weight).sum().backward()
            state.optimizer.step()

        def wait():
            if machine.gpus:
                torch.cuda._sleep(int(_BUSY_S * _CYCLES_A_SECOND))
            else:
                time.sleep(1)
            read(tally)

        (training := threading.Thread(target=wait)).start()
        time.sleep(0.3)
        started = time.monotonic()
        state.freeze(1)
        state.snapshot()
        taken, was_waiting = time.monotonic() - started, training.is_alive()
        training.join()
        return taken, was_waiting

    ours, in_time = copy_seconds(HostReader(len(tally), device).read)
    theirs, _ = copy_seconds(torch.Tensor.tolist)
    require(in_time and ours < _BUSY_S / 2, f"the copy waited {ours:.1f} s for the device")
    yield Line("A copy while the device is busy", f"{ours:.2f} s; behind tolist, {theirs:.2f} s")


@dataclass
class Trouble:
    peer: str = "goes on"
    unused: bool = False
    """DDP then makes a blocking copy of its own."""


class Pair(orchestra.Workload):
    objective_settings = Trouble

    def source(self):
        return orchestra.ArraySource({"x": np.random.default_rng(0).random((200, 8), "float32")})

    def model(self, dataset):
        layers = 1 + self.config.objective.unused
        return torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(layers))

    def step(self, model, batch):
        if batch.step > _LAST_STEP and dist.get_rank() == 1:
            if self.config.objective.peer == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(_LIMIT_S)
        error = (model[0](batch["x"]) - batch["x"]).square()
        return {"loss": orchestra.Mean(error.sum(), error.numel())}


def _rank(machine, plan, rank, meetings):
    """The real worker. In the driver's place, halt rank 0 once it waits, and have it save."""
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_SETTINGS)
    if machine.gpus == 1:  # NCCL lets two ranks share a GPU only if it takes them for two hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    elif machine.gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[rank]
    commands = queue.SimpleQueue()
    halt = threading.Timer(_HEARD_AFTER_S, commands.put, [messages.Halt()])

    def answer(reports):
        for report in reports:
            match report:
                case messages.Started(meeting=meeting):
                    if meeting:
                        meetings.put(meeting)
                    commands.put(messages.Begin(plan, meeting or meetings.get()))
                case _ if rank:
                    pass
                case messages.Beat(step) if step == _LAST_STEP < plan.steps and not halt.ident:
                    halt.start()
                case messages.Halted():
                    commands.put(messages.Rescue(0))
                case messages.Saved(seconds=seconds):
                    (plan.run / "seconds").write_json(seconds)
                    os._exit(0)
                case messages.SaveFailed() | messages.CopyFailed() | messages.Failed(step=0 | 1):
                    print(report, flush=True)
                    os._exit(0)

    work(rank, 2, machine.device.type, "local", answer, commands.get, "127.0.0.1")


def _saved(machine, peer, unused=False):
    """The first layer's weights as rank 0 saved them, and how long that took."""
    settings = machine.settings(f"peer {peer} {unused}") | {"objective.peer": peer}
    prepared = orchestra.prepare(Pair(), settings)
    workload = configure(Pair(), settings | {"objective.unused": unused})
    workload.dataset = prepared.dataset
    (run := Path(machine.storage, settings["run.name"])).mkdir()
    steps = _LAST_STEP if peer == "goes on" else 10
    plan = messages.Plan(workload, Location(prepared.path), Location(str(run)), steps, 10, 16, 16)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    meetings = context.SimpleQueue()
    ranks = [context.Process(target=_rank, args=[machine, plan, n, meetings]) for n in range(2)]
    for process in ranks:
        process.start()
    ranks[0].join(_LIMIT_S / 2)
    for process in ranks:
        process.kill()
    require((run / "seconds").exists(), f"nothing was saved when the peer {peer} ({unused=})")
    weights = read_tensors(Checkpoint.at(plan.run, _LAST_STEP), WEIGHTS)
    return weights["0.weight"], float((run / "seconds").read_text())


def two_ranks(machine):
    expected, _ = _saved(machine, "goes on")
    under = {0: "Gloo", 1: "NCCL on one GPU"}.get(machine.gpus, "NCCL")
    for peer in ("stops first", "dies"):
        found, taken = zip(
            *(_saved(machine, peer, unused) for unused in (False, True)), strict=True
        )
        require(all(map(expected.equal, found)), f"other weights were saved when the peer {peer}")
        detail = f"the last step saved in {max(taken):.1f} s, also with an unused parameter"
        yield Line(f"Two ranks, {under}: one {peer}", detail)
