"""Help for a source in naming where rows came from, and in choosing among those names."""

import bisect
from collections.abc import Sequence

from orchestra.contract.inputs import InputFile
from orchestra.contract.splits import held_out

_STEPS = 1 << 52


def distinct_names(files: Sequence[InputFile]) -> list[str]:
    """Each file's `name`; where several files share one, with the folders that tell them apart.

    These suit origin columns. Split by `name` itself, which does not depend on the other files.
    """
    names = [file.name for file in files]
    while True:
        owners: dict[str, str] = {}
        pairs = list(zip(names, (file.uri for file in files), strict=True))
        if not (shared := {name for name, uri in pairs if owners.setdefault(name, uri) != uri}):
            return names
        names = [_one_folder_more(name, uri) if name in shared else name for name, uri in pairs]


def least_fraction(origin: str) -> float:
    """The smallest fraction at which `held_out(origin, fraction)` is true.

    It ranks origins, for input so small that the fraction asked for holds out none or all.
    """
    return bisect.bisect(range(_STEPS), False, key=lambda n: held_out(origin, n / _STEPS)) / _STEPS


def _one_folder_more(name: str, uri: str) -> str:
    return "/".join(uri.split("/")[-name.count("/") - 2 :])
