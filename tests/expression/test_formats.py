"""One matrix gives the same rows however it was saved, and a bad file gets a clear error."""

import csv
import gzip
import logging
import shutil

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from orchestra import InputError
from orchestra.workloads.expression import survey
from orchestra.workloads.expression.readers import hdf5, matrix, spill
from tests.expression import matrices as save
from tests.support import shared_file

COUNTS = save.random_counts()


def scaled(frame):
    return (frame - frame.mean()) / (frame.std() + 1)


def in_layer(path, frame):
    return save.h5ad(path, scaled(frame), np.array, layers={"counts": sparse.csc_matrix(frame)})


def in_raw(path, frame):
    raw = {"X": sparse.csr_matrix(frame), "var": pd.DataFrame(index=frame.columns)}
    return save.h5ad(path, scaled(frame).iloc[:, :9], np.array, raw=raw)


def untidy(values):
    """Each value in two halves, genes in falling order, and zeros stored."""
    halves = np.stack([values // 2, values - values // 2], 2).reshape(len(values), -1)[:, ::-1]
    indices = np.tile(np.arange(values.shape[1]).repeat(2)[::-1], len(values))
    indptr = np.arange(len(values) + 1) * halves.shape[1]
    return sparse.csr_matrix((halves.ravel(), indices, indptr), values.shape)


def nullable_index(path, frame):
    with h5py.File(save.h5ad(path, frame), "r+") as root:
        root.move("obs/_index", "obs/names")
        root.move("obs/names", "obs/_index/values")
        root["obs/_index/mask"] = np.zeros(len(frame), bool)
    return path


def gzipped(path):
    packed = path.with_name(f"{path.name}.gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    return packed


QUOTED = {"quoting": csv.QUOTE_NONNUMERIC}
FORMATS = {
    "csc": lambda at, m: save.h5ad(at / "m.h5ad", m, sparse.csc_matrix),
    "dense": lambda at, m: save.h5ad(at / "m.h5ad", m.astype("float32"), np.array),
    "untidy": lambda at, m: save.h5ad(at / "m.h5ad", m, untidy),
    "layer": lambda at, m: (in_layer(at / "m.h5ad", m), {"layer": "counts"}),
    "raw": lambda at, m: (in_raw(at / "m.h5ad", m), {"layer": "raw"}),
    "nullable-index": lambda at, m: nullable_index(at / "m.h5ad", m),
    "anndata-0.6": lambda at, m: save.h5ad_06(at / "m.h5ad", m),
    "anndata-0.7": lambda at, m: save.h5ad_07(at / "m.h5ad", m),
    "10x-h5-v2": lambda at, m: save.tenx_h5(at / "m.h5", m, 2),
    "10x-h5-v3": lambda at, m: save.tenx_h5(at / "m.h5", m, 3),
    "market-v2": lambda at, m: save.market(at / "m", m, 2),
    "market-v3": lambda at, m: save.market(at / "m", m, 3, prefix="GSM1_"),
    "market-transposed": lambda at, m: save.market(at / "m", m, 2, transposed=True) / "matrix.mtx",
    "cells-in-rows": lambda at, m: save.table(at / "m.csv", m),
    "genes-in-rows": lambda at, m: gzipped(save.table(at / "m.tsv", m.T, sep="\t")),
    "write.csv": lambda at, m: save.table(at / "m.csv", m.T, **QUOTED),
    "write.csv2": lambda at, m: save.table(at / "m.csv", m.T * 1.0, sep=";", decimal=",", **QUOTED),
    "write.table": lambda at, m: save.table(
        at / "m.txt", m.T, sep=" ", index_label=False, **QUOTED
    ),
    "exponents": lambda at, m: save.table(at / "m.csv", m.T * 1.0, float_format="%.3e"),
    "row-numbers": lambda at, m: save.table(at / "m.csv", m.T.reset_index(names="gene")),
    "names-last": lambda at, m: save.table(at / "m.csv", m.T.assign(gene=m.columns), index=False),
    "ids-and-symbols": lambda at, m: save.table(
        at / "m.csv", m.T.reset_index(names="symbol").set_axis(save.ensembl_ids(m))
    ),
    "excel-utf8": lambda at, m: save.table(
        at / "m.csv", m.T, "sep=,\r\nCounts,,\r\n,,\r\n", "utf-8-sig", lineterminator=",,\r\n"
    ),
    "excel-utf16": lambda at, m: save.table(at / "m.txt", m.T, encoding="utf-16", sep="\t"),
    "excel-windows": lambda at, m: save.table(at / "m.csv", m, encoding="cp1252"),
}


@pytest.mark.parametrize("encoding", ["ranks", "bins"])
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_rows(prepare, tmp_path, monkeypatch, form, encoding):
    expected = prepare(save.h5ad(tmp_path / "plain.h5ad", COUNTS), encoding=encoding)
    # However it is cut, too.
    monkeypatch.setattr(spill, "BUCKET_CELLS", 16)
    monkeypatch.setattr(matrix, "CHUNK_CELLS", 11)
    monkeypatch.setattr(hdf5, "CHUNK_ENTRIES", 500)
    monkeypatch.setitem(survey.PIECE_CELLS, encoding, 25)
    saved = FORMATS[form](tmp_path, COUNTS)
    path, settings = saved if isinstance(saved, tuple) else (saved, {})
    found = prepare(path, encoding=encoding, **settings)
    assert found.genes == sorted(COUNTS.columns)
    assert found["name"] == list(COUNTS.index)
    assert found.table.drop_columns("file").equals(expected.table.drop_columns("file"))


@pytest.mark.parametrize("form", ["csc", "dense", "market-v3", "genes-in-rows"])
def test_no_read_holds_a_whole_matrix(prepare, tmp_path, monkeypatch, form):
    sizes, tidy = [], matrix.tidy
    monkeypatch.setattr(matrix, "tidy", lambda values: sizes.append(values.nnz) or tidy(values))
    monkeypatch.setattr(matrix, "CHUNK_ENTRIES", 700)
    counts = save.random_counts(cells=600)
    assert len(prepare(FORMATS[form](tmp_path, counts)).table) == 600
    assert 0 < max(sizes) <= 700 < np.count_nonzero(counts) / 10


def test_only_gene_expression_features_are_read(prepare, tmp_path):
    expected = prepare(save.h5ad(tmp_path / "plain.h5ad", COUNTS))
    mixed, types = COUNTS.assign(CD3_ab=5000), ["Gene Expression"] * 40 + ["Antibody Capture"]
    for path in (
        save.tenx_h5(tmp_path / "m.h5", mixed, 3, types),
        save.market(tmp_path / "m", mixed, 3, types=types),
        save.h5ad(tmp_path / "m.h5ad", mixed, var={"feature_types": types}),
    ):
        found = prepare(path)
        assert found["tokens"] == expected["tokens"]
        assert found.dataset.skipped["features of another type or genome"] == 1


def test_one_genome_of_a_mixture_can_be_chosen(prepare, tmp_path):
    path = save.tenx_h5(tmp_path / "m.h5", COUNTS, 3, genomes=["hg"] * 25 + ["mm"] * 15)
    assert prepare(path, genome="mm").genes == sorted(COUNTS.columns[25:])
    with pytest.raises(InputError, match=r"data\.genome to one of: hg, mm"):
        prepare(path, genome="rn")


def test_a_table_of_unknown_orientation_is_not_guessed(prepare, tmp_path):
    path = save.table(tmp_path / "m.csv", COUNTS.set_axis([f"c{i}" for i in range(60)]))
    with pytest.raises(InputError, match=r"rows are 'c0'.*columns 'nan'.*data\.genes_in=rows"):
        prepare(path)
    genes = save.gene_list(tmp_path / "genes.txt", sorted(COUNTS.columns))
    assert prepare(path, genes_in="columns")["tokens"] == prepare(path, genes=genes)["tokens"]


HEADER = "gene,AAAAAAAAC,AAAAAAAAG,AAAAAAAAT\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "A,1,2,3\nB,1,NA,3\n", r"line 3 \(B\), column AAAAAAAAG: 'NA'.*Write 0"),
        (HEADER + "A,1,2,3\nB,1,,3\n", r"line 3 \(B\), column AAAAAAAAG: ''"),
        (HEADER + "A,1,x,3\nB,1,2,3\nC,4,5,6\n", r"line 2 \(A\).*'x' is not a plain number"),
        (HEADER + "A,1,2,3\nB,1,2\n", "line 3: its 3 fields do not match the header's 4"),
        (HEADER + "A,1,2,3\nB,1,2,3,4\nC,1,2,3\n", "line 3: its 5 fields"),
        (HEADER + 'A,1,"1,234",3\nB,1,2,3\n', "line 2.*decimal comma or a thousands"),
        (HEADER + "A,1,2.000,3\nB,1,2,3\n", r"line 2.*'2.000' may hold a decimal point or a th"),
        (HEADER + "A,1,2,3\nB,1,nan,3\n", "cell 'AAAAAAAAG' .number 2. has nan for 'B'"),
        (HEADER + "A,1,2,3\nTotal,1,2,3\n", "Remove the totals"),
        ("A,1,0,0\nB,1,2,3\n", "not an expression table"),
        (HEADER[5:] + "0,1,2\n3,1,0\n", "not an expression table"),
        (HEADER, "not an expression table"),
        ("", "not an expression table"),
        ("PK\x03\x04", "save it as CSV"),
        ("\x01\x02\x03\x04\x00\x00", "is not text"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(prepare, tmp_path, content, message):
    (tmp_path / "m.csv").write_text(content)
    with pytest.raises(InputError, match=rf"m\.csv.*{message}"):
        prepare(tmp_path / "m.csv")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("matrix.mtx", lambda lines: lines[:-5], "entries, but line 3 promises"),
        ("matrix.mtx", lambda lines: [*lines[:9], "41 1 1", *lines[10:]], "line 10: '41 1 1'"),
        ("matrix.mtx", lambda lines: [*lines[:20], "4 1", *lines[21:]], "line 21: '4 1'"),
        ("matrix.mtx", lambda lines: lines[1:], "line 1: expected '%%MatrixMarket"),
        ("barcodes.tsv", lambda lines: ["AAAAAAAA-1", *lines], "is 40 × 60.*61 barcodes"),
        ("genes.tsv", lambda lines: lines[1:], "has 39 genes"),
        ("genes.tsv", None, "has no features.tsv or genes.tsv beside it"),
    ],
)
def test_a_bad_market_folder_is_refused(prepare, tmp_path, file, change, message):
    path = save.market(tmp_path / "m", COUNTS, 2) / file
    if change:
        path.write_text("\n".join(change(path.read_text().splitlines())))
    else:
        path.unlink()
    with pytest.raises(InputError, match=message):
        prepare(path.parent)


@pytest.mark.parametrize("form", ["dense", "10x-h5-v3", "genes-in-rows"])
def test_a_file_cut_short_is_named(prepare, tmp_path, form):
    path = FORMATS[form](tmp_path, COUNTS)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(InputError, match=f"{path.name} is (damaged|truncated)"):
        prepare(path)


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize(("array", "value"), [("indptr", 0), ("indices", 99), ("indices", -1)])
def test_a_broken_sparse_matrix_is_named(prepare, tmp_path, form, array, value):
    with h5py.File(save.h5ad(tmp_path / "m.h5ad", COUNTS, form), "r+") as root:
        root["X"][array][20] = value
    with pytest.raises(InputError, match=rf"m\.h5ad is damaged.*/X/{array}"):
        prepare(tmp_path / "m.h5ad")


def test_a_missing_matrix_names_those_that_exist(prepare, tmp_path):
    data = anndata.read_h5ad(in_layer(tmp_path / "m.h5ad", COUNTS))
    del data.X
    data.write_h5ad(tmp_path / "m.h5ad")
    with pytest.raises(InputError, match=r"no matrix 'X'\. Set data\.layer to one of: counts\."):
        prepare(tmp_path / "m.h5ad")


def test_blocks_do_not_depend_on_where_the_input_lies(prepare, tmp_path):
    here = save.market(tmp_path / "here", COUNTS, 3)
    first, second = prepare(here), prepare(shutil.copytree(here, tmp_path / "there"))
    assert first.path.name == second.path.name
    for block in first.path.glob("*/*.arrow"):
        assert block.read_bytes() == (second.path / block.relative_to(first.path)).read_bytes()


def real(name):
    return shared_file(f"data/expression/{name}")


@pytest.mark.parametrize(
    ("name", "settings", "cells"),
    [
        ("pbmc3k_counts.h5ad", {"min_genes": 200}, 2700),
        ("pbmc68k_reduced_counts.h5ad", {"min_genes": 200}, 693),
        ("10x_pbmc68k_reduced.h5ad", {"min_genes": 200, "layer": "raw"}, 693),
        ("10x_v2/multiple_genomes.h5", {"genome": "another_genome"}, 12),
    ],
)
def test_real_files_prepare(prepare, name, settings, cells):
    assert len(prepare(real(name), **settings).table) == cells


@pytest.mark.parametrize(
    ("folder", "file", "cells"),
    [
        ("10x_v2/filtered_gene_bc_matrices", "10x_v2/filtered_gene_bc_matrices_h5.h5", 12),
        ("10x_v3/filtered_feature_bc_matrix", "10x_v3/filtered_feature_bc_matrix.h5", 1107),
    ],
)
def test_real_10x_folders_equal_their_h5_files(prepare, folder, file, cells):
    first, second = prepare(real(folder)), prepare(real(file))
    assert len(first.table) == cells
    assert first.table.drop_columns("file").equals(second.table.drop_columns("file"))


@pytest.mark.parametrize("encoding", ["ranks", "bins"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("10x_pbmc68k_reduced.h5ad", r"scaled.*data\.layer=raw would serve"),
        ("10x_v2/multiple_genomes.h5", r"data\.genome to one of: another_genome, hg19_chr21"),
        ("10x_v2/filtered_gene_bc_matrices", r"12 have fewer than data\.min_genes=200.*has 1\."),
        ("10x_v2/filtered_gene_bc_matrices_h5.h5", r"12 have fewer than data\.min_genes=200"),
        ("10x_v3/filtered_feature_bc_matrix", r"1,107 have fewer than data\.min_genes=200"),
        ("10x_v3/filtered_feature_bc_matrix.h5", r"1,107 have fewer than data\.min_genes=200"),
        ("10x_v3/filtered_feature_bc_matrix/features.tsv.gz", "give the folder"),
        ("scbert_gene_order.txt", "not an expression table"),
    ],
)
def test_real_files_get_the_right_message(prepare, name, message, encoding):
    with pytest.raises(InputError, match=message):
        prepare(real(name), min_genes=200, encoding=encoding)


def test_a_matrix_given_twice_is_noticed(prepare, caplog):
    with caplog.at_level(logging.WARNING):
        prepare(real("10x_v3"))
    assert "so they are there twice" in caplog.text
    with pytest.raises(InputError, match="repeats cells of"):
        prepare(real("10x_v3"), split_by="file")


@pytest.mark.parametrize("genes_in", ["rows", "columns"])
def test_well_known_numbers_are_neither_genes_nor_cells(prepare, tmp_path, caplog, genes_in):
    expected = prepare(save.h5ad(tmp_path / "m.h5ad", COUNTS))
    frame = COUNTS.assign(total_counts=COUNTS.sum(axis=1), nCount_RNA=9, cluster=3).T
    frame = frame.assign(Start=100, End=900, Length=800)
    found = prepare(save.table(tmp_path / "m.csv", frame if genes_in == "rows" else frame.T))
    assert (found.genes, found["name"]) == (expected.genes, expected["name"])
    assert found["tokens"] == expected["tokens"]
    assert "total_counts, nCount_RNA, cluster" in caplog.text
    assert "Start, End, Length" in caplog.text
