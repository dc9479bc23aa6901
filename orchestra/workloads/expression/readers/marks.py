"""Whether the points and commas in a file's numbers can be read in only one way."""

import re
from collections.abc import Callable, Sequence

from orchestra import InputError

_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_REMEDY = "Save it with decimal points and no thousands separators."


class Marks:
    """`1,200` and `1.200` may each be over a thousand, so the file's other numbers must decide."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._decimal: set[str] = set()
        self._has_whole = False

    def see(self, texts: Sequence[str], place: Callable[[int], str]) -> None:
        """Take a row of numbers. `place` says where the one at an index stands."""
        joined = "".join(texts)
        for mark in {".", ","} - self._decimal:
            if mark in joined:
                marked = [index for index, text in enumerate(texts) if mark in text]
                self._first.setdefault(mark, place(marked[0]))
                if not all(_GROUPED.fullmatch(texts[index]) for index in marked):
                    self._decimal.add(mark)
        if not self._has_whole and not self._decimal:
            self._has_whole = any(text.lstrip("-+0").isdecimal() for text in texts)

    def check(self) -> None:
        point, comma = self._first.get("."), self._first.get(",")
        if comma and "," not in self._decimal:
            raise InputError(
                f"{comma} may hold a decimal comma or a thousands separator. {_REMEDY}"
            )
        if comma and point:
            raise InputError(
                f"{point} has a point, but other numbers have decimal commas. {_REMEDY}"
            )
        # Where every value but 0 has three decimals, they were rounded so.
        if point and not self._decimal and self._has_whole:
            raise InputError(
                f"{point} may hold a decimal point or a thousands separator. "
                "Save it with no thousands separators, or with four decimals."
            )
