"""Reading lists of recordings: Kaldi, NeMo, fairseq, s3prl and other tables."""

import re

from orchestra import InputError, InputFile
from orchestra.workloads.audio.lists.entries import AUDIO_SUFFIXES, Entry, suffix_of
from orchestra.workloads.audio.lists.kaldi import read_kaldi
from orchestra.workloads.audio.lists.nemo import read_nemo
from orchestra.workloads.audio.lists.tables import read_table

__all__ = ["AUDIO_SUFFIXES", "LIST_SUFFIXES", "Entry", "read_list"]

LIST_SUFFIXES = tuple(
    suffix + packing
    for suffix in (".scp", ".jsonl", ".json", ".csv", ".tsv", ".txt", ".lst")
    for packing in ("", ".gz")
)
_NOT_IN_PATHS = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


def read_list(path: InputFile) -> list[Entry]:
    suffix = suffix_of(path)
    reader = {".scp": read_kaldi, ".jsonl": read_nemo, ".json": read_nemo}.get(suffix, read_table)
    entries = list(reader(path))
    if not entries:
        raise InputError(f"{path} lists no recording. Add some, or give a folder of audio instead.")
    for entry in entries:
        if entry.path.endswith("|"):
            raise InputError(
                f"{entry.place}: this entry is a shell command, and Orchestra never runs one. "
                "List the audio file itself; any common format and sample rate will do."
            )
        if re.search(r"(\.(ark|wav):\d+(\[.*\])?|\.npy)$", entry.path, re.IGNORECASE):
            raise InputError(
                f"{entry.place}: {entry.path} is a place in an archive or a file of features, "
                "not a recording. List the audio files themselves."
            )
        if _NOT_IN_PATHS.search(entry.path):
            raise InputError(f"{entry.place}: {entry.path!r} cannot be a path. Correct it.")
    return entries
