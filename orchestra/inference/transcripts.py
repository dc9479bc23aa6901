"""Labels in lines of a name and then words, as Kaldi's `text` and LibriSpeech have them."""

import re
from collections.abc import Sequence
from itertools import islice

from orchestra.contract.inputs import InputFile
from orchestra.errors import InputError
from orchestra.inference.labels import LabelTable, Origins
from orchestra.inference.names import Names

LIBRISPEECH = ".trans.txt"
_NAME_AND_WORDS = re.compile(r"[^\s,;|]*( [^\t]*)?\s*")


def holds_transcripts(file: InputFile, is_wanted: bool) -> bool:
    """By its name; or, if the task is known to be text, by the space after each line's name."""
    if file.name.lower().endswith(LIBRISPEECH) or file.name.rpartition("/")[2] == "text":
        return True
    return is_wanted and all(map(_NAME_AND_WORDS.fullmatch, islice(file.lines(), 100)))


class Transcripts(LabelTable):
    """All of these files as one table, with no header."""

    def __init__(self, files: Sequence[InputFile]) -> None:
        super().__init__(files[0])
        self._files = files

    def may_have(self, column: str) -> bool:
        return False

    def has_bases(self) -> bool:
        return False

    def columns(
        self, origins: Origins, label: str | None, group: str | None, people: bool = False
    ) -> tuple[list[str], None]:
        if label:
            raise InputError(f"{self.file} has only names and words. Leave --column out.")
        texts: dict[str, str] = {}
        for file in self._files:
            for number, line in enumerate(file.lines(), 1):
                name, *words = line.split() or [""]
                if texts.setdefault(name, text := " ".join(words)) != text:
                    raise InputError(
                        f"{file}, line {number}: {name[:80]!r} has another transcript already. "
                        "Remove one of them."
                    )
        if not (matched := Names(origins["name"]).match(texts)):
            raise InputError(
                f"No line of {self.file} begins with the name of an item of the input, such as "
                f"{origins['name'][0]!r}. Put the name first, and then the words."
            )
        found = {item: texts[name] for name, item in matched.items()}
        self.listed = [name in found for name in origins["name"]]
        return [found.get(name, "") for name in origins["name"]], None
