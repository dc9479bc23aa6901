"""A window of frames as vectors."""

from orchestra import Batch, Positions
from orchestra.workloads.audio.model import APC, valid_frames


def frame_states(model: APC, batch: Batch) -> Positions:
    """The last layer's, before they are quantised."""
    length = batch["length"]
    states = model(batch["features"][:, : int(length.max())], length).embedding
    return Positions(states, valid_frames(length, states.shape[1]))
