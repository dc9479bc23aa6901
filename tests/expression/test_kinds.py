"""What the field's tools write beside or in place of plain counts."""

import re

import numpy as np
import pandas as pd
import pytest

from orchestra import InputError
from orchestra.runs.settings import configure
from tests.expression import matrices as save

COUNTS = save.random_counts(genes=120).iloc[:, 7:]
IDS = save.ensembl_ids(COUNTS)


@pytest.fixture
def is_plain(prepare, tmp_path):
    """Asserts that a path gives the genes, cells and tokens of `COUNTS`."""

    def check(path, **settings):
        expected = prepare(save.h5ad(tmp_path / "plain.h5ad", COUNTS), **settings)
        found = prepare(path, **settings)
        assert (found.genes, found["name"]) == (expected.genes, expected["name"])
        assert found["tokens"] == expected["tokens"]

    return check


@pytest.mark.parametrize(("base", "digits"), [(2, "%.6g"), (2, "%.3f"), (np.e, "%.7g")])
def test_logs_over_size_factors_give_the_bins_of_their_counts(prepare, tmp_path, base, digits):
    counts = save.random_counts(40, 600)
    factors = counts.sum(axis=1) * np.random.default_rng(0).uniform(0.8, 1.2, len(counts))
    logs = np.log1p(counts.div(factors / factors.mean(), axis=0)) / np.log(base)
    found = prepare(save.table(tmp_path / "m.csv", logs, float_format=digits), encoding="bins")
    expected = prepare(save.table(tmp_path / "c.csv", counts), encoding="bins")
    assert (found.tokens != expected.tokens).mean() <= (1e-3 if digits == "%.3f" else 0)


@pytest.mark.parametrize(
    "extras",
    [
        ["__no_feature", "__alignment_not_unique", "N_unmapped"],
        ["CD3_TotalSeqB", "HTO-A", "Hashtag1", "ADT_CD19"],
        ["age", "library_size", "label", "viability"],
        ["x", "y"],
    ],
)
@pytest.mark.parametrize("turn", [pd.DataFrame.copy, pd.DataFrame.transpose])
def test_other_numbers_never_become_genes(is_plain, tmp_path, caplog, extras, turn):
    is_plain(save.table(tmp_path / "m.csv", turn(COUNTS.assign(**dict.fromkeys(extras, 77)))))
    assert all(name in caplog.text for name in extras)


@pytest.mark.parametrize(("gene", "other"), [("GEX", "ADT"), ("protein_coding", "HTO")])
def test_other_words_for_feature_types(is_plain, tmp_path, gene, other):
    mixed, types = COUNTS.assign(CD19=77), [gene] * len(IDS) + [other]
    is_plain(save.h5ad(tmp_path / "m.h5ad", mixed, var={"feature_types": types}))
    is_plain(save.market(tmp_path / "m", mixed, 3, types=types))


def test_row_numbers_are_no_genes_names(is_plain, prepare, tmp_path, caplog):
    numbered = COUNTS.set_axis(list(map(str, range(len(IDS)))), axis=1)
    is_plain(save.h5ad(tmp_path / "m.h5ad", numbered, var={"features": list(COUNTS)}))
    prepare(save.h5ad(tmp_path / "m.h5ad", numbered))
    assert "have row numbers for names" in caplog.text


def test_cellxgenes_names_are_symbols(is_plain, tmp_path):
    names = [f"{gene}_{its}" for gene, its in zip(COUNTS, IDS, strict=True)]
    var = {"feature_name": [*COUNTS.columns[:50], *names[50:]]}
    is_plain(save.h5ad(tmp_path / "m.h5ad", COUNTS.set_axis(IDS, axis=1), var=var))


@pytest.mark.parametrize("absent", [None, "nan"])
def test_an_id_stands_in_for_a_missing_symbol(prepare, tmp_path, absent):
    var = {"gene_name": pd.Categorical([absent] * 3 + list(COUNTS)[3:])}
    found = prepare(save.h5ad(tmp_path / "m.h5ad", COUNTS.set_axis(IDS, axis=1), var=var))
    assert found.genes == sorted([*IDS[:3], *COUNTS.columns[3:]])


def test_a_long_table_is_read_by_its_header(is_plain, prepare, tmp_path):
    long = COUNTS.rename_axis(index="barcode", columns="gene").stack().reset_index(name="count")
    is_plain(save.table(tmp_path / "m.csv", long))
    unnamed = save.table(tmp_path / "m.csv", long.set_axis(["Var1", "Var2", "x"], axis=1))
    with pytest.raises(InputError, match="a long table"):
        prepare(unnamed)


def test_a_transposed_matrix_is_refused_by_name(prepare, tmp_path):
    with pytest.raises(InputError, match="is transposed"):
        prepare(save.h5ad(tmp_path / "m.h5ad", COUNTS.T))
    with pytest.raises(InputError, match=r"is transposed.*data\.genes_in"):
        prepare(save.table(tmp_path / "m.csv", COUNTS), genes_in="rows")


def test_a_header_behind_a_hash(is_plain, tmp_path):
    header = f"# Made by hand\n# {' '.join(COUNTS)}\n"
    is_plain(save.table(tmp_path / "m.tsv", COUNTS, header, sep="\t", header=False))


def lines(values):
    return "".join(f"{value}\n" for value in values)


GENE_TABLE = pd.DataFrame({"gene_id": IDS, "gene_name": COUNTS.columns, "genome": "hg38"})
FOLDERS = {
    "cells_x_genes.mtx": {
        "cells_x_genes.genes.txt": lines(IDS),
        "cells_x_genes.genes.names.txt": lines(COUNTS.columns),
        "cells_x_genes.barcodes.txt": lines(COUNTS.index),
    },
    "count_matrix.mtx": {
        "all_genes.csv": GENE_TABLE.to_csv(index=False),
        "cell_metadata.csv": lines(["sample,bc_wells", *("s1," + COUNTS.index)]),
    },
    "m.mtx": {
        "genes.csv": pd.DataFrame({"gene_ids": IDS, "n": 1}, COUNTS.columns).to_csv(),
        "barcodes.csv": pd.DataFrame({"batch": "a"}, COUNTS.index).to_csv(),
    },
    "matrix.mtx": {
        "genes.tsv": lines(f"{n}\t{gene}" for n, gene in enumerate(COUNTS, 1)),
        "barcodes.tsv": lines(['"x"', *(f'"{n}"\t"{c}"' for n, c in enumerate(COUNTS.index, 1))]),
    },
}


@pytest.mark.parametrize("name", FOLDERS)
def test_the_folders_of_kb_parse_pandas_and_r(is_plain, tmp_path, name):
    (folder := tmp_path / "out").mkdir()
    (save.market(tmp_path / "m", COUNTS, 2, transposed=True) / "matrix.mtx").rename(folder / name)
    for other, text in FOLDERS[name].items():
        (folder / other).write_text(text)
    is_plain(folder)


def test_a_visium_folder_gives_its_filtered_spots_once(is_plain, tmp_path):
    (tmp_path / "outs/spatial").mkdir(parents=True)
    for name in ("spatial/tissue_positions.csv", "metrics_summary.csv", "molecule_info.h5"):
        (tmp_path / "outs" / name).write_text("barcode,in_tissue\nAAAC-1,1\n")
    for kind in ("filtered", "raw"):
        save.tenx_h5(tmp_path / f"outs/{kind}_feature_bc_matrix.h5", COUNTS, 3)
        save.market(tmp_path / f"outs/{kind}_feature_bc_matrix", COUNTS, 3)
    is_plain(tmp_path / "outs")


def test_many_genes_with_no_vector_are_refused(prepare, tmp_path):
    (vectors := tmp_path / "v.vec").write_text(lines(f"{gene} 0.5 2" for gene in list(COUNTS)[20:]))
    path, settings = save.h5ad(tmp_path / "m.h5ad", COUNTS), {"encoding": "bins"}
    with pytest.raises(InputError, match=r"only 93 of 113 genes.*data\.max_missing_vectors"):
        prepare(path, gene_vectors=vectors, **settings)
    found = prepare(path, gene_vectors=vectors, max_missing_vectors=0.2, **settings)
    assert found.dataset.metadata["gene_vectors"].shape == (113, 2)


def test_geneformers_warm_up_is_a_small_share_of_any_run(tmp_path):
    path = save.h5ad(tmp_path / "m.h5ad", COUNTS)
    assert 0 < configure("geneformer", {"data.path": path}).config.optim.warmup < 0.1


def test_text_that_libhdf5_would_read_for_ever_is_refused(prepare, tmp_path):
    content = save.h5ad(path := tmp_path / "m.h5ad", COUNTS).read_bytes()
    heaps = [found.start() for found in re.finditer(b"GCOL", content)]
    assert heaps
    for at in heaps:  # Its first object becomes free space of size 0.
        path.write_bytes(content[: at + 16] + bytes(16) + content[at + 32 :])
        with pytest.raises(InputError, match=r"m\.h5ad is damaged: its text at byte"):
            prepare(path)
