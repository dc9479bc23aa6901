"""What each built-in workload takes for an item, and what its vector is."""

import pickle

import anndata
import numpy as np
import pandas as pd
import pytest
import torch

import orchestra
from orchestra.inference.load import open_saved
from orchestra.workloads.genome import items as genome_items
from orchestra.workloads.genome import rows as genome_rows
from orchestra.workloads.genome.embedding import word_frequencies
from orchestra.workloads.genome.tokens import LETTERS
from tests.audio import sounds
from tests.expression import matrices
from tests.pileup.simulate import write_region
from tests.results.small_runs import HERE, bases, cells, column, embedded, fasta, vectors
from tests.support import journal


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.parquet"


def tokens(sequence):
    return torch.tensor([[LETTERS[ord(letter)] for letter in sequence]])


@pytest.mark.parametrize("piece_rows", [2, 1000])
def test_a_sequence_is_the_mean_over_its_bases(small_run, tmp_path, out, monkeypatch, piece_rows):
    run, long = small_run("hyenadna"), bases(64) + "N" * 32 + bases(45)
    monkeypatch.setattr(genome_rows, "PIECE_ROWS", piece_rows)
    records = [("void", ""), ("z", long), ("gap", "N" * 70), ("z", "ACG"), ("last", "")]
    rows = embedded(run, fasta(tmp_path / "new.fa", records), out)
    assert column(rows, "file", "name", "start", "end", "reason") == [
        ("new.fa", "void", 0, 0, genome_items.EMPTY),
        ("new.fa", "z", 0, 141, None),
        ("new.fa", "gap", 0, 70, genome_items.UNKNOWN),
        ("new.fa", "z", 0, 3, None),
        ("new.fa", "last", 0, 0, genome_items.EMPTY),
    ]
    assert [row["embedding"] is None for row in rows] == [True, False, True, False, True]
    model = orchestra.load(run.path)
    states = [model.hidden_states(tokens(long[at : at + 32]))[0] for at in (0, 32, 96, 128)]
    np.testing.assert_allclose(rows[1]["embedding"], torch.cat(states).mean(0).detach(), atol=1e-5)
    windows = embedded(run, tmp_path / "new.fa", out, windows=True)[1:6]
    assert column(windows, "start", "end") == [(at, min(at + 32, 141)) for at in range(0, 141, 32)]
    assert column(windows, "reason") == [None, None, genome_items.UNKNOWN, None, None]


def test_caduceus_ps_gives_both_strands_one_embedding(small_run, tmp_path, out):
    forward = bases(20) + "N" + bases(6)
    reverse = forward[::-1].translate(str.maketrans("ACGT", "TGCA"))
    path = fasta(tmp_path / "new.fa", enumerate([forward, reverse, forward[::-1]]))
    given, other, backwards = vectors(embedded(small_run("caduceus-ps"), path, out))
    np.testing.assert_allclose(given, other, atol=1e-5)
    assert not np.allclose(given, backwards, atol=1e-3)


def test_intervals_are_items_in_the_order_of_their_file(small_run, tmp_path, out):
    run, sequence = small_run("hyenadna"), bases(200)
    path = fasta(tmp_path / "new.fa", [("a", bases(50)), ("b", sequence)])
    bed = tmp_path / "peaks.bed"
    bed.write_text("b\t100\t170\tp1\nx\t0\t5\tp2\na\t3\t9\tp3\na\t40\t51\tp4\nb\t90\t110\tp5\n")
    rows = embedded(run, path, out, {"data.intervals": bed})
    assert column(rows, "name", "start", "end", "reason") == [
        ("b", 100, 170, None),
        ("x", 0, 5, genome_items.ABSENT),
        ("a", 3, 9, None),
        ("a", 40, 51, genome_items.PAST_END),
        ("b", 90, 110, None),
    ]
    cut = fasta(tmp_path / "cut.fa", enumerate([sequence[100:170], sequence[90:110]]))
    np.testing.assert_allclose(vectors(rows[::4]), vectors(embedded(run, cut, out)), atol=1e-5)


def test_files_of_one_name_are_told_apart(small_run, tmp_path, out):
    names = ["two/genome.fa", "other/x.fa", "one/genome.fa"]
    paths = [fasta(tmp_path / name, [("chr1", bases(9))]) for name in names]
    rows = embedded(small_run("hyenadna"), paths, out)
    assert column(rows, "file") == ["two/genome.fa", "x.fa", "one/genome.fa"]


def test_word_frequencies_leave_out_unknown_bases():
    (shares,) = word_frequencies(tokens("AAAAACNTTTT"))
    assert {int(n): float(shares[n]) for n in shares.nonzero()} == {0: 0.5, 64: 0.25, 255: 0.25}


def test_recordings_keep_the_order_of_their_list(small_run, tmp_path, out):
    run = small_run("apc")
    sounds.save(tmp_path / "a.wav", sounds.speech(1.0))
    sounds.save(tmp_path / "b.wav", sounds.speech(0.3, 2))
    sounds.save(tmp_path / "bad.wav", b"not audio")
    sounds.save(tmp_path / "short.wav", sounds.speech(0.01))
    (tmp_path / "wav.scp").write_text(
        "".join(f"{name} {name}.wav\n" for name in ("a", "b", "bad", "gone", "short"))
    )
    segments = ["a 0.5 1", "gone 0 1", "b 0 0.3", "bad 0 1", "a 0 0.5", "short 0 0.01", "a 0.5 1"]
    (tmp_path / "segments").write_text("".join(f"u{n} {s}\n" for n, s in enumerate(segments)))
    rows = embedded(run, tmp_path / "wav.scp", out)
    assert column(rows, "name", "file", "start", "reason") == [
        ("u0", "a.wav", 0.5, None),
        ("u1", "gone.wav", 0, "missing recordings"),
        ("u2", "b.wav", 0, None),
        ("u3", "bad.wav", 0, "unreadable recordings"),
        ("u4", "a.wav", 0, None),
        ("u5", "short.wav", 0, "recordings shorter than a frame"),
        ("u6", "a.wav", 0.5, None),
    ]
    # Alone, so the run's own normalisation must have been used both times.
    late = sounds.save(tmp_path / "late.wav", sounds.speech(1.0)[8000:])
    alone = vectors(embedded(run, late, out))
    np.testing.assert_allclose(vectors(rows[::6]), alone.repeat(2, 0), atol=1e-5)
    windows = embedded(run, late, out, windows=True)
    assert column(windows, "start") == pytest.approx([0, 0.2, 0.4])
    np.testing.assert_allclose(np.average(vectors(windows), 0, [20, 20, 8]), alone[0], atol=1e-5)


@pytest.mark.parametrize("name", ["bert", "performer"])
def test_cells_are_read_with_the_runs_genes(small_run, name, tmp_path, out):
    run = small_run(name)
    whole = embedded(run, run.input, out)
    assert column(whole, "name") == list(cells().index)
    shuffled = cells().iloc[[9, 3, 30], ::-1]
    for path in (
        matrices.h5ad(tmp_path / "some.h5ad", shuffled),
        matrices.table(tmp_path / "some.csv", shuffled.T),
    ):
        found = vectors(embedded(run, path, out))
        np.testing.assert_allclose(found, vectors(whole)[[9, 3, 30]], atol=1e-5)


def test_every_empty_droplet_keeps_its_row(small_run, tmp_path, out):
    run, full = small_run("bert"), {0: 7, 1: 8, 4100: 9, 39_998: 10}
    counts = np.zeros((40_000, 40), np.int32)
    counts[list(full)] = cells().iloc[list(full.values())]
    frame = pd.DataFrame(counts, [f"cell{n}" for n in range(len(counts))], cells().columns)
    rows = embedded(run, matrices.h5ad(tmp_path / "raw.h5ad", frame), out)
    assert column(rows, "name", "start") == [(name, n) for n, name in enumerate(frame.index)]
    assert [n for n, row in enumerate(rows) if not row["reason"]] == list(full)
    assert "data.min_genes" in rows[-1]["reason"]
    expected = vectors(embedded(run, run.input, out))[list(full.values())]
    np.testing.assert_allclose(vectors(rows[n] for n in full), expected, atol=1e-5)


def test_an_h5ad_input_is_copied_with_its_embeddings(small_run, tmp_path, out):
    run, frame = small_run("bert"), cells()
    frame.iloc[5] = 0
    parts = {"obs": {"kind": list("ab") * 30}, "obsm": {"X_pca": np.ones((60, 2))}}
    path = matrices.h5ad(tmp_path / "in.h5ad", frame, **parts)
    before, rows = path.read_bytes(), embedded(run, path, out)
    orchestra.embed(run.path, path, tmp_path / "first.h5ad", HERE)
    orchestra.embed(run.path, tmp_path / "first.h5ad", tmp_path / "second.h5ad", HERE)
    data = anndata.read_h5ad(tmp_path / "second.h5ad")
    assert (data.X.toarray() == frame.to_numpy()).all()
    assert list(data.obs) == ["kind", "orchestra_reason"]
    assert list(data.obs["orchestra_reason"]) == [row["reason"] or "" for row in rows]
    assert set(data.obsm) == {"X_pca", "X_orchestra"}
    expected = [row["embedding"] or [np.nan] * 8 for row in rows]
    np.testing.assert_allclose(data.obsm["X_orchestra"], expected, atol=1e-6)
    for taken, message in ((path, "would be overwritten"), (tmp_path / "first.h5ad", "exists")):
        with pytest.raises(orchestra.InputError, match=message):
            orchestra.embed(run.path, path, taken, HERE)
    assert path.read_bytes() == before


@pytest.mark.parametrize("count", [1, 2])
def test_other_inputs_give_an_h5ad_with_no_matrix(small_run, tmp_path, out, count):
    run, halves = small_run("bert"), (cells()[:30], cells()[30:])
    paths = [matrices.h5ad_06(tmp_path / f"{n}.h5ad", halves[n]) for n in range(count)]
    orchestra.embed(run.path, paths, tmp_path / "new.h5ad", HERE | {"data.obs": ["donor"]})
    data, rows = anndata.read_h5ad(tmp_path / "new.h5ad"), embedded(run, paths, out)
    assert list(zip(data.obs_names, data.obs["file"], strict=True)) == column(rows, "name", "file")
    assert set(data.obs["donor"]) == {"d"}
    np.testing.assert_allclose(data.obsm["X_orchestra"], vectors(rows), atol=1e-6)


def test_an_obs_column_called_file_does_not_hide_the_source(small_run, tmp_path):
    halves, obs = {"a.h5ad": cells()[:30], "b.h5ad": cells()[30:]}, {"file": ["lane"] * 30}
    paths = [matrices.h5ad(tmp_path / name, half, obs=obs) for name, half in halves.items()]
    settings = HERE | {"data.obs": ["file"]}
    orchestra.embed(small_run("bert").path, paths, tmp_path / "new.h5ad", settings)
    found = anndata.read_h5ad(tmp_path / "new.h5ad").obs
    assert list(found["file"]) == ["a.h5ad"] * 30 + ["b.h5ad"] * 30
    assert set(found["obs.file"]) == {"lane"}


def test_a_row_of_bins_has_a_token_for_each_gene_and_one_more(small_run):
    record = journal(small_run("performer").path, "metrics", split="train")[-1]
    assert record["tokens_per_s"] == pytest.approx((40 + 1) * record["rows_per_s"])


def test_candidates_need_no_label(small_run, tmp_path, out):
    for name, labelled in (("a", True), ("b", False)):
        write_region(tmp_path / f"{name}.hdf5", "chr7", 0, 4, labelled=labelled)
    rows = embedded(small_run("pepper"), tmp_path, out)
    assert column(rows, "name", "start") == [("chr7", n * 25_000) for n in range(4)] * 2
    assert [bool(row["genotype"]) for row in rows] == [True] * 4 + [False] * 4
    np.testing.assert_allclose(vectors(rows[:4]), vectors(rows[4:]), atol=1e-5)


@pytest.mark.parametrize("name", ["hyenadna", "apc", "bert", "pepper"])
def test_a_source_and_its_pieces_can_travel_to_other_nodes(small_run, name):
    workload = open_saved(small_run(name).path).workload
    source, metadata = workload.embedding_source([]), workload.dataset.metadata
    piece, *_ = source.pieces()
    far_source, far_piece = pickle.loads(pickle.dumps((source, piece)))
    near, far = (
        next(iter(s.read(p, metadata))) for s, p in ((source, piece), (far_source, far_piece))
    )
    np.testing.assert_equal(vars(far), vars(near))


def test_the_minus_strand_is_embedded_as_its_reverse_complement(small_run, tmp_path, out):
    run, sequence = small_run("hyenadna"), bases(200)
    (bed := tmp_path / "g.bed").write_text("c\t10\t85\tup\t0\t+\nc\t10\t85\tdown\t0\t-\n")
    rows = embedded(run, fasta(tmp_path / "g.fa", [("c", sequence)]), out, {"data.intervals": bed})
    assert column(rows, "start", "end", "interval", "strand") == [
        (10, 85, "up", "+"),
        (10, 85, "down", "-"),
    ]
    other = sequence[10:85][::-1].translate(str.maketrans("ACGT", "TGCA"))
    cut = fasta(tmp_path / "cut.fa", enumerate([sequence[10:85], other]))
    np.testing.assert_allclose(vectors(rows), vectors(embedded(run, cut, out)), atol=1e-5)


def test_cells_with_few_of_the_models_genes_are_refused(small_run, tmp_path, out, caplog):
    run, few = small_run("bert"), matrices.h5ad(tmp_path / "few.h5ad", cells().iloc[:, :3])
    with pytest.raises(orchestra.InputError, match=r"3 of the model's 40 genes.*min_gene_overlap"):
        embedded(run, few, out, {"data.min_genes": 1})
    assert len(embedded(run, few, out, {"data.min_genes": 1, "data.min_gene_overlap": 0})) == 60
    assert "only 3 of the model's 40 genes (7.5%)" in caplog.text
