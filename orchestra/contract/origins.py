"""Help for a source in naming where rows came from, and in choosing among those names."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from orchestra.contract.inputs import InputFile
from orchestra.contract.splits import held_out

_STEPS = 1 << 52


def distinct_names(files: Sequence[InputFile]) -> list[str]:
    """Each file's `name`; where several files share one, with the folders that tell them apart.

    These suit origin columns. Split by `name` itself, which does not depend on the other files.
    """
    firsts: dict[str, str] = {}
    sharing = defaultdict(set)
    for file in files:
        if (first := firsts.setdefault(file.name, file.uri)) != file.uri:
            sharing[file.name] |= {first, file.uri}
    longer = {}
    for name, uris in sharing.items():
        parts = name.count("/") + 2
        while len({_ending(uri, parts) for uri in uris}) < len(uris):
            parts += 1
        longer |= {uri: _ending(uri, parts) for uri in uris}
    return [longer.get(file.uri, file.name) for file in files]


def least_fraction(origin: str) -> float:
    """The smallest fraction at which `held_out(origin, fraction)` is true.

    It ranks origins, for input so small that the fraction asked for holds out none or all.
    """
    return bisect.bisect(range(_STEPS), False, key=lambda n: held_out(origin, n / _STEPS)) / _STEPS


def _ending(uri: str, parts: int) -> str:
    return "/".join(uri.split("/")[-parts:])
