import json

import pytest

from orchestra.cli import main
from tests.formats.frozen import thaw


@pytest.fixture
def genome(tmp_path):
    return thaw("hyenadna", tmp_path / "theirs")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its exit status and its JSON."""

    def run(*words):
        capsys.readouterr()
        return main([*map(str, words), "--json"]), json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def commands(genome, tmp_path):
    """The words of every command that opens a run or an export."""
    labels, vcf = tmp_path / "labels.csv", tmp_path / "calls.vcf"
    items = tmp_path / "items.fa"
    items.write_text("".join(f">s{n}\n{('AC', 'GT')[n % 2] * (5 + n)}\n" for n in range(10)))
    labels.write_text("name,label\n" + "".join(f"s{n},{'ab'[n % 2]}\n" for n in range(10)))
    vcf.write_text("##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\ns0\t3\t.\tA\tG\n")
    here, storage = "cluster.address=none", f"run.storage={tmp_path / 'mine'}"
    more = [f"data.path={genome.input}", "data.length=32", "data.valid_fraction=0", "train.steps=1"]
    more += ["train.batch_size=2", here, storage]

    def of(path):
        words = {
            "evaluate": ["evaluate", path, f"data.path={items}", "data.length=8", here, storage],
            "embed": ["embed", path, items, tmp_path / "out.parquet", here, storage],
            "probe": ["probe", path, items, "--labels", labels, here, storage],
            "finetune": [
                "finetune",
                path,
                items,
                "--labels",
                labels,
                "train.steps=1",
                here,
                storage,
            ],
            "export": ["export", path, tmp_path / f"export-of-{path.name}"],
            "score": ["genome", "score", path, items, vcf, tmp_path / "out.tsv"],
            "init_from": ["pretrain", "demo", f"run.init_from={path}", *more],
        }
        if (path / "config.yaml").exists():
            words |= {"status": ["status", path], "report": ["report", path]}
            words["resume"] = ["pretrain", path / "config.yaml", f"run.storage={path.parent}"]
        return words

    return of
