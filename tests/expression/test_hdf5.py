"""HDF5 files that reach outside themselves, or claim more than they hold."""

import re

import h5py
import numpy as np
import pytest

from orchestra import InputError, check_hdf5, find_files
from orchestra.workloads.expression.readers import hdf5
from tests.expression.matrices import h5ad, random_counts, tenx_h5

COUNTS = random_counts()


def linked(root, other):
    root["X"] = h5py.ExternalLink(other, "X")


def linked_by_way_of_another(root, other):
    root["uns/there"], root["X"] = h5py.ExternalLink(other, "/"), h5py.SoftLink("/uns/there/X")


def stored_outside(root, other):
    root.create_dataset("X", COUNTS.shape, "u1", external=[(other, 0, COUNTS.size)])


def virtual(root, other):
    layout = h5py.VirtualLayout(COUNTS.shape, "i8")
    layout[:] = h5py.VirtualSource(other, "X", COUNTS.shape)
    root.create_virtual_dataset("X", layout)


@pytest.mark.parametrize("make", [linked, linked_by_way_of_another, stored_outside, virtual])
def test_nothing_is_read_from_another_file(prepare, tmp_path, make):
    other, file = (h5ad(tmp_path / f"{name}.h5ad", COUNTS, np.asarray) for name in "ab")
    with h5py.File(file, "a") as root:
        del root["X"]
        make(root, str(other))
    for path, genes in ((file, None), (other, file)):
        with pytest.raises(InputError, match=r"b\.h5ad: '(X|uns/there)' is kept in another file"):
            prepare(path, genes=genes)


def test_a_link_within_the_file_is_followed(prepare, tmp_path):
    file = h5ad(tmp_path / "a.h5ad", COUNTS)
    expected = prepare(file).tokens
    with h5py.File(file, "a") as root:
        root.move("X", "layers/counts")
        root["X"] = h5py.SoftLink("/layers/counts")
    np.testing.assert_array_equal(prepare(file).tokens, expected)


@pytest.mark.parametrize(
    ("name", "shape", "kind"),
    [
        ("barcodes", (10**12,), "S16"),
        ("features/id", (40,), "S100000000"),
        ("data", (2**62,), "f8"),
    ],
)
def test_a_small_file_that_claims_huge_arrays_is_refused(prepare, tmp_path, name, shape, kind):
    file = tenx_h5(tmp_path / "a.h5", COUNTS, 3)
    with h5py.File(file, "a") as root:
        del root["matrix"][name]
        root["matrix"].create_dataset(name, shape, kind, chunks=(1,))
    with pytest.raises(InputError, match=f"a.h5: with 'matrix/{name}'.* 2,000 times the size"):
        prepare(file)


def test_gzip_at_its_best_is_within_the_limit(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestra.contract.hdf5.ANY_FILE_MAY_HOLD", 0)
    file = h5ad(tmp_path / "a.h5ad", COUNTS)
    with h5py.File(file, "a") as root:
        zeros = np.zeros(1 << 25, np.uint8)
        root.create_dataset("uns/zeros", data=zeros, chunks=zeros.shape, compression=9)
    assert len(prepare(file).tokens) == len(COUNTS)


@pytest.mark.parametrize("version", [None, 2, 3])
def test_too_many_features_are_refused(prepare, tmp_path, monkeypatch, version):
    monkeypatch.setattr(hdf5, "MAX_FEATURES", 39)
    file = tmp_path / "a.h5"
    with pytest.raises(InputError, match=r"a\.h5 has 40 features, and the limit is 39"):
        prepare(tenx_h5(file, COUNTS, version) if version else h5ad(file, COUNTS))


def test_feature_types_may_be_in_any_letter_case(prepare, tmp_path):
    types = ["gene expression"] * 39 + ["Antibody Capture"]
    tenx = tenx_h5(tmp_path / "a.h5", COUNTS, 3, types)
    for file in (tenx, h5ad(tmp_path / "b.h5ad", COUNTS, var={"feature_types": types})):
        assert prepare(file).genes == sorted(COUNTS.columns[:39])


def test_too_few_feature_types_are_damage(prepare, tmp_path):
    file = tenx_h5(tmp_path / "a.h5", COUNTS, 3, ["Peaks", "Gene Expression"])
    with pytest.raises(InputError, match=r"a\.h5 is damaged.*unlike its names"):
        prepare(file)


def test_a_damaged_text_type_is_refused_before_libhdf5_crashes_on_it(prepare, tmp_path):
    file = h5ad(tmp_path / "a.h5ad", COUNTS)
    with h5py.File(file, "a") as root:
        root.create_dataset("uns/lists", (1,), h5py.vlen_dtype("i4"))
    prepare(file)
    content, text_type = file.read_bytes(), rb"\x19\x01\x01\x00\x10\x00\x00\x00"
    places = [found.start() + 1 for found in re.finditer(text_type, content)]
    assert len(places) > 10
    for at in places:
        file.write_bytes(content[:at] + b"\x09" + content[at + 1 :])
        with h5py.File(file) as root, pytest.raises(InputError, match=r"a type in .* is damaged"):
            check_hdf5(find_files(file)[0], root)
