"""Helpers that tests share."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parent.parent


def require(available, reason):
    """Skip for want of something outside the project, but never in CI."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared_file(name):
    path = ROOT.parent / "shared" / name
    require(path.exists(), f"needs the real data in ../shared/{name}")
    return path


def program(name):
    path = shutil.which(name)
    require(path, f"needs the program {name}")
    return path


def wait_until(condition, timeout_s=180):
    """The condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def journal(run, name="events", **match):
    """The records of a run's journal that have the given fields."""
    path = Path(run, f"{name}.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [record for record in map(json.loads, lines) if match.items() <= record.items()]


def command_line(*arguments, settings=None):
    words = [*map(str, arguments), *(f"{key}={value}" for key, value in (settings or {}).items())]
    return [sys.executable, "-m", "orchestra", *words]


def run_cli(*arguments, settings=None, **options):
    """Run `orchestra` in a process of its own."""
    options = {"cwd": ROOT, "timeout": 600, **options}
    command = command_line(*arguments, settings=settings)
    return subprocess.run(command, capture_output=True, text=True, **options)


def tree_bytes(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def final_weights(run):
    """The bytes of the newest checkpoint's weights."""
    newest = max(
        Path(getattr(run, "uri", run)).glob("checkpoints/step-*"),
        key=lambda path: int(path.name[5:]),
    )
    return (newest / "model.safetensors").read_bytes()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
