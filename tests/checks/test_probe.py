"""What runs on a node: the child process, the operators, and the look at storage and input."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from orchestra.nodes import mounts, probe
from orchestra.nodes.child import Child
from orchestra.nodes.facts import CPU, CRASHED, HUNG, OPERATORS
from orchestra.nodes.needs import sample_input
from orchestra.storage import Location
from tests.support import ROOT, wait_until


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_an_error_a_crash_and_a_hang_are_answers():
    child = Child({}, 120)
    first = child.ask(60, os.getpid).value
    assert child.ask(60, int, "x").error.startswith("ValueError: invalid literal")
    assert child.ask(60, os.getpid).value == first
    crash = child.ask(60, signal.raise_signal, signal.SIGSEGV)
    assert (crash.kinds, "Segmentation fault" in crash.error) == ((CRASHED,), True)
    second = child.ask(60, os.getpid).value
    assert child.ask(0.2, time.sleep, 600).kinds == (HUNG,)
    assert is_gone(second)
    assert child.ask(60, abs, -1).value == 1
    child.end()


def test_a_child_that_holds_the_interpreter_dies_with_its_parent(tmp_path):
    stuck = f"open({str(tmp_path / 'stuck')!r}, 'w'); import ctypes; ctypes.PyDLL(None).sleep(600)"
    script = (
        "import os; from orchestra.nodes.child import Child; child = Child({}, 120); "
        f"print(child.ask(60, os.getpid).value, flush=True); child.ask(600, exec, {stuck!r})"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, cwd=ROOT
    ) as parent:
        pid = int(parent.stdout.readline())
        wait_until((tmp_path / "stuck").exists)
        time.sleep(0.3)
        parent.kill()
    wait_until(lambda: is_gone(pid), 30)


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_passes_and_leaves_the_random_state(name):
    state = torch.get_rng_state()
    probe.operator(name, CPU)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("spoil", "part"),
    [
        (lambda y: y * 1.05, "output"),
        (lambda y: y * torch.nan, "output"),
        (lambda y: y.detach() + 0.9 * (y - y.detach()), "input gradient"),
    ],
)
def test_a_wrong_answer_is_noticed(monkeypatch, spoil, part):
    def faulty(x, w):
        return spoil(x @ w) if x.dtype == torch.float32 else x @ w

    monkeypatch.setitem(probe.OPERATORS, "matmul", faulty)
    with pytest.raises(ArithmeticError, match=f"the {part} is off"):
        probe.operator("matmul", CPU)


def test_a_token_needs_both_directions_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(mounts, "_RETRY_DELAYS_S", ())
    token = mounts.Token.new(Location.of(tmp_path))
    with pytest.raises(mounts.OtherStorageError):
        token.reply("a")
    assert not os.listdir(tmp_path)
    token.offer()
    assert token.reply("a") > 0
    token.confirm("a")
    with pytest.raises(mounts.OtherStorageError):
        token.confirm("b")
    with pytest.raises(mounts.OtherStorageError):
        mounts.Token(token.directory, b"another run's").reply("c")
    token.withdraw()
    assert not os.listdir(tmp_path)


def test_input_is_sampled_and_compared_by_size(tmp_path):
    (corpus := tmp_path / "my [corpus]" / "part").mkdir(parents=True)
    for number in range(40):
        (corpus / f"{number}.wav").write_bytes(b"x" * number)
    (corpus.parent / ".DS_Store").touch()
    (corpus.parent / "dangling.wav").symlink_to("gone")
    sizes = sample_input(str(corpus.parent))
    assert len(sizes) == 16
    assert all(os.path.basename(path) == f"{size}.wav" for path, size in sizes.items())
    assert sample_input([f"{tmp_path}/*/*/7.wav", "missing", None]) == {str(corpus / "7.wav"): 7}
    mounts.compare_input(sizes)
    with open(next(iter(sizes)), "ab") as file:
        file.write(b"more")
    with pytest.raises(mounts.OtherStorageError, match="bytes on the node"):
        mounts.compare_input(sizes)
