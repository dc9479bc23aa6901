"""A small run, the ways in which its files get spoiled, and the commands that read each."""

import json
import shutil
from pathlib import Path

import orchestra
from orchestra.cli import main
from tests.support import tree_bytes
from tests.workloads import Toy

HERE = {"cluster.address": "none"}
_ODD_VALUES = [None, True, -1, 0, 7, 1.5, 10**400, 1e300, float("nan"), "", "x", "\udcff", "a\0"]
_ODD_VALUES += [[], {}, [[]], {"a": 1}, {"$array": "none"}, {"$array": []}, "../../outside"]


def train(storage, steps=4):
    settings = {"run.storage": storage, "run.name": "run", "train.steps": steps, "log.every": 2}
    return orchestra.pretrain(Toy, HERE | settings | {"eval.every": 2, "data.rows": 200})


def _command(verb, pattern):
    def run(storage):
        main([verb, str(next(storage.glob(pattern)))])

    return run


USES = {
    "status": _command("status", "run"),
    "inspect": _command("inspect", "blocks/[!.]*"),
    "report": lambda storage: orchestra.report(storage / "run"),
    "load": lambda storage: orchestra.load(storage / "run", checkpoint="best"),
    "export": lambda storage: orchestra.export(storage / "run", storage / "export"),
    "evaluate": lambda storage: orchestra.evaluate(storage / "run", HERE),
    "repeat": train,
    "resume": lambda storage: train(storage, 5),
}
READERS = {
    "run/orchestra.json": ("status", "report", "load", "export", "evaluate", "repeat", "resume"),
    "run/summary.json": ("status", "report", "repeat"),
    "run/events.jsonl": ("status", "report", "resume"),
    "run/metrics.jsonl": ("status", "report", "load", "export", "resume"),
    "run/checkpoints/step-4/checkpoint.json": ("load", "repeat", "resume"),
    "run/.driver": ("status", "resume"),
    "blocks/*/manifest.json": ("inspect", "evaluate", "resume"),
}


def spoiled(content, random, lines, outside):
    """With its bytes cut or changed, or with one value of its JSON replaced or taken out."""
    if random.random() < 0.15:
        at = random.randrange(len(content))
        rest = random.choice([b"", content[at + 1 :]])
        return content[:at] + random.choice([b"", random.randbytes(1), b"[" * 5000]) + rest
    root = [json.loads(part) for part in (content.splitlines() if lines else [content])]
    holder, key = root, random.randrange(len(root))
    while (inner := holder[key]) and isinstance(inner, list | dict) and random.random() < 0.9:
        holder, key = inner, random.choice([*inner] if type(inner) is dict else range(len(inner)))
    if random.random() < 0.2:
        del holder[key]
    else:
        holder[key] = random.choice([*_ODD_VALUES, str(outside)])
    return "".join(f"{json.dumps(part)}\n" for part in root).encode()


def use_spoiled(sound, scratch, file, use, random):
    """The use works or gives one of Orchestra's errors, and keeps to its own storage."""
    storage = Path(shutil.copytree(sound, scratch / "storage"))
    (outside := scratch / "outside").mkdir()
    (outside / "precious").write_text("mine")
    if file == "run/.driver":
        (storage / file).write_text('{"host": "far", "pid": 1, "beat": "00"}')
    (path,) = storage.glob(file)
    path.write_bytes(spoiled(path.read_bytes(), random, file.endswith("l"), outside))
    if use == "status" and file.endswith("l"):  # Or it would have no need of the journals.
        (storage / "run/summary.json").unlink()
    try:
        USES[use](storage)
    except orchestra.OrchestraError as error:
        assert "Traceback" not in str(error)  # noqa: PT017
    shutil.rmtree(storage)
    assert tree_bytes(scratch) == {"outside/precious": b"mine"}
    shutil.rmtree(outside)
