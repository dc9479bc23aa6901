"""Releases, laid out here from the published names, and filled so that their logits are known."""

import json
import math
import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file

import orchestra
from orchestra import ConfigError, InputError
from tests.genome.helpers import IDS, MASK
from tests.genome.test_models import CADUCEUS_ANSWERS, COMPLEMENT, HYENADNA_ANSWERS, SEQUENCE

HYENA_CONFIG = {
    "model_type": "hyenadna",
    "auto_map": {"AutoConfig": "configuration_hyena.HyenaConfig"},
    "d_model": 8,
    "d_inner": 32,
    "n_layer": 2,
    "max_seq_len": 18,
    "filter_order": 8,
    "vocab_size": 12,
    "pad_token_id": 4,
    "tie_word_embeddings": False,
}
TABLE = "hyena.backbone.embeddings.word_embeddings.weight"


def filled(shapes):
    weights = {}
    for name, shape in shapes.items():
        index = torch.arange(math.prod(shape), dtype=torch.float64)
        is_norm = name.endswith("weight") and ("norm" in name or "ln_f" in name)
        wave = 0.4 * torch.sin(zlib.crc32(name.encode()) % 1000 + 0.37 * index**2)
        weights[name] = ((is_norm or name.endswith((".freq", ".D"))) + wave).float().view(shape)
    return weights


def with_bias(modules):
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in modules.items()}


def hyena_weights():
    network = "mixer.filter_fn.implicit_filter"
    layer = with_bias(
        {"norm1": (8,), "norm2": (8,), "mlp.fc1": (32, 8), "mlp.fc2": (8, 32)}
        | {"mixer.in_proj": (24, 8), "mixer.out_proj": (8, 8), "mixer.short_filter": (24, 1, 3)}
        | {f"{network}.0": (8, 5), f"{network}.2": (8, 8), f"{network}.4": (8, 8)}
    ) | {f"{network}.6.weight": (8, 8), f"{network}.1.freq": (1, 8), "mixer.filter_fn.bias": (8,)}
    shapes = {f"layers.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    shapes |= {"embeddings.word_embeddings.weight": (16, 8), **with_bias({"ln_f": (8,)})}
    weights = filled({f"hyena.backbone.{name}": shape for name, shape in shapes.items()})
    time = torch.arange(18.0)[None, :, None] / 17
    angles = 2 * math.pi * 17 / 18 * time * torch.tensor([1e-4, 1])
    tables = {
        "pos_emb.z": torch.cat([time, angles.cos(), -angles.sin()], -1),
        "pos_emb.t": time,
        "modulation.deltas": torch.linspace(1 / 1.5, 1 / 0.3, 8)[None, None] * math.log(0.01),
    }
    for i in (0, 1):
        weights |= {f"hyena.backbone.layers.{i}.mixer.filter_fn.{n}": t for n, t in tables.items()}
    return {**weights, "lm_head.weight": weights[TABLE]}


def caduceus_release(architecture, fused=True):
    ps = architecture == "caduceus-ps"
    mixer = "mixer.submodule" if ps else "mixer"
    direction = with_bias({"conv1d": (16, 1, 4), "dt_proj": (16, 1)})
    direction |= {"x_proj.weight": (9, 16), "A_log": (16, 4), "D": (16,)}
    layer = {f"{mixer}.mamba_{way}.{n}": s for way in ("fwd", "rev") for n, s in direction.items()}
    layer[f"{mixer}.mamba_fwd.in_proj.weight"] = (32, 8)
    layer |= {f"{mixer}.mamba_fwd.out_proj.weight": (8, 16), "norm.weight": (8,)}
    shapes = {f"layers.{i}.{name}": shape for i in range(3) for name, shape in layer.items()}
    shapes[f"embeddings.word_embeddings{'.embedding' * ps}.weight"] = (16, 8)
    shapes["norm_f.weight"] = (8,)
    weights = filled({f"caduceus.backbone.{name}": shape for name, shape in shapes.items()})
    if not fused:
        for name in [name for name in weights if "norm" in name]:
            weights[name.replace(".weight", ".submodule.weight")] = weights.pop(name)
    if ps:
        weights["caduceus.backbone.embeddings.word_embeddings.complement_map"] = COMPLEMENT
        weights["lm_head.complement_map"] = COMPLEMENT
    config = {"model_type": "caduceus", "d_model": 8, "n_layer": 3, "vocab_size": 16, "rcps": ps}
    config |= {"fused_add_norm": fused, "ssm_cfg": {"d_state": 4, "dt_rank": "auto"}}
    return config | {"complement_map": dict(enumerate(COMPLEMENT.tolist()))}, weights


@pytest.fixture
def release(tmp_path):
    def write(config, weights):
        directory = tmp_path / "release"
        directory.mkdir(exist_ok=True)
        (directory / "config.json").write_text(json.dumps(config))
        (directory / "configuration_hyena.py").write_text("raise SystemExit('imported')")
        copies = {name: tensor.clone() for name, tensor in weights.items()}
        save_file(copies, directory / "model.safetensors")
        return directory

    return write


def assert_known(model, tokens, answers):
    logits = model(tokens[None])[0, [2, 14], 7:11].flatten().tolist()
    assert logits == pytest.approx([float(one) for one in answers.split()[2:]], abs=2e-5)


def test_hyenadna_gives_the_known_answers_and_exports_the_same_tensors(release, tmp_path):
    weights = hyena_weights()
    path = release(HYENA_CONFIG, weights)
    assert_known(orchestra.load(path), SEQUENCE[:-1], HYENADNA_ANSWERS[0.05])
    orchestra.export(path, tmp_path / "again")
    for name in [name for name in weights if name.endswith(".1.freq")]:
        weights |= {name.replace(".1.freq", f".{i}.freq"): weights[name] for i in (3, 5)}
    torch.testing.assert_close(load_file(tmp_path / "again/model.safetensors"), weights)
    config = json.loads((tmp_path / "again/config.json").read_text())
    assert {key for key in HYENA_CONFIG if config.get(key) != HYENA_CONFIG[key]} == {"auto_map"}


@pytest.mark.parametrize(("architecture", "fused"), CADUCEUS_ANSWERS)
def test_caduceus_gives_the_known_answers_and_exports_the_same_tensors(
    release, tmp_path, architecture, fused
):
    config, weights = caduceus_release(architecture, fused)
    tokens = SEQUENCE.clone()
    tokens[[2, 7, 11]] = torch.tensor([MASK, MASK, IDS["C"]])
    path = release(config, weights)
    assert_known(orchestra.load(path), tokens, CADUCEUS_ANSWERS[architecture, fused])
    orchestra.export(path, tmp_path / "again")
    torch.testing.assert_close(load_file(tmp_path / "again/model.safetensors"), weights)


def test_shared_tensors_may_be_listed_twice_if_they_agree(release):
    config, weights = caduceus_release("caduceus-ps")
    expected = orchestra.load(release(config, weights))(SEQUENCE[None])
    table = "caduceus.backbone.embeddings.word_embeddings.embedding.weight"
    twice = {n.replace("fwd", "rev"): w for n, w in weights.items() if "fwd.in_proj" in n}
    twice["lm_head.lm_head.weight"] = weights[table]
    assert torch.equal(orchestra.load(release(config, weights | twice))(SEQUENCE[None]), expected)
    for name, tensor in twice.items():
        with pytest.raises(ConfigError, match=r"two different values|not their token table"):
            orchestra.load(release(config, {**weights, name: tensor + 1}))


def test_hyenadna_keeps_a_head_that_differs(release, train_genome):
    weights = hyena_weights()
    tied = orchestra.load(release(HYENA_CONFIG, weights))(SEQUENCE[None])
    path = release(HYENA_CONFIG, {**weights, "lm_head.weight": 2 * weights[TABLE]})
    assert torch.equal(orchestra.load(path)(SEQUENCE[None]), 2 * tied)
    with pytest.raises(ConfigError, match=r"Set model.tie_head=false"):
        train_genome({"run.init_from": path, "data.length": 16, "model.tie_head": True})


@pytest.mark.parametrize("architecture", ["hyenadna", "caduceus-ps"])
def test_a_run_starts_from_a_release_whatever_its_recipe_says(release, train_genome, architecture):
    is_hyena = architecture == "hyenadna"
    config, weights = (
        (HYENA_CONFIG, hyena_weights()) if is_hyena else caduceus_release(architecture)
    )
    path = release(config, weights)
    run = train_genome({"run.init_from": path, "data.length": 12, "optim.lr": 1e-30})
    assert torch.equal(orchestra.load(run)(SEQUENCE[None]), orchestra.load(path)(SEQUENCE[None]))


def test_half_precision_weights_load(release):
    weights = {name: tensor.bfloat16() for name, tensor in hyena_weights().items()}
    table = orchestra.load(release(HYENA_CONFIG, weights)).embeddings.word_embeddings.weight
    assert table.dtype == torch.float32
    assert torch.equal(table, weights[TABLE].float())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vocab_size": 8}, "config.json: vocab_size=8 shows that its tokens are not"),
        ({"complement_map": {"7": 8}}, "bases would be misread"),
        ({"rms_norm": False}, "config.json: rms_norm=False is not supported"),
        ({"ssm_cfg": {"expand": 4}}, "expand=4 is not supported"),
        ({"d_model": None}, "d_model is missing"),
        ({"n_layer": 4}, r"(?s)do not fit.*layers.3.norm.weight: only in the model"),
        ({"model_type": "gpt2"}, "'gpt2', which no built-in workload can read"),
        ({"model_type": "llama"}, "does not say that its tokens are"),
    ],
)
def test_a_release_that_would_be_misread_is_refused(release, change, message):
    config, weights = caduceus_release("caduceus-ph")
    with pytest.raises((ConfigError, InputError), match=message):
        orchestra.load(release(config | change, weights))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("pytorch_model.bin", b"\x80\x02", "a pickle, which can run code"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", b"\xf0\x10\0\0\0\0\0\0{", "cut short or damaged"),
        ("config.json", b"<html>", "is not JSON"),
    ],
)
def test_a_bad_download_gets_its_remedy(release, file, content, message):
    path = release(HYENA_CONFIG, {})
    (path / "model.safetensors").unlink()
    (path / file).write_bytes(content)
    with pytest.raises(InputError, match=message):
        orchestra.load(path)
