"""A Geneformer release's genes, medians and aliases. Nothing in their pickles is run."""

import io
import pickle
import re
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from orchestra import InputError
from orchestra.workloads.expression.tokens import SPECIAL_TOKENS

_CORPORA = ("gc104M", "gc95M", "gc30M")
_FOLDERS = [
    ".",
    *(f"{up}/geneformer{sub}" for up, sub in product((".", ".."), ("", "/gene_dictionaries_30m"))),
]
Read = Callable[[str], bytes | None]


class _Type:
    """Stands in for `numpy.dtype`."""

    def __init__(self, code: str, *_: object) -> None:
        self.code, self.order = code, "<"

    def __setstate__(self, state: Any) -> None:
        self.order = state[1]


def _scalar(kind: _Type, content: bytes) -> Any:
    if not re.fullmatch(r"[<>|=][iuf][1248]", code := kind.order + kind.code):
        raise pickle.UnpicklingError(f"it holds a value of the type {code!r:.40}")
    return np.frombuffer(content, code).item()


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("numpy", "dtype"):
            return _Type
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "scalar":
            return lambda kind, content: _scalar(kind, content)  # A pickle may alter what it gets.
        raise pickle.UnpicklingError(f"it asks for {f'{module}.{name}'!r:.100}, which is not run")


def read_dictionary(content: bytes, name: str) -> dict[str, Any]:
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    try:
        found = _Reader(io.BytesIO(content)).load()
        return {key: value for key, value in found.items() if isinstance(key, str)}
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(
            f"{name} is not a plain dictionary: {error}. Download the release's own again."
        ) from None


def release_metadata(size: int, read: Read) -> dict[str, Any]:
    """From the dictionaries that have `size` tokens. Others would silently mean other genes."""
    misfits = ""
    for folder, corpus in product(_FOLDERS, _CORPORA):
        pattern = f"{folder}/{{}}_{corpus}.pkl"
        if content := read(name := pattern.format("token_dictionary")):
            if len(tokens := read_dictionary(content, name)) == size:
                return _metadata(tokens, pattern, read)
            misfits += f" {name} has {len(tokens):,}."
    raise InputError(
        f"it needs Geneformer's dictionary of its {size:,} tokens, to say which gene each is."
        f"{misfits} Put its token_dictionary and gene_median_dictionary files beside it, or "
        "give hf://ctheodoris/Geneformer/FOLDER."
    )


def _metadata(tokens: dict[str, Any], pattern: str, read: Read) -> dict[str, Any]:
    def dictionary(kind: str) -> dict[str, Any]:
        content = read(name := pattern.format(kind))
        return read_dictionary(content, name) if content else {}

    by_number = {number: name for name, number in tokens.items() if type(number) is int}
    names = [by_number.get(number, "") for number in range(len(tokens))]
    first = len(SPECIAL_TOKENS) if SPECIAL_TOKENS[-1] in tokens else 2
    if names[:first] != list(SPECIAL_TOKENS[:first]) or not all(names):
        raise InputError(
            f"{pattern.format('token_dictionary')} does not number its tokens from 0, with "
            f"{' '.join(SPECIAL_TOKENS[:first])} first. Use the release's own."
        )
    genes, medians = names[first:], dictionary("gene_median_dictionary")
    for gene in genes:
        if not (isinstance(median := medians.get(gene), float | int) and 0 < median < np.inf):
            raise InputError(
                f"{pattern.format('gene_median_dictionary')} is missing, or has no median for "
                f"{gene!r:.40}. Download the release's own."
            )
    places = {gene: place for place, gene in enumerate(genes)}
    named = dictionary("ensembl_mapping_dict") | dictionary("gene_name_id_dict")
    aliases = {
        alias: places[gene]
        for alias, gene in named.items()
        if isinstance(gene, str) and gene in places and alias not in places and "\n" not in alias
    }
    return {
        "encoding": "ranks",
        "genes": genes,
        "medians": np.array([medians[gene] for gene in genes], np.float64),
        **({"end_tokens": True} if first > 2 else {}),
        # As arrays, which are not written out in JSON.
        "alias_names": np.frombuffer("\n".join(aliases).encode(), np.uint8),
        "alias_genes": np.array(list(aliases.values()), np.int32),
    }
