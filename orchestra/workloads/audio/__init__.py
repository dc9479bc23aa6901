"""APC and VQ-APC on log-mel features of recordings, and wav2vec 2.0 on their samples."""

from orchestra.workloads.audio.settings import AudioData, AudioModel, AudioObjective
from orchestra.workloads.audio.source import AudioSource
from orchestra.workloads.audio.workload import Audio

__all__ = ["Audio", "AudioData", "AudioModel", "AudioObjective", "AudioSource"]
