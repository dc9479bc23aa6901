"""A pretrained model with its heads, and which of its weights change."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from orchestra.config.schema import AUTO, HEADS, FinetuneSettings
from orchestra.contract.batch import Batch
from orchestra.contract.workload import Positions
from orchestra.errors import ConfigError
from orchestra.inference.tuning.task import NUMBER, TEXT, Task
from orchestra.training.muon import is_matrix_layer

MEAN, MAX, POSITION = HEADS
_POSITION_WIDTH, _MOST_POSITION_WEIGHTS = 32, 1 << 25
_DROPOUT = 0.1
_LORA_SCALE = 2.0

Embed = Callable[[Any, Any], Positions]


class TunedModel(nn.Module):
    """Call it with a batch's columns, for each row's logits or its number."""

    def __init__(
        self,
        backbone: nn.Module,
        embed: Embed,
        example: Positions,
        task: Task,
        settings: FinetuneSettings,
        heads: tuple[str, ...],
    ) -> None:
        super().__init__()
        self.backbone, self.classes = backbone, list(task.classes)
        self._embed, self._task, self._is_frozen = embed, task, settings.tune == "head"
        self.width = width = example.vectors.shape[-1]
        places = example.count or task.longest or example.vectors.shape[1]
        is_small = places * min(width, _POSITION_WIDTH) * task.outputs <= _MOST_POSITION_WEIGHTS
        if task.by_position:
            heads = (POSITION,)
        elif settings.head != AUTO:
            heads = (settings.head,)
        elif not (is_small and (example.count or task.one_length)):
            heads = tuple(head for head in heads if head != POSITION)
        self.heads = nn.ModuleDict()
        for name in heads:
            is_placed = name == POSITION and not task.by_position
            head = _ByPosition(width, places, task.outputs) if is_placed else None
            self.heads[name] = head or _zeroed(nn.Linear(width, task.outputs))
        self.head = heads[0]
        """The one that predicts."""
        self._trainable = [one for one in backbone.parameters() if one.requires_grad]
        _choose_weights(backbone, settings)

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self.answers(self.positions(batch), batch)

    def positions(self, batch: Mapping[str, Tensor]) -> Positions:
        return self._embed(self.backbone, batch)

    def answers(self, found: Positions, batch: Mapping[str, Tensor]) -> Tensor:
        task, outputs = self._task, self.outputs(found, batch, [self.head])[self.head]
        return outputs * task.deviation + task.mean if task.kind == NUMBER else outputs

    def outputs(
        self, found: Positions, batch: Mapping[str, Tensor], heads: list[str]
    ) -> dict[str, Tensor]:
        with torch.autocast(found.vectors.device.type, enabled=False):
            real = found.real[..., None]
            vectors = torch.where(real, found.vectors.float(), 0)
            if self._task.by_position:
                return {name: self.heads[name](vectors) for name in heads}
            outputs, mean, count = {}, found.mean(), real.sum(1).clamp(min=1)
            for name in heads:
                if name == MEAN:
                    outputs[name] = self.heads[name](mean)
                elif name == MAX:
                    most = vectors.masked_fill(~real, -torch.inf).amax(1)
                    outputs[name] = self.heads[name](torch.where(real.any(1), most, 0))
                else:
                    # What all positions share would drown what sets one apart.
                    apart = (vectors - mean[:, None]) * real
                    apart = _dropped(apart, batch) if self.training else apart
                    outputs[name] = self.heads[name](apart, mean, found.places, count)
            return outputs

    @torch.no_grad()
    def take_letters(self, earlier: "TunedModel") -> None:
        """Go on from a model that transcribes, with the letters that the two share in any case."""
        if not self._task.kind == earlier._task.kind == TEXT:
            return
        theirs = {letter.casefold(): place for place, letter in enumerate(earlier.classes)}
        theirs |= {letter: place for place, letter in enumerate(earlier.classes)}
        theirs[self.classes[self._task.blank]] = earlier._task.blank
        pairs = zip(self.heads.parameters(), earlier.heads.parameters(), strict=True)
        for own, given in pairs:
            for place, letter in enumerate(self.classes):
                if (found := theirs.get(letter, theirs.get(letter.casefold()))) is not None:
                    own[place] = given[found]

    def train(self, mode: bool = True) -> "TunedModel":
        super().train(mode)
        self.backbone.train(mode and not self._is_frozen)  # Or its statistics would move.
        return self

    def merge(self) -> None:
        """Keep only the head that predicts, and add LoRA's changes to the weights."""
        self.heads = nn.ModuleDict({self.head: self.heads[self.head]})
        for module in list(self.backbone.modules()):
            for name in list(getattr(module, "parametrizations", ())):
                if isinstance(module.parametrizations[name][-1], _LowRank):  # type: ignore[index]
                    parametrize.remove_parametrizations(module, name)
        for parameter in self._trainable:
            parameter.requires_grad_(True)


class _ByPosition(nn.Module):
    """A weight for each position. A row longer than those trained on takes them again."""

    def __init__(self, width: int, places: int, outputs: int) -> None:
        super().__init__()
        narrow = min(width, _POSITION_WIDTH)
        self.narrow = nn.Linear(width, narrow, bias=False) if narrow < width else nn.Identity()
        self.weight = nn.Parameter(torch.zeros(places, narrow, outputs))
        self.shared = _zeroed(nn.Linear(width, outputs))

    def forward(
        self, vectors: Tensor, mean: Tensor, places: Tensor | None, count: Tensor
    ) -> Tensor:
        vectors, size = self.narrow(vectors), len(self.weight)
        if places is None:
            places = torch.arange(vectors.shape[1], device=vectors.device) % size
            total = vectors.flatten(1) @ self.weight[places].flatten(0, 1)
        else:
            own = functional.embedding(places, self.weight.flatten(1))
            total = (vectors.flatten(1)[:, None] @ own.view(len(own), -1, self.weight.shape[2]))[
                :, 0
            ]
        total = total / (count.clamp(max=size).sqrt() * (count / size).clamp(min=1))
        return torch.add(total, self.shared(mean))


def _dropped(vectors: Tensor, batch: Any) -> Tensor:
    """Whole positions, by the row's own draws, so that the workers' number does not matter."""
    if not isinstance(batch, Batch):
        return vectors
    return vectors * (batch.uniform(vectors.shape[1:2]) >= _DROPOUT)[..., None] / (1 - _DROPOUT)


def _zeroed(linear: nn.Linear) -> nn.Linear:
    """A random head would at first send noise into the pretrained weights."""
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear


class _LowRank(nn.Module):
    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        rows, columns = weight.shape
        self.down = nn.Parameter(torch.empty(rank, columns).uniform_(-1, 1) / columns**0.5)
        self.up = nn.Parameter(torch.zeros(rows, rank))

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            return weight + _LORA_SCALE * self.up @ self.down


def _choose_weights(backbone: nn.Module, settings: FinetuneSettings) -> None:
    if settings.frozen_layers:
        _freeze_layers(backbone, settings.frozen_layers)
    if settings.tune == "all":
        return
    matrices = list(_matrices(backbone)) if settings.tune == "lora" else []
    if settings.tune == "lora" and not matrices:
        raise ConfigError("LoRA finds no linear or recurrent layer to tune. Set finetune.tune=all.")
    backbone.requires_grad_(False)
    for module, name in matrices:
        change = _LowRank(getattr(module, name), settings.lora_rank)
        parametrize.register_parametrization(module, name, change)


def _matrices(backbone: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Not a tied one, which could not be merged."""
    uses = Counter(id(one) for _, one in backbone.named_parameters(remove_duplicate=False))
    for module in backbone.modules():
        if is_matrix_layer(module):
            for name, weight in module.named_parameters(recurse=False):
                if weight.ndim == 2 and weight.requires_grad and uses[id(weight)] == 1:
                    yield module, name


def _freeze_layers(backbone: nn.Module, count: int) -> None:
    """The layers are the largest list of modules, or else the model's own parts."""

    def size(module: nn.Module) -> int:
        return sum(one.numel() for one in module.parameters())

    lists = [
        module
        for name, module in backbone.named_modules()
        if isinstance(module, nn.ModuleList) and not name.endswith("conv_layers")  # A front end.
    ]
    layers = list(filter(size, max(lists, key=size, default=backbone).children()))
    if count > len(layers):
        raise ConfigError(
            f"finetune.frozen_layers={count}, but the model has {len(layers)} layers. Lower it, "
            "or set finetune.tune=head."
        )
    last = list(layers[count - 1].parameters())[-1]
    for parameter in backbone.parameters():
        parameter.requires_grad_(False)
        if parameter is last:
            break
