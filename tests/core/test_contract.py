import math
import operator
import os
from functools import reduce

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import orchestra
from orchestra import Batch, Confusion, Mean, find_files


def batch_of(*ids, key=0):
    return Batch({}, torch.tensor(ids), key=key)


def test_uniform_belongs_to_the_row_and_survives_trimming():
    whole = batch_of(5, 6, 7).uniform((9, 4))
    assert torch.equal(batch_of(7, 5).uniform((6, 3)), whole[[2, 0], :6, :3])
    assert not torch.equal(batch_of(5, 6, 7, key=1).uniform((9, 4)), whole)


def test_uniform_is_uniform_and_each_call_is_independent():
    batch = batch_of(*range(200))
    first, second = batch.uniform((500,)), batch.uniform((500,))
    assert 0 <= first.min() <= first.max() < 1
    assert (first.histc(10, 0, 1) / 10_000 - 1).abs().max() < 0.04
    for a, b in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert abs(np.corrcoef(a.flatten(), b.flatten())[0, 1]) < 0.015


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.booleans()), min_size=1), st.data()
)
def test_confusion_states_merge_to_the_plain_count(cases, data):
    cut = data.draw(st.integers(0, len(cases)))
    table = torch.tensor(cases)
    parts = [
        Confusion(p[:, 0], p[:, 1], 3, mask=p[:, 2].bool()) for p in (table[:cut], table[cut:])
    ]
    result = reduce(operator.add, parts)._convert(torch.Tensor.numpy).compute()
    expected = [[cases.count((guess, true, True)) for guess in range(3)] for true in range(3)]
    assert result["matrix"] == expected


def test_confusion_figures():
    state = Confusion(torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 1, 1]), ["no", "yes"])
    result = state._convert(torch.Tensor.numpy).compute()
    assert result["accuracy"] == 0.75
    assert result["precision"] == {"no": 0.5, "yes": 1.0}
    assert result["recall"] == {"no": 1.0, "yes": pytest.approx(2 / 3)}


def test_a_mean_weighs_by_count():
    assert (Mean(6.0, 2) + Mean(0.0, 0.5) + Mean(4.0, 1.5)).compute() == 2.5
    assert math.isnan(Mean(0.0, 0).compute())


@given(st.lists(st.tuples(st.floats(0, 1e6), st.floats(0.01, 100)), min_size=1), st.data())
def test_means_merge_alike_in_any_order_and_grouping(parts, data):
    states = [Mean(*part) for part in data.draw(st.permutations([*parts, (0.0, 0)]))]
    while len(states) > 1:
        at = data.draw(st.integers(0, len(states) - 2))
        states[at : at + 2] = [states[at] + states[at + 1]]
    totals, counts = zip(*parts, strict=True)
    assert states[0].compute() == pytest.approx(math.fsum(totals) / math.fsum(counts))


@given(st.lists(st.lists(st.integers(0, 4), max_size=5), min_size=2, max_size=5))
def test_a_state_of_ones_own_merges_by_addition_and_changes_neither_part(groups):
    class Histogram(orchestra.MetricState):
        def compute(self):
            return self.arrays["counts"].tolist()

    states = [Histogram(counts=np.bincount(np.int64(group), minlength=5)) for group in groups]
    before = [state.compute() for state in states]
    total = reduce(operator.add, states).compute()
    assert total == [sum(group.count(value) for group in groups) for value in range(5)]
    assert [state.compute() for state in states] == before


def test_held_out_shares_are_nested_and_near_the_fraction():
    few, more = ({n for n in range(5000) if orchestra.held_out(f"c{n}", f)} for f in (0.1, 0.3))
    assert few < more
    assert 430 < len(few) < 570


def test_files_are_found_by_directory_glob_and_list(tmp_path):
    root = tmp_path / "odd [name]"
    for name in ["b/x.FA", "a/x.fa", "a/notes.txt", "a/._x.fa", ".git/y.fa"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("x")
    (root / "a" / "loop").symlink_to(root)

    def names(path):
        return [file.name for file in find_files(path, [".fa"])]

    assert names(root) == names(f"{root}/?/x.*") == ["a/x.fa", "b/x.FA"]
    assert names([root / "a/notes.txt", root / "a/notes.txt"]) == ["notes.txt"]
    for path, message in [
        (None, "There is no input"),
        (root / "gone.fa", "gone.fa does not exist"),
        (f"{root}/*.fa", "matches nothing"),
        (f"{root}/a/*.txt", "holds no file ending in .fa"),
    ]:
        with pytest.raises(orchestra.InputError, match=message):
            names(path)


def test_an_output_goes_through_a_link_and_replaces_no_pipe(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    with orchestra.output_file(tmp_path / "link") as file:
        file.write_text("new")
    assert (tmp_path / "real").read_text() == "new"
    os.mkfifo(tmp_path / "pipe")
    for name in "pipe", "-":
        with pytest.raises(orchestra.InputError, match="a pipe or a device"):
            orchestra.output_file(tmp_path / name).__enter__()
