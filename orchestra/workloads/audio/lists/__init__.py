"""Reading lists of recordings: Kaldi, NeMo, Lhotse, SpeechBrain, fairseq and any table."""

import re
from dataclasses import replace

from orchestra import InputError, InputFile
from orchestra.workloads.audio.lists.entries import AUDIO_SUFFIXES, Entry, is_audio, suffix_of
from orchestra.workloads.audio.lists.kaldi import read_kaldi
from orchestra.workloads.audio.lists.manifests import read_manifest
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
    reader = {".scp": read_kaldi, ".jsonl": read_manifest, ".json": read_manifest}.get(
        suffix, read_table
    )
    entries = list(map(_as_meant, reader(path)))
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


def _as_meant(entry: Entry) -> Entry:
    """Without SpeechBrain's word for the root, or fairseq's first sample and number of samples."""
    path = re.sub(r"^(\$data_root|\{data_root\})/", "", entry.path)
    if (part := re.fullmatch(r"(.+):(\d{1,15}):(\d{1,15})", path)) and is_audio(part[1]):
        start, end = int(part[2]), int(part[2]) + int(part[3])
        return replace(entry, path=part[1], start=start, end=end, in_samples=True, slack=0)
    return entry if path == entry.path else replace(entry, path=path)
