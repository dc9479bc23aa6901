"""The INFO fields of a VCF, or the columns of a table, that are carried beside the scores."""

import re
from collections.abc import Sequence
from typing import Any

from orchestra import InputError
from orchestra.workloads.genome.vcf import FIXED, Record, Variants

INFO = FIXED.index("INFO")
_DECLARED = re.compile(r"##INFO=<(?:.*?,)??ID=([^,>]+)")
_ATTRIBUTE = re.compile(r"[<,] ?(Number|Type)=([^,>]+)")
_KINDS: dict[str, type] = {"Integer": int, "Float": float, "Flag": bool}


def declared_id(line: str) -> str | None:
    return match[1] if (match := _DECLARED.match(line)) else None


class Carried:
    def __init__(self, variants: Variants, names: Sequence[str]) -> None:
        self._variants, self._numbers = variants, dict[str, str]()
        headings = [] if variants.is_vcf else variants.header
        self._columns = {
            name: at
            for name in names
            for at, heading in sorted(enumerate(headings), key=lambda one: one[1] == name)
            if heading.casefold() == name.casefold()
        }
        self._known = {*headings, *self._columns}
        self.kinds: dict[str, type] = dict.fromkeys(names, str)
        """Text, unless the header declares a flag, or one number for each allele."""
        for line in variants.meta:
            if name := declared_id(line):
                self._known.add(name)
            if name in self.kinds:
                said = dict(reversed(_ATTRIBUTE.findall(line)))
                self._numbers[name] = said.get("Number", ".")
                if self._numbers[name] in ("0", "1", "A", "R"):
                    self.kinds[name] = _KINDS.get(said.get("Type", ""), str)

    def of(self, record: Record, cells: list[str]) -> list[list[Any]]:
        """For each ALT, a value of each field."""
        fields: dict[str, str] = {}
        if self.kinds and not self._variants.is_vcf:
            fields = {name: cells[at] for name, at in self._columns.items()}
        elif self.kinds and cells[INFO:]:
            entries = (entry.partition("=") for entry in cells[INFO].split(";"))
            fields = {key: value if equals else "1" for key, equals, value in entries}
            self._known.update(fields.keys() & self.kinds.keys())
        return [
            [self._value(name, fields.get(name, ""), record, alt) for name in self.kinds]
            for alt in range(len(record.alts))
        ]

    def require_found(self) -> None:
        """Once all records have been seen."""
        for name in self.kinds.keys() - self._known:
            what = "INFO field" if self._variants.is_vcf else "column"
            known = ", ".join(sorted(filter(None, self._known))[:40])
            raise InputError(
                f"{self._variants.file} has no {what} {name!r}. "
                + (f"Choose among {known}." if known else "Correct --info.")
            )

    def _value(self, name: str, text: str, record: Record, alt: int) -> Any:
        kind, number = self.kinds[name], self._numbers.get(name)
        if kind is bool:
            return text not in ("", "0")
        if number in ("A", "R") and text not in ("", ".") and record.alts != ["."]:
            values = text.split(",")[number == "R" :]
            if len(values) != len(record.alts):
                raise self._unlike_header(name, text, record, f"Number={number}")
            text = values[alt]
        try:
            return None if text in ("", ".") else kind(text)
        except ValueError:
            raise self._unlike_header(name, text, record, "one number") from None

    def _unlike_header(self, name: str, text: str, record: Record, said: str) -> InputError:
        return InputError(
            f"{self._variants.file}, line {record.line}: {name} is {text[:40]!r}, but the header "
            f"declares {said}. Correct the value, or declare Number=. there."
        )
