import json
import os
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import orchestra
from orchestra.cli import main
from orchestra.cluster.base import Placement
from orchestra.cluster.connect import open_cluster
from orchestra.config.schema import ClusterSettings
from orchestra.inference.pooling import NOT_FINITE, pooled
from orchestra.inference.sharing import shared_out
from orchestra.storage import Location
from orchestra.training.exported import EXPORT_RECORD
from tests.audio import sounds
from tests.results import own
from tests.results.small_runs import HERE, MODELS, bases, column, embedded, fasta, vectors
from tests.support import tree_bytes, wait_until


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.parquet"


@pytest.mark.parametrize("name", MODELS)
def test_embeddings_do_not_depend_on_batch_size_or_padding(small_run, name, out):
    """A row that is alone in its batch has no padding."""
    run = small_run(name)
    storage = Path(run.path).parent
    before = tree_bytes(storage)
    alone, *others = (
        vectors(embedded(run, run.input, out, {"train.batch_size": size})) for size in (1, 5, 64)
    )
    assert alone.std(0).max() > 1e-3
    for together in others:
        np.testing.assert_allclose(together, alone, atol=1e-5, rtol=0)
    assert tree_bytes(storage) == before


@pytest.mark.parametrize("name", ["caduceus-ps", pytest.param("apc", marks=pytest.mark.slow)])
def test_embeddings_do_not_depend_on_the_worker_count(small_run, name, out, ray_address):
    run = small_run(name)
    one = embedded(run, run.input, out)
    settings = {"cluster.address": ray_address, "cluster.workers": 3, "train.batch_size": 2}
    three = embedded(run, run.input, out, settings)
    place = "file", "name", "start", "end", "reason"
    assert column(three, *place) == column(one, *place)
    np.testing.assert_allclose(vectors(three), vectors(one), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_the_rows_of_a_killed_worker_go_to_another(tmp_path, out, ray_address):
    run = own.trained(own.LosesAWorker, tmp_path)
    settings = {"cluster.address": ray_address, "cluster.workers": 2, "train.batch_size": 2}
    found = vectors(embedded(run, tmp_path / "x.npy", out, settings))
    direct = orchestra.load(run)[0](torch.from_numpy(own.points(40))).detach()
    np.testing.assert_allclose(found[:, :3], direct, atol=1e-5)
    assert found[20, 3] not in (int((tmp_path / "x.killed").read_text()), os.getpid())


def test_the_task_of_a_hung_worker_goes_to_another_but_not_for_ever(tmp_path, ray_address):
    def work(task):
        if task == "always" or (task == "once" and not (tmp_path / "hung").exists()):
            (tmp_path / "hung").touch()
            time.sleep(3600)
        return task

    settings = ClusterSettings(address=ray_address)
    with open_cluster(settings, Location.of(tmp_path / "ray.log")) as cluster:
        placement = Placement(1, frozenset({cluster.nodes()[0].id}), "cpu", 1, 1)

        def start():
            wait_until(lambda: cluster.reserve(placement, 1))
            return cluster.processes(placement, work)

        assert list(shared_out(["once", "b"], start, 2, 1)) == ["once", "b"]
        with pytest.raises(orchestra.OrchestraError, match=r"no answer in 0 s.*stall_timeout_s"):
            list(shared_out(["always"], start, 0, 0))


def test_the_command_writes_the_documented_columns(small_run, out, capsys):
    run = small_run("hyenadna")
    words = [run.path, str(run.input), str(out), "--checkpoint", "2", "cluster.address=none"]
    assert main(["embed", *words, "--windows", "--json"]) == 0
    fields = {"path": str(out), "step": 2, "rows": 26, "width": 8, "skipped": {}}
    assert json.loads(capsys.readouterr().out) == fields
    schema = pyarrow.parquet.read_schema(out)
    assert schema.names == ["file", "name", "start", "end", "embedding", "reason"]
    assert schema.types[2:5] == [pa.int64(), pa.int64(), pa.list_(pa.float32())]
    assert schema.metadata[b"orchestra.format_version"] == b"1"
    earlier = vectors(pyarrow.parquet.read_table(out).to_pylist())
    assert not np.allclose(earlier, vectors(embedded(run, run.input, out, windows=True)))


def test_an_input_is_never_overwritten(small_run, tmp_path, monkeypatch):
    run = small_run("hyenadna")
    source = fasta(tmp_path / "in/genome.parquet", [("a", bases(50))])
    (tmp_path / "link.parquet").symlink_to(source)
    (tmp_path / "hard.parquet").hardlink_to(source)
    (tmp_path / "folder").symlink_to(source.parent)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    before = tree_bytes(tmp_path)
    spellings = [source, "in/../in/./genome.parquet", "link.parquet", "hard.parquet"]
    spellings += ["folder/genome.parquet", "~/in/genome.parquet", f"file://{source}"]
    for spelling in spellings:
        for pair in ((source, spelling), (spelling, source)):
            with pytest.raises(orchestra.InputError, match="would be overwritten"):
                orchestra.embed(run.path, *pair, HERE)
    assert tree_bytes(tmp_path) == before


def test_a_list_of_recordings_counts_as_input(small_run, tmp_path):
    sounds.save(tmp_path / "a.wav")
    (tmp_path / "list.txt").write_text("a.wav\n")
    (tmp_path / "out.parquet").symlink_to(tmp_path / "list.txt")
    with pytest.raises(orchestra.InputError, match="would be overwritten"):
        embedded(small_run("apc"), tmp_path / "list.txt", tmp_path / "out.parquet")


def test_a_failure_keeps_the_earlier_output_and_leaves_nothing(small_run, tmp_path, out):
    run = small_run("hyenadna")
    out.write_bytes(b"earlier")
    bad = fasta(tmp_path / "bad.fa", [("a", bases(40)), ("b", "AC!GT")])
    before = tree_bytes(tmp_path), tree_bytes(Path(run.path).parent)
    with pytest.raises(orchestra.InputError, match=r"bad\.fa, line 4"):
        embedded(run, bad, out)
    assert (tree_bytes(tmp_path), tree_bytes(Path(run.path).parent)) == before


@pytest.mark.parametrize(
    ("name", "file", "settings", "message"),
    [
        ("hyenadna", "out.npy", {}, r"End it in \.parquet\."),
        ("hyenadna", "working_dir_files/job/out.pq", {}, "Ray deletes after the job"),
        ("bert", "out.csv", {}, r"End it in \.parquet or \.h5ad"),
        ("hyenadna", "out.pq", {"model.width": 16}, "trained with model.width=8"),
        ("hyenadna", "out.pq", {"optim.lr": 1}, "applies only to training"),
        ("hyenadna", "out.pq", {"data.valid_fraction": 0.5}, "all of INPUT is used"),
        ("apc", "out.pq", {"data.hop_ms": 5}, "data.hop_ms cannot change"),
        ("bert", "out.pq", {"data": {"length": 64}}, "data.length cannot change"),
        ("bert", "out.pq", {"data.min_genes": 500}, "gave no rows.*60 under 500"),
    ],
)
def test_what_cannot_work_is_refused(small_run, tmp_path, name, file, settings, message):
    run = small_run(name)
    with pytest.raises(orchestra.OrchestraError, match=message) as caught:
        embedded(run, run.input, tmp_path / file, settings)
    assert caught.value.exit_status == 2
    assert not list(tmp_path.iterdir())


def test_a_workload_of_ones_own_needs_only_the_hook(tmp_path, out):
    run, new = own.trained(own.Embeds, tmp_path), own.points(9)
    new[4, 0] = np.nan
    np.save(tmp_path / "new.npy", new)
    words = [run, str(tmp_path / "new.npy"), str(out), "cluster.address=none"]
    assert main(["embed", *words, "workload=tests.results.own:FitsTwoRows"]) == 0
    rows = pyarrow.parquet.read_table(out).to_pylist()
    assert column(rows, "name", "row") == [(str(number), number) for number in range(9)]
    assert column([rows.pop(4)], "embedding", "reason") == [(None, NOT_FINITE)]
    direct = orchestra.load(run)[0](torch.from_numpy(np.delete(new, 4, 0))).detach()
    np.testing.assert_allclose(vectors(rows), direct, atol=1e-6)
    for kind, message in ((own.Plain, "method embed"), (own.Unpooled, r"\[8, 1, 3\] for 8 rows")):
        with pytest.raises(orchestra.ConfigError, match=message):
            embedded(run, tmp_path / "new.npy", out, workload=kind)


def test_an_input_that_the_workload_would_ignore_is_refused(tmp_path, out):
    run, path = own.trained(own.FindsItsOwn, tmp_path), tmp_path / "x.npy"
    with pytest.raises(orchestra.ConfigError, match=r"does not use data\.path"):
        embedded(run, path, out)
    with pytest.raises(orchestra.ConfigError, match=r"does not use data\.path"):
        orchestra.evaluate(run, HERE | {"data.path": path})
    assert len(embedded(run, None, out)) == 30
    assert len(embedded(run, path, out, workload=own.Embeds)) == 40


@given(
    st.lists(st.lists(st.none() | st.integers(1, 9), min_size=1, max_size=5), min_size=1),
    st.integers(1, 7),
    st.integers(1, 7),
)
def test_pooling_is_a_weighted_mean_however_the_streams_are_cut(items, entries_each, rows_each):
    """A window is its weight, or None if it has no row. Its vector is its weight squared."""
    windows = [(name, *window) for name, item in enumerate(items) for window in enumerate(item)]
    names, numbers, weights = zip(*windows, strict=True)
    table = pa.table(
        {
            "name": names,
            "end": numbers,
            "window_number": numbers,
            "window_weight": pa.array(weights, pa.int64()),
            "reason": pa.array([None if weight else "gap" for weight in weights], pa.string()),
        }
    )
    rows = np.array([[weight**2] for weight in weights if weight] + [[0]], np.float32)
    stream = pooled(
        (table.slice(first, entries_each) for first in range(0, len(table), entries_each)),
        ({"kind": rows[first : first + rows_each]} for first in range(0, len(rows), rows_each)),
        windows=False,
    )
    found = [
        pair for s in stream for pair in zip(s.table.to_pylist(), s.vectors["kind"], strict=True)
    ]
    for (name, item), (row, vector) in zip(enumerate(items), found, strict=True):
        kept = np.array([weight for weight in item if weight])
        assert row == {"name": name, "end": len(item) - 1, "reason": None if len(kept) else "gap"}
        if len(kept):
            assert vector[0] == pytest.approx(np.average(kept**2, weights=kept))


@pytest.mark.parametrize("name", ["caduceus-ps", "apc", "bert"])
def test_an_export_serves_as_its_run_does(small_run, name, tmp_path, out):
    run, export = small_run(name), tmp_path / "export"
    orchestra.export(run.path, export)
    assert embedded(export, run.input, out) == embedded(run, run.input, out)
    ours, theirs = (
        orchestra.evaluate(p, HERE | {"data.path": run.input}) for p in (run.path, export)
    )
    assert theirs == ours | {"path": str(export)}


def test_a_release_serves_too_but_has_no_baselines(small_run, tmp_path, out):
    run, release = small_run("hyenadna"), tmp_path / "release"
    orchestra.export(run.path, release)
    (release / EXPORT_RECORD).unlink()
    found = vectors(embedded(release, run.input, out, {"data.length": 32}))
    np.testing.assert_allclose(found, vectors(embedded(run, run.input, out)), atol=1e-5)
    settings = HERE | {"data.path": run.input, "data.length": 32}
    ours, theirs = (orchestra.evaluate(path, settings) for path in (run.path, release))
    assert (theirs["loss"], theirs["baselines"]) == (pytest.approx(ours["loss"]), {})
