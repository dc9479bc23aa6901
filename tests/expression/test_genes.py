"""Many files, one vocabulary."""

import logging

import numpy as np
import pytest

import orchestra
from orchestra import InputError
from tests.expression import matrices as save
from tests.readers.formats import gene_vectors
from tests.support import shared_file

COUNTS = save.random_counts()
GENES = list(COUNTS.columns)


@pytest.fixture
def bins(prepare, tmp_path):
    """Prepare a frame as bins over a list of genes."""

    def run(frame, genes=GENES, var=None, **settings):
        path = save.h5ad(tmp_path / "m.h5ad", frame, var=var)
        listed = genes and save.gene_list(tmp_path / "genes.txt", genes)
        return prepare(path, encoding="bins", genes=listed, **settings)

    return run


def test_files_with_different_genes_are_aligned(prepare, bins, tmp_path, caplog):
    (folder := tmp_path / "many").mkdir()
    save.h5ad(folder / "a.h5ad", COUNTS.iloc[:30, :30])
    save.table(folder / "b.csv", COUNTS.iloc[30:, :9:-1].T)
    with caplog.at_level(logging.INFO):
        found = prepare(folder, encoding="bins")
    whole = COUNTS.copy()
    whole.iloc[:30, 30:] = whole.iloc[30:, :10] = 0
    assert found["tokens"] == bins(whole, sorted(GENES))["tokens"]
    assert "b.csv holds counts. It has 30 of the vocabulary's 40 genes" in caplog.text


def test_ensembl_ids_match_whatever_their_version_and_column(bins):
    ids, expected = save.ensembl_ids(COUNTS), bins(COUNTS)["tokens"]
    versioned = [f"{gene}.{version}" for version, gene in enumerate(ids, 1)]
    assert bins(COUNTS.set_axis(versioned, axis=1), ids)["tokens"] == expected
    assert bins(COUNTS, versioned, var={"gene_ids": ids})["tokens"] == expected
    assert bins(COUNTS.set_axis(ids, axis=1), var={"feature_name": GENES})["tokens"] == expected
    assert bins(COUNTS, None, var={"gene_ids": versioned}, gene_key="ensembl").genes == ids
    assert bins(COUNTS, ids, var={"mine": ids}, gene_key="mine")["tokens"] == expected
    with pytest.raises(InputError, match=r"no gene names for data\.gene_key=ensembl"):
        bins(COUNTS, None, gene_key="ensembl")


def test_files_are_matched_by_id_when_one_lacks_symbols(prepare, tmp_path):
    ids = save.ensembl_ids(COUNTS)
    paths = [
        save.tenx_h5(tmp_path / "a.h5", COUNTS, 3),
        save.h5ad(tmp_path / "b.h5ad", COUNTS.set_axis(ids, axis=1)),
    ]
    found = prepare(paths)
    assert found.genes == ids
    assert found["tokens"][:60] == found["tokens"][60:]


@pytest.mark.parametrize("logged", [False, True])
@pytest.mark.parametrize(
    ("name", "copy"), [("G1", "G1"), ("G1", "G1-1"), ("ENSG00000182378", "ENSG00000182378.5_PAR_Y")]
)
def test_duplicate_genes_are_summed_as_counts(bins, caplog, name, copy, logged):
    whole = COUNTS.rename(columns={"G1": name})
    parted = whole.copy()
    parted[name] = whole[name] // 2
    parted.insert(40, copy, whole[name] - whole[name] // 2, allow_duplicates=True)
    if logged:
        parted = np.log1p(parted.div(parted.sum(axis=1), axis=0) * 1e4)
    assert bins(parted, None)["tokens"] == bins(whole, None)["tokens"]
    assert f"1 genes repeat an earlier one and were added to it, such as '{copy}'" in caplog.text


def test_names_that_r_respelled_still_match(bins, prepare, tmp_path):
    respelled = COUNTS.rename(columns=lambda gene: gene.replace("-", "."))
    assert bins(respelled)["tokens"] == bins(COUNTS)["tokens"]
    both = [save.h5ad(tmp_path / "r.h5ad", respelled), tmp_path / "m.h5ad"]
    assert prepare(both).genes == sorted(GENES)


def test_dates_are_counted_and_never_repaired_or_merged(bins, caplog):
    names = {"G1": "1-Mar", "G2": "1-Mar", "G3": "2-Sep", "G4": "44806", "G5": "sep-1"}
    found = bins(COUNTS.rename(columns=names), None)
    assert set(found.genes) == set(GENES) - set(names) | {"sep-1"}
    assert found.dataset.skipped["genes of a file whose names became dates"] == 4
    assert "4 gene names look like a spreadsheet's dates" in caplog.text


def test_ncbi_ids_are_names(bins):
    ids = [str(40000 + number) for number in range(40)]
    assert bins(COUNTS.set_axis(ids, axis=1), ids)["tokens"] == bins(COUNTS)["tokens"]


def test_no_overlap_shows_examples_of_both(bins, prepare, tmp_path):
    with pytest.raises(InputError, match=r"only 0 of its 40.*'nan', 'NA'.*'ENSG00000000000'"):
        bins(COUNTS, save.ensembl_ids(COUNTS))
    mouse = save.h5ad(tmp_path / "mouse.h5ad", COUNTS.iloc[:, 7:].rename(columns=str.lower))
    with pytest.raises(InputError, match=r"mouse\.h5ad.*'g\d+'.*33 differ only in letter case"):
        prepare([tmp_path / "m.h5ad", mouse])


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffG2\r\nG1\r\n\r\nNA\r\n",
        "# panel\ngene_name\nG2\nG1\nNA",
        '"","x"\n"1","G2"\n"2","G1"\n"3","NA"\n',
        ",0\n0,G2\n1,G1\n2,NA\n",
        "0\tG2\n1\tG1\n2\tNA\n",
        "Gene symbol;note\nG2;a\nG1;b\nNA;c\n",
    ],
)
def test_gene_lists_as_people_save_them(prepare, tmp_path, content):
    (tmp_path / "genes.txt").write_text(content)
    save.h5ad(tmp_path / "m.h5ad", COUNTS)
    assert prepare(tmp_path, genes=tmp_path / "genes.txt").genes == ["G2", "G1", "NA"]


def test_a_matrix_can_give_the_vocabulary(prepare, tmp_path):
    path = save.h5ad(tmp_path / "m.h5ad", COUNTS)
    assert prepare(path, genes=path).genes == GENES


def test_a_gene_listed_twice_is_refused(bins):
    with pytest.raises(InputError, match=r"genes\.txt, line 3: 'G1' repeats line 1"):
        bins(COUNTS, ["G1", "G2", "G1"])


def test_gene_vectors_follow_the_vocabulary(bins, tmp_path, caplog):
    vectors = np.random.default_rng(0).normal(size=(40, 6)).astype("float32")
    np.save(tmp_path / "v.npy", vectors)
    lines = [" ".join([gene, *map(str, row)]) for gene, row in zip(GENES, vectors, strict=True)]
    (tmp_path / "v.vec").write_text("\n".join(["39 6", *lines[:0:-1]]))
    array, text = (
        bins(COUNTS, gene_vectors=tmp_path / name).dataset.metadata["gene_vectors"]
        for name in ("v.npy", "v.vec")
    )
    assert (array == vectors).all()
    assert (text[1:] == vectors[1:]).all()
    assert text[0].any()
    assert "no vector for 1 of 40 genes" in caplog.text
    with pytest.raises(InputError, match=r"shape \(40, 6\).*each of the 39 genes"):
        bins(COUNTS, GENES[1:], gene_vectors=tmp_path / "v.npy")


@pytest.mark.parametrize(
    ("first", "second", "outcome"),
    [
        ("1,200", "0,5", [1.2, 0.5]),
        ("1.200", "0.5", [1.2, 0.5]),
        ("1.200", "0", [1.2, 0]),
        ("-1.200", "0.000", [-1.2, 0]),
        ("1,200", "0.5", "'1,200' may hold a decimal comma or a thousands"),
        ("-1,200", "7", "'-1,200' may hold a decimal comma or a thousands"),
        ("1.200", "7", "'1.200' may hold a decimal point or a thousands"),
        ("1.200", "0,5", "'1.200' has a point, but other numbers have decimal commas"),
    ],
)
def test_other_numbers_settle_what_a_separator_means(tmp_path, first, second, outcome):
    (path := tmp_path / "v.tsv").write_text(f"TP53\t{first}\t0\nCD4\t{second}\t0\n")
    if isinstance(outcome, str):
        with pytest.raises(InputError, match=rf"v\.tsv, line 1: {outcome}"):
            gene_vectors(path, ["TP53", "CD4"])
    else:
        assert [row[0] for row in gene_vectors(path, ["TP53", "CD4"])] == pytest.approx(outcome)


def test_a_bad_first_vector_is_not_taken_for_a_header(tmp_path):
    (path := tmp_path / "v.vec").write_text("TP53 n/a 0.5 2\nCD4 3 0.5 2\n")
    with pytest.raises(InputError, match=r"v\.vec, line 1: expected a gene and its numbers"):
        gene_vectors(path, ["TP53", "CD4"])
    path.write_text("2 3\n2 1 0.5 2\n920 3 0.5 2\n")
    assert gene_vectors(path, ["2", "920"]) == [[1, 0.5, 2], [3, 0.5, 2]]


def test_a_title_taken_for_a_gene_is_named(bins, caplog):
    bins(COUNTS, [*GENES, "ABSENT"])
    assert "begins with" not in caplog.text
    bins(COUNTS, ["Panel", *GENES])
    assert "genes.txt begins with 'Panel', which no file of cells has" in caplog.text


def test_reused_blocks_bring_no_warning_of_a_title(tmp_path, caplog):
    settings = {
        "cluster.address": "none",
        "run.storage": tmp_path / "storage",
        "data.path": save.h5ad(tmp_path / "m.h5ad", COUNTS),
        "data.genes": save.gene_list(tmp_path / "genes.txt", GENES),
        "data.min_genes": 1,
        "data.obs": [],
    }
    with caplog.at_level(logging.INFO, "orchestra"):
        for _ in range(2):
            orchestra.prepare("demo-expression", settings)
    assert "The blocks are ready" in caplog.text
    assert "begins with" not in caplog.text


def test_real_overlap_with_the_scbert_panel(prepare, caplog):
    panel = shared_file("data/expression/scbert_gene_order.txt")
    with caplog.at_level(logging.INFO):
        found = prepare(
            panel.with_name("pbmc68k_reduced_counts.h5ad"), encoding="bins", genes=panel
        )
    assert found.dataset.shapes["tokens"] == (16907,)
    assert "It has 687 of the vocabulary's 16,906 genes, and 78 others" in caplog.text
