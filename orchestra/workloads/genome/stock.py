"""A genome model for `transformers`: its tokenizer, its class, and a tuned head."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import orchestra
from orchestra import Head, StockForm
from orchestra.workloads.genome.settings import TRANSFORMERS, GenomeModel
from orchestra.workloads.genome.tokens import LETTERS, LOGITS, UNK, VOCABULARY, A, T

_CODE = "modeling_genome"
_INPUTS = """\
tokenizer = transformers.AutoTokenizer.from_pretrained(path{trust})
inputs = tokenizer(["GATTACAGATTACA", "ttagggNttaggg"], padding=True, return_tensors="pt")"""


def stock_form(model: GenomeModel, head: Head | None) -> StockForm | None:
    files, is_stock = _tokenizer(), model.architecture in TRANSFORMERS
    inputs = _INPUTS.format(trust="" if is_stock else ", trust_remote_code=True")
    if head:
        if not (found := is_stock and _stock_head(model, head)):
            return None
        task, weights = found
        name = f"{'Llama' if model.is_causal else 'EuroBert'}For{task}"
        config = {"architectures": [name], "classifier_pooling": "mean"}
        return StockForm(f"AutoModelFor{task}", inputs, files=files, config=config, weights=weights)
    task = "CausalLM" if model.is_causal else "MaskedLM"
    if is_stock:
        others = [token for token in range(LOGITS) if not A <= token <= T]
        files |= {"generation_config.json": {"suppress_tokens": others}} if model.is_causal else {}
        return StockForm(f"AutoModelFor{task}", inputs, files=files)
    name = f"{_CODE}.{'HyenaDNA' if model.is_causal else 'Caduceus'}"
    classes = {"AutoConfig": f"{name}Config", f"AutoModelFor{task}": f"{name}For{task}"}
    code = {f"{_CODE}.py": (Path(__file__).parent / f"shipped/{_CODE}.py").read_text("utf-8")}
    return StockForm(
        f"AutoModelFor{task}", inputs, files=files, config={"auto_map": classes}, code=code
    )


def _stock_head(model: GenomeModel, head: Head) -> tuple[str, dict[str, Any]] | None:
    """Llama's own classifier of sequences reads only the last position."""
    import torch

    outputs, width = head.weight.shape
    if head.kind == "positions":
        name = "score" if model.is_causal else "classifier"
        return "TokenClassification", {f"{name}.weight": head.weight, f"{name}.bias": head.bias}
    if head.kind != "mean" or model.is_causal or 2 * outputs > width:
        return None
    # EuroBERT's has a GELU between two layers, and GELU(x) - GELU(-x) is x.
    signs = torch.zeros(outputs, width)
    signs[:, : 2 * outputs] = torch.cat([torch.eye(outputs), -torch.eye(outputs)], dim=1)
    return "SequenceClassification", {
        "dense.weight": signs.T @ head.weight,
        "dense.bias": signs.T @ head.bias,
        "classifier.weight": signs,
        "classifier.bias": torch.zeros(outputs),
    }


def _tokenizer() -> dict[str, Any]:
    """It reads letters as the FASTA reader does."""
    changes = {r"\s": ""}
    for token in sorted(set(LETTERS.values()) - {UNK}):
        letters = "".join(chr(byte) for byte, own in LETTERS.items() if own == token)
        changes[f"[{letters}]"] = VOCABULARY[token]
    steps = [{"type": "Replace", "pattern": {"Regex": a}, "content": b} for a, b in changes.items()]
    each = {"type": "Split", "pattern": {"Regex": "."}, "behavior": "Isolated", "invert": False}
    return orchestra.tokenizer_files(
        VOCABULARY,
        {"pad_token": "[PAD]", "mask_token": "[MASK]", "unk_token": "[UNK]"},
        normalizer={"type": "Sequence", "normalizers": steps},
        pre_tokenizer=each,
        decoder={"type": "Fuse"},
    )
