"""`hf://OWNER/NAME[/FOLDER][@REVISION]`: a model on the Hugging Face hub, through its cache."""

import logging
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from orchestra.blocks.fingerprint import digest
from orchestra.errors import ConfigError, InputError, masked
from orchestra.storage import Location
from orchestra.training.exported import CONFIG, EXPORT_RECORD, weight_files

log = logging.getLogger(__name__)
_PART = r"\w[\w.-]*"
_ADDRESS = re.compile(rf"hf://({_PART}/{_PART})((?:/{_PART})*)/?(?:@([\w./-]+))?", re.IGNORECASE)
_WANTED = (
    CONFIG,
    EXPORT_RECORD,
    "metadata.safetensors",
    "model.safetensors",
    "model-*-of-*.safetensors",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer_config.json",
    "vocab.json",
)
_DICTIONARIES = "*_dict*_gc*.pkl"
"""Geneformer keeps these apart from its models' folders."""


@dataclass(frozen=True)
class Model:
    """Where a run, an export or a release is."""

    directory: Location
    revision: str = ""
    """For one from the hub, its address with the commit that was fetched."""

    def __str__(self) -> str:
        return self.revision or str(self.directory)


def find_model(path: str | os.PathLike[str]) -> Model:
    text = os.fspath(path)
    return _fetched(text) if text.lower().startswith("hf://") else Model(Location.of(text))


def shared_weights(model: Model, root: Location) -> Location:
    """A copy under `root` of what came from the hub, since no other node sees this one's cache."""
    copy = root / f"release-{digest(model.revision)}"
    if not (copy / CONFIG).exists():
        own = [model.directory / name for name in (EXPORT_RECORD, CONFIG)]
        for file in weight_files(model.directory) + [one for one in own if one.exists()]:
            (copy / file.name).copy_from(file.local())
    return copy


@cache
def _fetched(address: str) -> Model:
    """Once in a process, so that a command keeps to one commit."""
    if not (parts := _ADDRESS.fullmatch(address)):
        raise ConfigError(
            f"{masked(address)} does not name a model on the Hugging Face hub. Write "
            "hf://OWNER/NAME, with /FOLDER and @REVISION if it needs them."
        )
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    repository, folder, revision = parts.groups()
    patterns = [*(f"{folder}/{name}"[1:] for name in _WANTED), _DICTIONARIES]
    try:
        snapshot = Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except (OSError, HFValidationError) as error:
        said = next(filter(None, str(error).splitlines()), type(error).__name__)
        raise InputError(
            f"Cannot fetch {address}. {said.rstrip('.')}. Check the name and the network; a "
            "private or gated model needs `hf auth login` or HF_TOKEN."
        ) from None
    directory = Location.of(f"{snapshot}{folder}")
    if not (directory / CONFIG).exists():
        raise InputError(f"{address} has no {CONFIG}. Name a model, or the folder that holds one.")
    if not any(file.name.startswith("model") for file in directory.children()):
        raise InputError(
            f"{address} has no model.safetensors, and a pickle, which can run code, is never "
            "opened. Name a revision that has one; or, if you trust the model, load it in "
            "transformers and write it with save_pretrained."
        )
    model = Model(directory, f"hf://{repository}{folder}@{snapshot.name}")
    log.info("Using %s", model)
    return model
