"""ArraySource and token_rows."""

import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import orchestra
from orchestra import ArraySource, InputError, token_rows
from orchestra.contract import arrays
from tests.own_workload.helpers import Given, X, stored
from tests.support import tree_bytes


def npy(directory, values=X):
    np.save(directory / "x.npy", values)
    return directory / "x.npy"


def npz(directory):
    np.savez_compressed(directory / "x.npz", x=X)
    return directory / "x.npz"


def hdf5(directory, name="x", values=X):
    with h5py.File(directory / "x.h5", "w") as file:
        file.create_dataset(name, data=values, compression="gzip")
    return directory / "x.h5"


def reversed_and_strided(directory):
    wide = np.repeat(np.vstack([X[::-1], X[:5]]), 2, axis=1)
    return {"x": np.load(npy(directory, wide), mmap_mode="r")[199::-1, ::2]}


def edited_map(directory, mode):
    values = np.load(npy(directory, X * 0), mmap_mode=mode)
    values[:] = X
    return {"x": values}


ON_DISK = {
    "npy": lambda d: {"x": npy(d)},
    "big-endian": lambda d: {"x": str(npy(d, X.astype(">f4")))},
    "Fortran order": lambda d: {"x": npy(d, np.asfortranarray(X))},
    "map": lambda d: {"x": np.load(npy(d), mmap_mode="r")},
    "view of a map": reversed_and_strided,
    "writable map": lambda d: edited_map(d, "r+"),
    "HDF5 file": hdf5,
    "HDF5 dataset": lambda d: {"x": h5py.File(hdf5(d, "a/b"))["a/b"]},
    "HDF5 group": lambda d: h5py.File(hdf5(d, "a/x"))["a"],
}
IN_MEMORY = {
    "float64": lambda d: {"x": X.astype("float64")},
    "lists": lambda d: {"x": X.tolist()},
    "tensor": lambda d: {"x": torch.tensor(X, requires_grad=True)},
    "frame": lambda d: pd.DataFrame({"x": list(X)}),
    "npz": npz,
    "copy-on-write map": lambda d: edited_map(d, "c"),
    "arithmetic on a map": lambda d: {"x": np.load(npy(d, X / 2), mmap_mode="r") * 2},
}


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(arrays, "_PIECE_BYTES", 2000)


@pytest.mark.parametrize("form", [*ON_DISK, *IN_MEMORY])
def test_every_form_gives_the_same_rows_and_split(prepare, tmp_path, form):
    blocks = prepare(Given(ArraySource({**ON_DISK, **IN_MEMORY}[form](tmp_path))))
    plain = prepare(Given(ArraySource({"x": X})))
    assert blocks.dataset.dtypes == {"x": "float32"}
    for split in ("train", "valid"):
        rows = stored(blocks.path, split)
        assert np.array_equal(rows["row"], stored(plain.path, split)["row"])
        assert np.array_equal(rows["x"], X[rows["row"]])
    assert sum(blocks.dataset.rows.values()) == len(X)


@pytest.mark.parametrize("form", [*ON_DISK, "float64"])
def test_a_task_is_sent_no_rows_but_its_own_and_none_from_a_file(tmp_path, form):
    source = ArraySource({**ON_DISK, **IN_MEMORY}[form](tmp_path))
    sizes = [len(pickle.dumps((source, piece))) for piece in source.pieces()]
    assert len(sizes) > 2
    assert max(sizes) < (1000 if form in ON_DISK else 3000)


@pytest.mark.parametrize("form", ["memory", "npy", "map", "writable map", "hdf5"])
def test_one_changed_value_gives_new_blocks(prepare, tmp_path, form):
    values = np.load(npy(tmp_path), mmap_mode="r+") if form == "writable map" else X.copy()

    def blocks():
        columns = {
            "npy": lambda: {"x": npy(tmp_path, values)},
            "map": lambda: {"x": np.load(npy(tmp_path, values), mmap_mode="r")},
            "hdf5": lambda: hdf5(tmp_path, values=values),
        }.get(form, lambda: {"x": values})()
        return prepare(Given(ArraySource(columns)), {"data.valid_fraction": 0}).path

    before = blocks()
    assert blocks() == before
    values[100, 3] = 7
    assert stored(blocks())["x"][100, 3] == 7


def test_other_views_and_other_roles_of_the_same_files_give_new_blocks(prepare, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    a, b = npy(tmp_path / "a"), npy(tmp_path / "b", -X)
    mapped = np.load(a, mmap_mode="r")
    sources = [
        ArraySource({"x": a, "y": b}),
        ArraySource({"y": a, "x": b}),
        ArraySource({"x": a}, valid={"x": b}),
        ArraySource({"x": b}, valid={"x": a}),
        ArraySource({"x": mapped[:100]}),
        ArraySource({"x": mapped[100:]}),
    ]
    made = [prepare(Given(source)).path for source in sources]
    assert len(set(made)) == len(sources)
    assert np.array_equal(stored(made[2], "valid")["x"], -X)
    assert tree_bytes(made[4]) != tree_bytes(made[5])


def test_a_subclass_keeps_its_attributes_on_the_way_to_a_task(prepare):
    class Scaled(ArraySource):
        def __init__(self, factor):
            super().__init__({"x": X})
            self.factor = factor

    assert Scaled(2).__getstate__() == {"factor": 2}
    assert prepare(Given(Scaled(2))).path != prepare(Given(Scaled(3))).path


def cut(path):
    path.write_bytes(path.read_bytes()[:-300])
    return path


def closed(directory):
    with h5py.File(hdf5(directory)) as file:
        return {"x": file["x"]}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (lambda d: {"x": X[:2], "words": [[1, 2], [3]]}, "column 'words' .* orchestra.token_rows"),
        (lambda d: {"names": ["a", "b"]}, "column 'names'"),
        (lambda d: {"things": np.array([{}, None])}, "column 'things'"),
        (lambda d: {"z": X * 1j}, "column 'z'"),
        (lambda d: {"x": np.ma.masked_less(X, 0)}, "'x' has masked values"),
        (lambda d: {"x": scipy.sparse.csr_array(X)}, "'x' is a sparse matrix"),
        (lambda d: {"x": X, "y": X[1:]}, "differ in length: {'x': 200, 'y': 199}"),
        (lambda d: X, "no named columns"),
        (lambda d: {"x": d / "gone.npy"}, "gone.npy does not exist"),
        (lambda d: {"x": cut(npy(d))}, "x.npy, for the column 'x', is not a whole .npy file"),
        (lambda d: {"x": npy(d, np.array([{}]))}, "x.npy, for the column 'x'"),
        (lambda d: cut(npz(d)), "x.npz is not a whole .npz file"),
        (lambda d: cut(hdf5(d)), "x.h5 cannot be opened as HDF5"),
        (lambda d: hdf5(d, "a/x"), "x.h5 has no dataset at its top level"),
        (lambda d: h5py.File(hdf5(d, "a/x")), "column 'a'"),
        (npy, "name its column"),
        (closed, "column 'x' is closed"),
    ],
)
def test_what_cannot_be_rows_is_refused_by_name(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        ArraySource(columns(tmp_path))


def test_held_out_arrays_must_be_like_the_others():
    with pytest.raises(InputError, match=r"those of `valid` are {'x': \(5,\)}"):
        ArraySource({"x": X}, valid={"x": X[:, 1:]})


@given(st.lists(st.lists(st.integers(1, 2**31 - 1), max_size=12)), st.integers(1, 5), st.booleans())
def test_token_rows_lose_no_token(sequences, length, pack):
    rows = token_rows(sequences, length, pack=pack, separator=0, pad=-1)
    real = np.arange(length) < rows["length"][:, None]
    assert rows["tokens"][real].tolist() == [t for tokens in sequences for t in [*tokens, 0]]
    assert (rows["tokens"][~real] == -1).all()
    assert real[:-1].all() if pack else ((rows["tokens"] == 0).sum(1) <= 1).all()


def test_token_rows_take_bytes_and_tensors():
    rows = token_rows([b"ab", torch.tensor([1, 2, 3]), []], 3)
    assert rows["tokens"].tolist() == [[97, 98, 0], [1, 2, 3]]


@pytest.mark.parametrize("bad", ["123", 5, [0.5], [2**31], [[1], [2, 3]], None])
def test_token_rows_refuse_what_is_not_tokens(bad):
    with pytest.raises(InputError, match="as sequence 1"):
        token_rows([[1], bad], 4)


def documents(count=200):
    """Each token tells its document."""
    sizes = np.random.default_rng(0).integers(1, 40, count)
    return [[number] * size for number, size in enumerate(sizes, 1)]


def real_tokens(blocks, split):
    rows = stored(blocks.path, split)
    real = np.arange(rows["tokens"].shape[1]) < rows["length"][:, None]
    assert (rows["tokens"][~real] == -1).all()
    return rows["tokens"][real].tolist()


class Tokens(orchestra.Source):
    def __init__(self, columns):
        self.columns = columns

    def pieces(self):
        return [0]

    def read(self, piece, metadata):
        yield orchestra.Rows(self.columns)


@pytest.mark.parametrize("source", [ArraySource, Tokens])
@pytest.mark.parametrize("pack", [False, True])
def test_a_document_and_its_copies_lie_on_one_side_of_the_split(prepare, source, pack):
    given = documents() * 2
    rows = token_rows(given, 8, pack=pack, pad=-1)
    blocks = prepare(Given(source(rows)), {"data.valid_fraction": 0.2})
    assert blocks.dataset.shapes == {"tokens": (8,), "length": ()}
    train, valid = real_tokens(blocks, "train"), real_tokens(blocks, "valid")
    assert not set(train) & set(valid)
    assert sorted(train + valid) == sorted(token for tokens in given for token in tokens)
    assert len(set(valid)) == pytest.approx(40, abs=15)


def test_packed_rows_with_a_column_of_the_users_do_not_leak(prepare):
    rows = token_rows(documents(), 8, pack=True, pad=-1)
    rows["weight"] = np.ones(len(rows["tokens"]))
    blocks = prepare(Given(ArraySource(rows)), {"data.valid_fraction": 0.2})
    assert not set(real_tokens(blocks, "train")) & set(real_tokens(blocks, "valid"))
    assert sum([*blocks.dataset.rows.values(), *blocks.dataset.skipped.values()]) == len(
        rows["weight"]
    )


@pytest.mark.parametrize(("count", "fraction"), [(1, 0.2), (2, 0.001), (2, 0.999)])
def test_few_documents_leave_neither_side_empty(prepare, count, fraction):
    rows = token_rows([[number] * 80 for number in range(count)], 4)
    blocks = prepare(Given(ArraySource(rows)), {"data.valid_fraction": fraction})
    assert all(blocks.dataset.rows.values())


def test_a_copied_row_lies_with_its_original(prepare):
    blank = np.zeros((100, 6), "float32")
    blocks = prepare(Given(ArraySource({"x": np.vstack([blank, X, X[::-1]])})))
    train, valid = ({*map(tuple, stored(blocks.path, s)["x"])} for s in ("train", "valid"))
    assert not train & valid
    assert blocks.dataset.rows["valid"] == pytest.approx(20, abs=2)
    assert prepare(Given(ArraySource({"x": blank}))).dataset.rows["valid"] == pytest.approx(
        5, abs=1
    )
