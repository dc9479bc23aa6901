"""A window of frames as a vector."""

from torch import Tensor

from orchestra import Batch
from orchestra.workloads.audio.model import APC, valid_frames


def mean_state(model: APC, batch: Batch) -> Tensor:
    """The last layer's mean over the frames that are not padding, before it is quantised."""
    length = batch["length"]
    states: Tensor = model(batch["features"][:, : int(length.max())], length).embedding
    real = valid_frames(length, states.shape[1])[..., None]
    return states.float().masked_fill(~real, 0).sum(1) / length[:, None]
