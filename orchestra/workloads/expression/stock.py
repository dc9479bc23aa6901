"""BERT's tokenizer and medians, so that `transformers` alone can go from counts to logits."""

from collections.abc import Mapping
from typing import Any

import orchestra
from orchestra import StockForm
from orchestra.workloads.expression.tokens import SPECIAL_TOKENS, first_gene

_INPUTS = """\
import json

tokenizer = transformers.AutoTokenizer.from_pretrained(path)
with open(transformers.utils.cached_file(path, "gene_medians.json")) as file:
    medians = json.load(file)
counts = dict(zip(medians, [5, 0, 12, 1]))  # One cell's raw counts, by the genes' names.
seen = [gene for gene in medians if counts.get(gene)]
ranked = sorted(seen, key=lambda gene: -counts[gene] / medians[gene])
inputs = tokenizer(ranked, is_split_into_words=True, truncation=True, return_tensors="pt")"""


def stock_form(metadata: Mapping[str, Any], length: int) -> StockForm:
    genes, special = list(metadata["genes"]), SPECIAL_TOKENS[: first_gene(metadata)]
    has_spaces = any(gene.split() != [gene] for gene in genes)
    pipeline: dict[str, Any] = {
        "pre_tokenizer": None if has_spaces else {"type": "WhitespaceSplit"}
    }
    if ends := special[2:]:
        first, last = ({"SpecialToken": {"id": token, "type_id": 0}} for token in ends)
        a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        pipeline["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [first, a, last],
            "pair": [first, a, b, last],
            "special_tokens": {
                t: {"id": t, "ids": [special.index(t)], "tokens": [t]} for t in ends
            },
        }
    roles = {f"{token[1:-1]}_token": token for token in special}
    files = orchestra.tokenizer_files([*special, *genes], roles, **pipeline)
    files["tokenizer_config.json"]["model_max_length"] = length
    files["gene_medians.json"] = dict(zip(genes, metadata["medians"].tolist(), strict=True))
    return StockForm("AutoModelForMaskedLM", _INPUTS, files=files)
