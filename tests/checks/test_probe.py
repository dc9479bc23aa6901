"""What runs on a node: the operators, and the look at storage and input."""

import os

import pytest
import torch

from orchestra.nodes import mounts, probe
from orchestra.nodes.facts import CPU, OPERATORS
from orchestra.nodes.needs import sample_input
from orchestra.storage import Location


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
