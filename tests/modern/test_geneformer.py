import os
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import orchestra
from orchestra import Batch, Dataset
from orchestra.runs.settings import configure
from tests.expression import matrices
from tests.results.small_runs import HERE, embedded, vectors

COUNTS = matrices.random_counts(30, 40).add_prefix("S")
IDS = matrices.ensembl_ids(COUNTS)
MEDIANS = np.random.default_rng(0).uniform(1, 5, 40)
FEW = {"data.min_genes": 1}


def release(root, version, **changes):
    """Laid out as the published repository is, with its NumPy scalars and its stray tensor."""
    special = ["<pad>", "<mask>", "<cls>", "<eos>"][: 2 * version]
    names = [*special, *IDS[:36]]
    dictionaries = {
        "token_dictionary": {
            name: np.int16(n) if version == 1 else n for n, name in enumerate(names)
        },
        "gene_median_dictionary": dict(zip(IDS, MEDIANS, strict=True)),
        "ensembl_mapping_dict": {"OLD-NAME": IDS[0], **{one: one for one in IDS}},
        "gene_name_id_dict": dict(zip(COUNTS.columns, IDS, strict=True)),
    }
    folder = root / ("geneformer/gene_dictionaries_30m" if version == 1 else "geneformer")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in (dictionaries | changes).items():
        (folder / f"{name}_gc{30 if version == 1 else 104}M.pkl").write_bytes(pickle.dumps(content))
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 24,
    }
    config = transformers.BertConfig(
        vocab_size=len(names),
        hidden_act="relu",
        max_position_embeddings=20,
        initializer_range=0.3,
        **sizes,
    )
    model = transformers.BertForMaskedLM(config).eval()
    model.save_pretrained(path := root / f"Geneformer-V{version}")
    weights = safetensors.torch.load_file(path / "model.safetensors")
    weights["bert.embeddings.position_ids"] = torch.arange(20)[None]
    safetensors.torch.save_file(
        {n: one.clone() for n, one in weights.items()}, path / "model.safetensors"
    )
    return path, model


def states(model, counts, version):
    """By the published tokenizer's definition."""
    values = counts[:36] / counts.sum() * 1e4 / MEDIANS[:36]
    ranked = np.argsort(-values, kind="stable")[: np.count_nonzero(values)] + 2 * version
    tokens = [*ranked[:20]] if version == 1 else [2, *ranked[:18], 3]
    found = model.bert(torch.tensor([tokens])).last_hidden_state[0].detach()
    return (found if version == 1 else found[1:-1]).mean(0).numpy()


@pytest.mark.parametrize("version", [1, 2])
def test_a_release_reads_cells_by_its_own_genes_and_medians(version, tmp_path):
    release(tmp_path, 3 - version)
    path, model = release(tmp_path, version)
    expected = np.array([states(model, cell, version) for cell in COUNTS.to_numpy()])
    halves = COUNTS.assign(**{"OLD-NAME": COUNTS.iloc[:, 0] // 2})
    halves.iloc[:, 0] -= halves["OLD-NAME"]
    named = {"ids": COUNTS.set_axis(IDS, axis=1), "symbols": COUNTS, "aliases": halves}
    for name, frame in named.items():
        file = matrices.h5ad(tmp_path / f"{name}.h5ad", frame)
        found = vectors(embedded(path, file, tmp_path / f"{name}.parquet", FEW))
        assert found == pytest.approx(expected, abs=2e-5)

    settings = FEW | {"run.init_from": path, "data.path": file, "run.storage": tmp_path / "runs"}
    settings |= {"train.steps": 1, "train.batch_size": 4, "optim.lr": 1e-9}
    run = orchestra.pretrain("geneformer-v2", HERE | settings)
    export = orchestra.export(run, tmp_path / "export")
    found = vectors(embedded(export.path, file, tmp_path / "again.parquet"))
    assert found == pytest.approx(expected, abs=2e-5)


class Harmful:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_in_a_dictionary_runs(tmp_path):
    path, _ = release(tmp_path, 2, gene_median_dictionary={"a": Harmful(tmp_path / "ran")})
    with pytest.raises(orchestra.InputError, match=r"gene_median.*mkdir', which is not run"):
        orchestra.load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"token_dictionary": {"<pad>": 0}}, "its 40 tokens.* has 1"),
        ({"token_dictionary": dict.fromkeys(IDS, 1)}, "does not number its tokens"),
        ({"gene_median_dictionary": {}}, f"no median for '{IDS[0]}'"),
        ({"gene_median_dictionary": [np.zeros(2)]}, "not a plain dictionary"),
    ],
)
def test_dictionaries_that_do_not_fit_are_refused(changes, complaint, tmp_path):
    with pytest.raises(orchestra.InputError, match=complaint):
        orchestra.load(release(tmp_path, 2, **changes)[0])


@pytest.mark.parametrize(
    ("sizes", "count"),
    [
        ({}, 104_386_867),
        ({"width": 1152, "layers": 18, "heads": 18, "feed_forward_width": 4608}, 316_354_867),
    ],
)
def test_v2_has_the_published_sizes(sizes, count):
    workload = configure("geneformer-v2", {"model": sizes})
    with torch.device("meta"):
        model = workload.model(
            Dataset({"tokens": (4096,)}, metadata={"genes": range(20_271), "end_tokens": True})
        )
    assert sum(one.numel() for one in model.parameters()) == count


def test_the_end_tokens_are_never_masked_nor_drawn(small_run):
    workload = orchestra.load_workload(small_run("bert-v2").path)
    tokens = torch.tensor([[2, *range(4, 20), 3, 0]] * 500)
    masked = workload._objective.mask(
        Batch({"tokens": tokens, "length": torch.full((500,), 18)}, torch.arange(500))
    )
    assert masked.chosen.any(0).tolist() == [False, *[True] * 16, False]
    assert set(masked.inputs[:, 1:-1].unique().tolist()).isdisjoint({0, 2, 3})
