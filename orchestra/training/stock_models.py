"""A user's model that is one of `transformers`' own, which its config can build again."""

import json
import sys
from typing import Any

import torch

STOCK_CONFIG = "transformers_config"
"""The key in a checkpoint's state."""


def stock_config(model: torch.nn.Module) -> dict[str, Any]:
    """Empty for any other model. It does not name the folder that the model came from."""
    library, kind = sys.modules.get("transformers"), type(model).__name__
    if not (library and isinstance(model, library.PreTrainedModel)):
        return {}
    config = json.loads(model.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    return {**config, "architectures": [kind], "dtype": str(model.dtype).removeprefix("torch.")}


def stock_model(config: dict[str, Any]) -> torch.nn.Module | None:
    """Only a class of transformers itself is built; no code that the config names is fetched."""
    if "transformers_version" not in config:
        return None
    import transformers

    kind = getattr(transformers, str(config["architectures"][0]), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return None
    own = kind.config_class.from_dict(config)  # type: ignore[attr-defined]
    model: torch.nn.Module = kind(own).to(own.dtype)
    return model
