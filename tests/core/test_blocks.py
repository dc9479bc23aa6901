import os
import shutil
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import orchestra
from orchestra import Rows, Skipped, Totals
from orchestra.blocks import format as block_format
from orchestra.blocks.loader import Reader, held_out_batches
from orchestra.blocks.manifest import Manifest
from orchestra.errors import DamagedBlockError
from orchestra.storage import Location
from tests.support import tree_bytes
from tests.workloads import Toy, ToySource


class Given(orchestra.Source):
    """Each piece is a list of what to yield."""

    def __init__(self, *pieces):
        self._pieces = pieces

    def pieces(self):
        return self._pieces

    def read(self, piece, metadata):
        return piece


class Lines(orchestra.Source):
    """A piece for each line of a file."""

    reads = []  # noqa: RUF012

    def __init__(self, path, factor=1):
        self.inputs, self.factor = orchestra.find_files(path), factor

    def files(self):
        return self.inputs

    def pieces(self):
        return [int(line) for line in Path(self.inputs[0].local()).read_text().split()]

    def statistics(self, piece):
        return {"sum": np.uint8(piece)}

    def read(self, piece, metadata):
        if str(piece) == os.environ.get("FAILING_PIECE"):
            raise orchestra.InputError("interrupted")
        self.reads.append(piece)
        yield Rows({"x": np.full(4, piece * self.factor / metadata["sum"])}, "train")


@pytest.fixture
def prepare(tmp_path):
    def run(source, **settings):
        class Only(Toy):
            def source(self):
                return source

        settings = {"run.storage": tmp_path / "store", "cluster.address": "none", **settings}
        return orchestra.prepare(Only(), settings)

    return run


@pytest.fixture
def lines(tmp_path):
    Lines.reads.clear()
    path = tmp_path / "numbers.txt"
    path.write_text("100\n150\n200\n")
    return path


def manifest_of(prepared):
    return Manifest.read(Location.of(prepared.path))


def test_rows_of_every_type_come_back_from_any_block(prepare, monkeypatch):
    monkeypatch.setattr(block_format, "BLOCK_BYTES", 500)
    random = np.random.default_rng(0)
    columns = {
        "image": random.normal(size=(90, 3, 4)).astype("float16"),
        "flags": random.random((90, 5)) < 0.5,
        "swapped": np.arange(90, dtype=">u2"),
        "strided": random.integers(9, size=(6, 90)).T,
    }
    valid = np.arange(90) % 4 == 0
    parts = [
        Rows(
            {name: values[rows] for name, values in columns.items()},
            valid[rows],
            {"file": "a\udcff", "at": np.arange(90)[rows]},
        )
        for rows in (slice(0, 7), slice(7, 7), slice(7, 50), slice(50, 90))
    ]
    prepared = prepare(Given(parts[:3], parts[3:]))
    assert prepared.dataset.shapes == {
        "image": (3, 4),
        "flags": (5,),
        "swapped": (),
        "strided": (6,),
    }
    for split, chosen in [("train", ~valid), ("valid", valid)]:
        wanted = random.integers(chosen.sum(), size=200)
        gathered = Reader(manifest_of(prepared), split).gather(wanted)
        assert gathered.keys() == columns.keys()
        for name, values in columns.items():
            np.testing.assert_array_equal(gathered[name], values[chosen][wanted])
            assert gathered[name].dtype.name == values.dtype.name
        files = sorted(Path(prepared.path, split).glob("*.arrow"))
        table = pa.concat_tables(pa.ipc.open_file(file).read_all() for file in files)
        assert len(files) > 2
        assert table["at"].to_pylist() == np.flatnonzero(chosen).tolist()


def test_a_source_may_reuse_its_array(prepare):
    class Reusing(Given):
        def read(self, piece, metadata):
            array = np.zeros(1)
            for array[0] in range(3):
                yield Rows({"x": array}, "train")

    manifest = manifest_of(prepare(Reusing(None)))
    assert Reader(manifest, "train").gather(np.arange(3))["x"].tolist() == [0, 1, 2]


def test_skipped_input_and_totals_add_up(prepare):
    piece = [Rows({"x": [1]}), Skipped("bad files", 1, ["a"]), Totals({"n": np.uint8([200, 1])})]
    dataset = manifest_of(prepare(Given(piece, piece))).dataset
    assert (dataset.skipped, dataset.skipped_names) == ({"bad files": 2}, {"bad files": ["a", "a"]})
    assert dataset.totals["n"].tolist() == [400, 2]


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([[Rows({"ids": [[1], [1, 2]]})]], "'ids' is not rows of numbers"),
        ([[Rows({"text": ["a"]})]], "'text' is not rows of numbers"),
        ([[Rows({"x": [1, 2], "y": [1]})]], "one entry for each row"),
        ([[Rows({"x": [[1]]})], [Rows({"x": [[1, 2]]})]], r"x int64\[1\].*x int64\[2\]"),
        ([[Rows({"x": [1]}, "test")]], "'test' is not a split"),
        ([[{"x": [1]}]], "yielded a dict"),
        ([[Skipped("short reads", 3)]], "no rows .*3 short reads"),
    ],
)
def test_bad_rows_are_refused(prepare, pieces, message):
    with pytest.raises(orchestra.InputError, match=message):
        prepare(Given(*pieces))


def test_blocks_are_reused_until_something_that_shapes_them_changes(prepare, lines, tmp_path):
    first = prepare(Lines(lines))
    assert first.dataset.metadata == {"sum": 450}
    moved = shutil.copy(lines, tmp_path / "store")
    assert prepare(Lines(lines)).path == prepare(Lines(moved)).path == first.path
    assert Lines.reads == [100, 150, 200]
    assert prepare(Lines(lines, factor=2)).path != first.path
    before = lines.stat()
    lines.write_text("100\n150\n201\n")
    os.utime(lines, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert prepare(Lines(lines)).path != first.path


def test_finished_pieces_survive_an_interruption(prepare, lines, monkeypatch, tmp_path):
    monkeypatch.setenv("FAILING_PIECE", "200")
    with pytest.raises(orchestra.InputError):
        prepare(Lines(lines))
    monkeypatch.delenv("FAILING_PIECE")
    resumed = prepare(Lines(lines))
    assert Lines.reads == [100, 150, 200]
    unbroken = prepare(Lines(lines), **{"run.storage": tmp_path / "other"})
    assert tree_bytes(resumed.path) == tree_bytes(unbroken.path)


def test_jobs_preparing_the_same_data_do_not_harm_each_other(prepare, lines, tmp_path):
    lines.write_text("\n".join(map(str, range(1, 60))))
    jobs = [get_context("fork").Process(target=prepare, args=[Lines(lines)]) for _ in range(4)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert [job.exitcode for job in jobs] == [0] * 4
    paths = list(tmp_path.glob("store/blocks/[!.]*"))
    alone = prepare(Lines(lines), **{"run.storage": tmp_path / "other"})
    assert [tree_bytes(path) for path in paths] == [tree_bytes(alone.path)]


def test_a_source_with_no_identity_is_named_by_its_output(prepare):
    paths = [prepare(Given([Rows({"x": values})])).path for values in ([1, 2], [1, 2], [1, 3])]
    assert paths[0] == paths[1] != paths[2]


def test_a_flipped_byte_is_found_at_first_use(prepare):
    prepared = prepare(ToySource(600, 3))
    block = Path(prepared.path, "train/000001-0000.arrow")
    content = bytearray(block.read_bytes())
    content[len(content) // 2] ^= 1
    block.write_bytes(content)
    reader = Reader(manifest_of(prepared), "train")
    assert len(reader.gather(np.arange(10))["x"]) == 10
    with pytest.raises(DamagedBlockError, match=str(block)):
        reader.gather(np.arange(400))


@pytest.mark.parametrize("dtype", ["u1", "?", "i2", "f4", "f8"])
@pytest.mark.parametrize("width", [1, 3, 8])
def test_a_byte_that_changes_after_first_use_is_found_in_its_row(prepare, dtype, width):
    values = np.ones((50, width), dtype)
    prepared = prepare(Given([Rows({"x": values}, "train")]))
    reader, block = (
        Reader(manifest_of(prepared), "train"),
        next(Path(prepared.path).glob("train/*")),
    )
    content = np.memmap(block, mode="r+")
    start = bytes(content).index(values.tobytes())
    for place in range(start + values[:7].nbytes, start + values[:8].nbytes):
        assert np.array_equal(reader.gather(np.arange(50))["x"], values)
        content[place] ^= 1
        with pytest.raises(DamagedBlockError, match=str(block)):
            reader.gather(np.array([3, 7]))
        content[place] ^= 1


@pytest.mark.parametrize("workers", [1, 3, 40])
@pytest.mark.parametrize(("limit", "expected"), [(None, range(30)), (10, range(0, 30, 3))])
def test_each_held_out_row_is_given_out_once(prepare, workers, limit, expected):
    reader = Reader(manifest_of(prepare(Given([Rows({"x": range(30)}, "valid")]))), "valid")
    seen = [
        value
        for rank in range(workers)
        for chunk in held_out_batches(reader, 30, limit, rank, workers, 4)
        for batch in chunk
        for value in batch.columns["x"]
    ]
    assert seen == list(expected)


def test_a_spill_is_made_once_and_cleared(prepare, tmp_path):
    made = []

    class Spilling(Given):
        def read(self, piece, metadata):
            assert self.workspace.spill("input", made.append).parent.parent == tmp_path / "scratch"
            yield Rows({"x": [piece]})

    prepare(Spilling(1, 2), **{"cluster.scratch_dir": tmp_path / "scratch"})
    assert len(made) == 1
    assert not list((tmp_path / "scratch").iterdir())
