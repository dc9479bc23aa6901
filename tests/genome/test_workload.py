"""The workload through the core: recipes, blocks and training."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import orchestra
from orchestra.blocks.loader import Reader
from orchestra.blocks.manifest import Manifest
from orchestra.runs.settings import configure
from orchestra.storage import Location
from orchestra.workloads.genome import rows
from tests.ddp import train_on_processes
from tests.genome.helpers import PAD, Result, dna, encode, fasta, parse, write
from tests.support import ROOT, run_cli, shared_file

E_COLI = ROOT / "orchestra/samples/genome/NC_008253.fna.gz"


def local(tmp_path, path, settings=None):
    place = {"run.storage": str(tmp_path / "storage"), "cluster.address": "none"}
    return {"data.path": str(path), **place, **(settings or {})}


def stored(prepared):
    """The blocks, as plain pyarrow reads them."""
    result = Result(skipped=prepared.dataset.skipped, totals=prepared.dataset.totals)
    for path in sorted(Path(prepared.path).glob("*/*.arrow")):
        table = pa.ipc.open_file(path).read_all()
        origin = [table[name].to_pylist() for name in ("file", "name", "start", "end")]
        columns = [
            map(bytes, np.reshape(table[name].combine_chunks().flatten(), (len(table), -1)))
            for name in ("tokens", "soft_mask")
        ]
        held = [path.parent.name == "valid"] * len(table)
        result.rows += zip(*origin, held, *columns, strict=True)
    return result


def test_every_row_of_every_block_is_the_fasta_at_its_origin(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "PIECE_ROWS", 3000)
    prepared = orchestra.prepare("demo", local(tmp_path, E_COLI))
    result = stored(prepared).check({E_COLI.name: parse(E_COLI)})
    ((_, start, end),) = result.stretches(True)
    assert end - start == round(0.04 * 4_938_920)
    assert [span[1:] for span in result.stretches(False)] == [(0, start), (end, 4_938_920)]


@pytest.mark.parametrize(("recipe", "length"), [("caduceus", 131_072), ("hyenadna", 1_048_576)])
def test_long_rows_prepare_and_load(tmp_path, recipe, length):
    contigs = {"long": dna(2 * length + 999, 1, "ACGTacgt"), "held": dna(length // 2, 2)}
    settings = {"data.length": length, "data.valid_contigs": "held", "train.batch_size": 1}
    path = write(tmp_path / "g.fa", contigs)
    prepared = orchestra.prepare(recipe, local(tmp_path, path, settings))
    stored(prepared).check({"g.fa": contigs})
    reader = Reader(Manifest.read(Location.of(prepared.path)), "train")
    tokens = reader.gather(np.arange(3))["tokens"]
    assert tokens.shape == (3, length)
    assert np.array_equal(tokens[tokens != PAD], encode(contigs["long"]))


@pytest.mark.parametrize("name", ["lambda_virus.fa.gz", "q.fa"])
def test_a_genome_shorter_than_a_batch_still_prepares(tmp_path, name):
    path = shared_file(f"data/genome/{name}")
    stored(orchestra.prepare("hyenadna", local(tmp_path, path))).check({name: parse(path)})


def test_blocks_that_the_disk_cannot_hold_are_never_begun(tmp_path, monkeypatch):
    def prepare(free):
        monkeypatch.setattr(Location, "free_bytes", lambda self: free)
        return orchestra.prepare("demo", local(tmp_path, E_COLI))

    with pytest.raises(orchestra.InputError, match="blocks need about"):
        prepare(6_000_000)
    assert not list(tmp_path.rglob("*.arrow"))
    size = sum(path.stat().st_size for path in Path(prepare(7_500_000).path).rglob("*.arrow"))
    assert 6_000_000 < size < 7_500_000


def test_what_a_user_should_know_is_reported(tmp_path, caplog):
    path = write(tmp_path / "g.fa", {"a": dna(9000), "copy": dna(9000), "b": dna(9000, 1)})
    bed = write(tmp_path / "g.bed", b"a 0 9000 train\nb 0 700 train\nb 600 9999 valid\n")
    orchestra.prepare("demo", local(tmp_path, path, {"data.intervals": bed}))
    assert "100 bases lie both in a training interval and in a held-out" in caplog.text
    assert "pass their contig's end: 1, such as b:600-9999" in caplog.text
    orchestra.prepare("demo", local(tmp_path, path, {"data.valid_contigs": ["copy"]}))
    assert "9,000 bases are not trained on, as a copy" in caplog.text
    with pytest.raises(orchestra.InputError, match="left to train on"):
        orchestra.prepare("demo", local(tmp_path, path, {"data.valid_contigs": "a,b,copy"}))
    with pytest.raises(orchestra.InputError, match="mostly N"):
        orchestra.prepare("demo", local(tmp_path, write(tmp_path / "n.fa", {"n": "N" * 9000})))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"name,sequence\n", "is not FASTA"),
        (b"@read\nACGT\n+\nIIII\n", "FASTQ"),
        (b">p\nMKLFEPQILFE\n", "protein"),
        (gzip.compress(fasta({"c": dna(9000)}))[:-9], "truncated"),
        (fasta({"c": dna(3000)}), "shorter than one batch: it gives 12 training rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_glance_refuses_bad_input(tmp_path, content, message):
    if content is not None:
        write(tmp_path / "g.fa", content)
    with pytest.raises(orchestra.InputError, match=rf"g\.fa.*{message}"):
        configure("demo", local(tmp_path, tmp_path / "g.fa")).check_input()


def test_a_glance_reads_only_the_start_of_a_large_file(tmp_path):
    large = fasta({"c": "ACGT" * (3 << 20)})
    configure("demo", local(tmp_path, write(tmp_path / "g.fa", large + b"???"))).check_input()
    path = write(tmp_path / "g.fa", b"@read\n" + large)
    done = run_cli("pretrain", "demo", settings={"data.path": path, "run.storage": tmp_path})
    assert done.returncode == 2
    assert "FASTQ" in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.rglob("ray.log"))


def test_the_package_imports_nothing_heavy():
    heavy = "{'torch', 'triton', 'pyfaidx', 'pyarrow'} & set(sys.modules)"
    script = f"import sys, orchestra.workloads.genome; assert not {heavy}"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("recipe", "parameters"),
    [("hyenadna", 436_096), ("caduceus", 1_934_592), ("caduceus-ph", 1_934_592)],
)
def test_a_published_recipe_trains_and_loads_without_its_input(tmp_path, recipe, parameters):
    path = write(tmp_path / "g.fa", {"c": dna(500)})
    settings = {"data.length": 32, "train.steps": 2, "train.batch_size": 2}
    run = orchestra.pretrain(recipe, local(tmp_path, path, settings))
    assert run.summary["parameters"] == parameters
    assert list(run.summary["valid"]["baselines"]) == ["markov_0", "markov_2", "markov_5"]
    Path(path).unlink()
    assert orchestra.load(run.path)(torch.tensor([[7, 8, 9]])).shape == (1, 3, 16)


def test_a_small_caduceus_beats_the_markov_chain_on_two_workers(tmp_path):
    settings = {
        "data.path": str(E_COLI),
        "data.length": 64,
        "model.width": 16,
        "model.layers": 1,
        "model.state_size": 4,
        "train.steps": 300,
        "train.batch_size": 32,
        "optim.lr": 0.01,
    }
    trial = train_on_processes("caduceus", settings, 2, tmp_path)
    first, second = (part.baselines["markov_2"] for part in trial.measured)
    chain = first + second
    assert chain.arrays["count"] == sum(p.metrics["loss"].arrays["count"] for p in trial.measured)
    assert 1.25 < trial.valid() < chain.compute() - 0.01


def test_files_of_one_name_are_told_apart(tmp_path):
    genomes = {"cat/genome.fa": {"chr1": dna(5000, 1)}, "dog/genome.fa": {"chr1": dna(4000, 2)}}
    for name, contigs in genomes.items():
        write(tmp_path / name, contigs)
    settings = local(tmp_path, "", {"data.path": [str(tmp_path / name) for name in genomes]})
    stored(orchestra.prepare("demo", settings)).check(genomes)
