"""Runs' files written directly, for histories too long or too odd to train."""

import json
import math
import shutil

from tests.support import ROOT

START = 1_800_000_000.0
SPIKE, SPIKE_STEP = 9.5, 654_321


def event(seconds, name, **fields):
    return {"time": START + seconds, "event": name, **fields}


def trained(step, seconds=None, **fields):
    figures = {"loss": 1 + 1 / step, "lr": 1e-3, "grad_norm": 1.0, "rows_per_s": 320.0}
    time = START + (10 + step / 10 if seconds is None else seconds)
    return {"step": step, "split": "train", "time": time, **figures, **fields}


def evaluated(step, loss, seconds=None, **fields):
    time = START + (10 + step / 10 if seconds is None else seconds)
    return {"step": step, "split": "valid", "time": time, "loss": loss, "rows": 9, **fields}


def write_run(path, events, metrics):
    """The frozen run's record, with these journals."""
    unwanted = shutil.ignore_patterns("summary.json", "checkpoints")
    shutil.copytree(ROOT / "tests/formats/version-1/run", path, ignore=unwanted)
    for name, records in (("events", events), ("metrics", metrics)):
        with (path / f"{name}.jsonl").open("w") as file:
            file.writelines(f"{one if type(one) is str else json.dumps(one)}\n" for one in records)
    return path


def write_long_run(path, steps):
    """Every step is recorded, and every hundredth has a checkpoint, an evaluation and a fault."""

    def metrics():
        for step in range(1, steps + 1):
            wobble = math.sin(step * 12.9898)
            loss = SPIKE if step == SPIKE_STEP else 1 + 3 / (1 + step / 5e4) + wobble / 20
            yield (  # Quicker than json.dumps.
                f'{{"step": {step}, "split": "train", "time": {START + 10 + step / 10:.1f}, '
                f'"loss": {loss:.7f}, "lr": {1e-3 / (1 + step / 1e5):.7g}, '
                f'"grad_norm": {1 + wobble / 3:.7f}, "rows_per_s": {320 + 9 * wobble:.5f}, '
                f'"tokens_per_s": {32_000 + 900 * wobble:.3f}}}'
            )
            if step % 100 == 0:
                yield evaluated(step, 1 + 3 / (1 + step / 5e4), baselines={"mean": 2.0})

    events = [event(0, "started"), event(10, "model_built", parameters=7)]
    for step in range(100, steps + 1, 100):
        events.append(event(9.9 + step / 10, "checkpoint", step=step, train_s=step / 11))
        events.append(event(10 + step / 10, "fault", kind="spike", step=step, rows=[*range(256)]))
    return write_run(path, events, metrics())


def write_mixture(path, names, **settings):
    """The last source is added at step 101, and the run of 200 steps is made 400 long."""

    def weights(step):
        sizes = {name: 5 / (1 + n) for n, name in enumerate(names if step > 100 else names[:-1])}
        return {name: size / sum(sizes.values()) for name, size in sizes.items()}

    metrics, rows = [], dict.fromkeys(names, 0)
    for step in range(20, 401, 20):
        shares = weights(step)
        rows |= {name: rows[name] + round(640 * share) for name, share in shares.items()}
        mix = {n: {"rows": rows[n], "passes": rows[n] / 900, "weight": shares[n]} for n in shares}
        metrics.append(trained(step, mix=mix))
        # The first has nothing held out, and the last is too hard.
        losses = {n: 1 + 9 / step + (n == names[-1]) for n in list(shares)[1:]}
        marks = {"markov_0": 1.39, "markov_5": 1.2}
        mix = {name: {"loss": loss, "rows": 3, "baselines": marks} for name, loss in losses.items()}
        mean = sum(shares[n] * losses[n] for n in losses) / sum(map(shares.get, losses))
        since = {"mix_since": 101} if step > 100 else {}
        metrics.append(evaluated(step, mean, baselines=marks, mix=mix, **since))
    events = [
        event(0, "started"),
        event(10, "model_built", parameters=7),
        event(20.1, "mix_changed", step=101, weights=weights(101), added=names[-1:]),
        event(28.1, "extended", step=180, from_steps=200, steps=400, kept="length-200"),
    ]
    record = json.loads((write_run(path, events, metrics) / "orchestra.json").read_text())
    parts = {name: {"path": f"{number}.fa", "weight": 1} for number, name in enumerate(names)}
    record["settings"] |= {"mix": parts, **settings}
    (path / "orchestra.json").write_text(json.dumps(record))
    return path
