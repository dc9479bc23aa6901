"""`Workload.encode`, beside the blocks that `prepare` wrote and the vectors of `embed`."""

from pathlib import Path

import anndata
import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch
from scipy import sparse

import orchestra
from orchestra import ConfigError, InputError
from tests.audio import sounds
from tests.finetune.helpers import predictions, probabilities
from tests.finetune.test_models import labelled_input
from tests.genome.helpers import dna, parse
from tests.results.small_runs import MODELS, column, embedded, fasta, vectors

ENCODING = [name for name in MODELS if name != "pepper"]


def in_memory(path):
    """The items of an input by name, and how to encode some of them."""
    if path.suffix == ".fa":
        return parse(path), lambda workload, items: workload.encode(items)
    if path.suffix == ".h5ad":
        cells = anndata.read_h5ad(path)
        names = {name: name for name in cells.obs_names}
        return names, lambda workload, items: workload.encode(cells[items])
    files = {file.stem: soundfile.read(file) for file in sorted(path.rglob("*.wav"))}
    (rate,) = {rate for _, rate in files.values()}
    samples = {name: one for name, (one, _) in files.items()}
    return samples, lambda workload, items: workload.encode(items, sample_rate=rate)


def block_rows(run):
    files = sorted(Path(run.path).parent.glob("blocks/*/*/*.arrow"))
    return [row for file in files for row in pa.ipc.open_file(file).read_all().to_pylist()]


@torch.no_grad()
def row_vectors(path, inputs):
    return orchestra.load_workload(path).embed(orchestra.load(path), inputs.batch).numpy()


@pytest.mark.parametrize("name", ["hyenadna", "apc", "wav2vec2", "bert", "bert-v2", "performer"])
def test_the_rows_are_those_of_the_blocks(small_run, name):
    run = small_run(name)
    workload, (items, encode) = orchestra.load_workload(run.path), in_memory(run.input)
    workload.config.data.item_seconds = 0.25  # For waveforms, the length of a block's row.
    rows = sorted(block_rows(run), key=lambda row: (row["name"], row["start"]))
    names = sorted(set(column(rows, "name")))
    inputs = encode(workload, [items[name.removesuffix(".wav")] for name in names])
    assert [names[number] for number in inputs.item_numbers] == column(rows, "name")
    assert inputs.batch.keys() == workload.dataset.shapes.keys()
    for key, values in inputs.batch.items():
        assert values.numpy().dtype == workload.dataset.dtypes[key]
        assert values.reshape(len(rows), -1).tolist() == [np.ravel(r[key]).tolist() for r in rows]
    assert workload.step(orchestra.load(run.path), inputs.batch)["loss"].arrays["count"] > 0


@pytest.mark.parametrize("name", ENCODING)
def test_the_model_takes_it_and_gives_the_vectors_of_embed(small_run, tmp_path, name):
    run = small_run(name)
    path, export = run.input, orchestra.export(run.path, tmp_path / "export").path
    if path.suffix == ".fa":
        path = fasta(tmp_path / "new.fa", [("a", "GAtNNcaRu"), ("b", dna(70, 1, "ACGTacgtN"))])
    elif path.is_dir():  # Resampled, and one of them mixed down.
        stereo = np.stack([sounds.speech(0.9), sounds.speech(0.9, 3)], 1)
        sounds.save(tmp_path / "new/a.wav", stereo, 22050)
        sounds.save(tmp_path / "new/b.wav", sounds.speech(0.2), 22050)
        path = tmp_path / "new"
    if name in ("hyenadna", "llama", "wav2vec2"):  # As a release.
        Path(export, "orchestra-export.json").unlink()
    items, encode = in_memory(path)
    inputs = encode(workload := orchestra.load_workload(export), list(items.values()))
    rows = embedded(export, path, tmp_path / "out.parquet", windows=True)
    np.testing.assert_allclose(row_vectors(export, inputs), vectors(rows), atol=1e-5)

    # The model's last states, from its arguments alone, are those that `embed` averages.
    model = orchestra.load(export)
    with torch.no_grad():
        expected, output = workload.embed_positions(model, inputs.batch), model(**inputs.to("cpu"))
        inner = getattr(model, "hidden_states", None) or getattr(model, "encode", None)
        states = inner(**inputs) if inner else getattr(output, "embedding", output)
    torch.testing.assert_close(states, expected.vectors, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["caduceus-ps", "wav2vec2", "bert"])
def test_a_tuned_model_gives_the_probabilities_of_predict(small_run, tune, tmp_path, name):
    path, labels = labelled_input(name, small_run(name), tmp_path)
    run = tune(path, labels, {"optim.lr": 0.05}, name)
    if name == "caduceus-ps":
        path = fasta(tmp_path / "new.fa", [("a", "GATNACA"), ("b", dna(20))])
    items, encode = in_memory(path := path / "a" if path.is_dir() else path)
    inputs = encode(orchestra.load_workload(run), list(items.values()))
    expected = probabilities(predictions(run, path, tmp_path / "out.parquet"))
    with torch.no_grad():
        found = orchestra.load(run)(**inputs.to("cpu")).softmax(-1)
    assert expected.std(0).min() > 1e-4
    np.testing.assert_allclose(found, expected, atol=1e-5)


def same(first, second):
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)


def test_sequences_come_in_any_usual_form(small_run):
    encode = orchestra.load_workload(small_run("llama").path).encode
    assert encode("GATn")["tokens"].tolist() == [[9, 7, 10, 11]]
    for form in b"GATN", ["ga\ntn "], np.array(["GAUN"]), iter(["GATN"]):
        assert same(encode(form), encode("GATn"))
    assert encode([dna(70), "A"]).item_numbers.tolist() == [0, 0, 0, 1]
    assert encode([dna(70), "A"], length=100)["tokens"].shape == (2, 70)


def test_waveforms_come_in_any_usual_form(small_run):
    encode, one = orchestra.load_workload(small_run("apc").path).encode, sounds.speech(0.3)
    pcm, both = (one * 32768).astype(np.int16), np.stack([one, one])
    forms = one.tolist(), [one], torch.tensor(one)[None], pcm, pcm.astype(np.int32) << 16
    for form in *forms, both.T, [both], [np.stack([one, -one])]:
        assert same(encode(form, 16000), encode(one, 16000))
    assert same(encode(both, 16000), encode([one, one], 16000))


def test_cells_come_in_any_usual_form_and_are_not_changed(small_run):
    run = small_run("bert")
    encode, cells = orchestra.load_workload(run.path).encode, anndata.read_h5ad(run.input)
    expected, counts = encode(cells), cells.X.toarray()
    assert same(encode(anndata.read_h5ad(run.input, backed="r")), expected)
    assert same(encode(cells[:, ::-1]), expected)
    for form in np.array, sparse.csc_matrix, sparse.csr_array:
        cells.X = form(counts.astype(float))
        assert same(encode(cells), expected)
        assert (sparse.csr_array(cells.X).toarray() == counts).all()
    cells.raw = cells.copy()
    cells.X = counts - counts.mean(0)
    with pytest.raises(InputError, match="layer=raw would serve"):
        encode(cells)
    assert same(encode(cells[:, :3], layer="raw"), expected)


@pytest.mark.parametrize(
    ("name", "items", "options", "message"),
    [
        ("llama", ["ACGT", ">a\nAC"], {}, "Sequence 1 has '>' at position 1"),
        ("llama", ["ACGT", ""], {}, "Sequence 1 has no bases"),
        ("llama", [float("nan")], {}, "Sequence 0 is a float"),
        ("llama", {"chr1": "ACGT"}, {}, "Give its values"),
        ("llama", [], {}, "no sequence"),
        ("apc", np.zeros(999), {}, "sample_rate=None"),
        ("apc", "a.wav", {"sample_rate": 16000}, "Waveform 0 is a str"),
        ("apc", [np.zeros(999), np.zeros(9)], {"sample_rate": 16000}, "Waveform 1.*shorter than"),
        ("wav2vec2", np.full(999, np.nan), {"sample_rate": 16000}, "NaN"),
        ("wav2vec2", np.arange(999), {"sample_rate": 16000}, "int64"),
        ("bert", np.ones((3, 40)), {}, "does not name its genes"),
        ("bert", anndata.AnnData(np.ones((3, 40))), {}, "the vocabulary"),
        ("bert", None, {"min_genes": 39}, "has .* of the model's genes.*lower min_genes"),
        ("bert", None, {"layer": "counts"}, "no matrix 'counts'"),
        ("bert", None, {"length": 5}, "takes no length"),
        ("pepper", [], {}, "Pileup does not say how"),
    ],
)
def test_what_cannot_be_encoded_is_refused(small_run, name, items, options, message):
    run = small_run(name)
    items = anndata.read_h5ad(run.input) if items is None else items
    with pytest.raises((ConfigError, InputError), match=message):
        orchestra.load_workload(run.path).encode(items, **options)


def test_a_contig_of_pyfaidx_is_one_sequence(small_run, tmp_path):
    from pyfaidx import Fasta

    (tmp_path / "g.fa").write_text(">c\nACGT\nGGCA\nTT\n")
    encode = orchestra.load_workload(small_run("llama").path).encode
    assert same(encode(Fasta(tmp_path / "g.fa")["c"]), encode("ACGTGGCATT"))
