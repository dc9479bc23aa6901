"""Peak memory of preparing one recording, as it grows from ten minutes to ten hours.

python -m benchmarks.audio_memory          (needs about 3 GB of temporary disk)
"""

import logging
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.audio_features import SHIPPED, in_new_process, with_orchestra

RATE = 8000


def peak_megabytes(file, out):
    logging.disable(logging.WARNING)
    with_orchestra(file, out)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def main():
    clips = [soundfile.read(file, dtype="int16")[0] for file in sorted(SHIPPED.iterdir())[:20]]
    minute = np.concatenate(clips)[: 60 * RATE]
    for minutes in (10, 60, 600):
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "recording.wav")
            with soundfile.SoundFile(file, "w", RATE, 1) as sound:
                for _ in range(minutes):
                    sound.write(minute)
            peak = in_new_process(peak_megabytes, file, Path(scratch, "out"))
        print(f"{minutes:4} minutes: {peak:.0f} MB")


if __name__ == "__main__":
    main()
