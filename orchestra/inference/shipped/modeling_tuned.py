"""A model that Orchestra fine-tuned, for transformers. The config describes its head."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel as Pretrained
from transformers.modeling_outputs import SequenceClassifierOutput


class TunedModel(Pretrained):  # type: ignore[misc]
    """Its logits are an item's or each position's; for a number, that number."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.finetune_head = nn.Module()
        for name, shape in config.finetune_head["shapes"].items():
            part, _, own = name.rpartition(".")
            if part and not hasattr(self.finetune_head, part):
                self.finetune_head.add_module(part, nn.Module())
            owner = self.finetune_head.get_submodule(part)
            owner.register_parameter(own, nn.Parameter(torch.zeros(shape)))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        input_values: Tensor | None = None,
        **ignored: Any,
    ) -> Any:
        given = input_ids if input_values is None else input_values
        encode: Any = getattr(self, "encode", self.base_model)
        states = encode(given, attention_mask=attention_mask).last_hidden_state
        real = torch.ones_like(states[..., 0], dtype=torch.bool)
        if attention_mask is not None and given is not None:
            is_sound = given.is_floating_point()
            frames = self._get_feature_vector_attention_mask if is_sound else lambda _, mask: mask
            real = frames(states.shape[1], attention_mask).bool()
        genes = None
        if (first := getattr(self.config, "first_gene_token_id", None)) is not None:
            real, genes = real & (given >= first), given
        head = self.config.finetune_head
        logits = self._logits(head["kind"], states, real[..., None], genes)
        return SequenceClassifierOutput(logits=logits * head["deviation"] + head["mean"])

    def _logits(self, kind: str, states: Tensor, real: Tensor, genes: Tensor | None) -> Tensor:
        own, count = dict(self.finetune_head.named_parameters()), real.sum(1).clamp(min=1)
        mean = (states * real).sum(1) / count
        if kind != "position":
            most = states.masked_fill(~real, -torch.inf).amax(1)
            vectors = {"mean": mean, "max": most}.get(kind, states)
            return functional.linear(vectors, own["weight"], own["bias"])
        apart, size = (states - mean[:, None]) * real, len(own["weight"])
        if "narrow.weight" in own:
            apart = functional.linear(apart, own["narrow.weight"])
        places = torch.arange(states.shape[1], device=states.device)[None] % size
        weights = own["weight"][places if genes is None else genes]
        total = (apart.flatten(1)[:, None] @ weights.flatten(1, 2))[:, 0]
        total = total / (count.clamp(max=size).sqrt() * (count / size).clamp(min=1))
        return total + functional.linear(mean, own["shared.weight"], own["shared.bias"])
