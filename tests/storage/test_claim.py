"""One driver to a run, where there are no locks."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import orchestra
from orchestra.errors import RunLostError
from orchestra.runs import claim as claims
from orchestra.runs.claim import claim
from orchestra.runs.lines import open_lines
from orchestra.storage import Location
from orchestra.training.checkpoint import Checkpoint
from tests.storage.proxy import refusal
from tests.support import wait_until
from tests.workloads import Toy

STRANGER = {"host": "far", "pid": 1, "driver": "another", "beat": "00"}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(claims, "BEAT_S", 0.02)


def is_note(request):
    return b'"beat"' in request.body


def beats(proxy, count):
    before = sum(map(is_note, proxy.requests))
    wait_until(lambda: sum(map(is_note, proxy.requests)) >= before + count)


def test_a_conditional_write_needs_the_tag_that_is_there(proxy):
    file = proxy.root / "x"
    first = file.write_if(b"1", None)
    assert (first, file.write_if(b"2", None)) == (file.tag(), None)
    second = file.write_if(b"3", first)
    assert (second, file.write_if(b"4", first), file.read_bytes()) == (file.tag(), None, b"3")
    file.remove()
    assert (file.write_if(b"5", second), file.exists()) == (None, False)


@pytest.mark.parametrize("abandoned", [False, True])
def test_of_two_that_find_a_run_free_the_slower_is_refused(proxy, monkeypatch, abandoned):
    monkeypatch.setattr(claims, "_WATCH_S", 0.0)
    if abandoned:
        (proxy.root / ".driver").write_json(STRANGER)
    writing, claimed = threading.Event(), threading.Event()

    def hold_the_first_write(request):
        if is_note(request) and not writing.is_set():
            writing.set()
            claimed.wait(60)

    def slower():
        with claim(proxy.root):
            pass

    proxy.interfere = hold_the_first_write
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(slower)
        assert writing.wait(60)
        with claim(proxy.root):
            claimed.set()
            with pytest.raises(orchestra.ConfigError, match="Another driver"):
                outcome.result()
            beats(proxy, 2)
    assert not (proxy.root / ".driver").exists()


def test_a_write_whose_answer_is_lost_does_not_lose_the_run(proxy):
    spoiled = iter([True, False, False, True])

    def lose_answers(request):
        return is_note(request) and next(spoiled, None) and proxy.forward(request) and refusal(503)

    proxy.interfere = lose_answers
    with claim(proxy.root):
        beats(proxy, 7)
        note = (proxy.root / ".driver").read_bytes()
        wait_until(lambda: (proxy.root / ".driver").read_bytes() != note)


@pytest.mark.parametrize("proxy", ["s3"], indirect=True)
def test_a_server_without_conditions_still_serves(proxy):
    unknown = refusal(501, "NotImplemented")
    proxy.interfere = lambda r: r.headers.keys() & {"if-match", "if-none-match"} and unknown
    with claim(proxy.root), pytest.raises(orchestra.ConfigError, match="Another driver"):
        claim(proxy.root).__enter__()


def test_a_driver_that_slept_through_a_takeover_writes_nothing_more(proxy, monkeypatch):
    monkeypatch.setattr(claims, "BEAT_S", 3600)
    monkeypatch.setattr(claims, "_WATCH_S", 0.0)
    journal = proxy.root / "events.jsonl"

    def sleeper():
        with claim(proxy.root):
            journal.write_bytes(b"in time")
            (proxy.root / ".driver").remove()  # The other has come, finished and gone.
            journal.write_bytes(b"too late")

    with pytest.raises(orchestra.StorageError, match="taken over"):
        sleeper()
    assert journal.read_bytes() == b"in time"
    with claim(proxy.root):
        journal.write_bytes(b"resumed")


@pytest.mark.parametrize("root", ["disk", "bucket"], indirect=True)
def test_a_run_that_is_taken_over_ends_and_leaves_it_to_the_other(root):
    run, ended = root / "run", threading.Event()
    settings = {"cluster.address": "none", "run.storage": str(root), "run.name": "run"}
    settings["eval.every"] = 0  # An evaluation saves, and one may come before the takeover does.

    def take_over():
        wait_until((run / "metrics.jsonl").exists)
        while not ended.is_set():
            Location(f"{run}/.driver").write_json(STRANGER)
            time.sleep(0.05)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(take_over)
        try:
            with pytest.raises(orchestra.StorageError, match=r"process 1 on far\) has taken over"):
                orchestra.pretrain(Toy(), settings | {"train.steps": 10**6, "run.time_limit": 20})
        finally:
            ended.set()
    assert (run / ".driver").read_json() == STRANGER
    assert not (run / "summary.json").exists()
    assert Checkpoint.all_of(run) == []


def test_a_journal_of_a_lost_run_is_given_up_in_silence(root, caplog):
    run, tries = root / "lost", []
    lines = open_lines(run / "events.jsonl")

    def refuse(changed):
        tries.append(changed)
        raise RunLostError("taken over")

    run.guard_changes(refuse)
    lines.add(b"{}\n")
    lines.flush()
    lines.flush()
    run.guard_changes(None)
    assert (len(tries), caplog.text) == (1, "")
