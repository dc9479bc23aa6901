"""A genome model's log-likelihood and entropy at each base of some regions."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from orchestra import ConfigError, Workload
from orchestra.workloads.genome.applying import Applied, Where
from orchestra.workloads.genome.reference import open_reference
from orchestra.workloads.genome.regions import Region, find_regions, one_file, regions_file
from orchestra.workloads.genome.tiles import Tiles
from orchestra.workloads.genome.track_files import BEDGRAPH, VALUES, Stretch, track_writer

_BASES_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Track:
    """What `track` wrote, counted in bases."""

    path: str
    window: int
    scored: int
    skipped: dict[str, int]
    """By reason."""


def track(
    path: Where,
    fasta: Where,
    regions: Where,
    out: Where,
    *,
    value: str = "log_likelihood",
    both_strands: bool = False,
    mask_every: int | None = None,
    checkpoint: str | int = "last",
    window: int | None = None,
    batch_size: int | None = None,
    device: str = "auto",
    workload: Workload | type[Workload] | str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Track:
    """Write each base's log-likelihood and entropy; to a bedGraph or a bigWig, only `value`.

    `regions` is "all", a contig, a region such as "chr1:1,001-2,000", or a BED file.
    After an interruption, the same call goes on.
    """
    from orchestra.workloads.genome.likelihood import track_values

    if value not in VALUES:
        raise ConfigError(f"A track has no value '{value}'. Choose {' or '.join(VALUES)}.")
    write = track_writer(out := os.fspath(out))
    model = Applied.of(path, settings, checkpoint, workload, window, batch_size, device)
    kind = model.kind
    if mask_every is not None and (kind.is_causal or mask_every < 2):
        problem = "is for masked models" if kind.is_causal else "must be at least 2"
        raise ConfigError(f"--mask-every {problem}. Leave it out.")
    strands = 1 + (both_strands if kind.is_causal else kind.architecture != "caduceus-ps")
    fasta_file, bed = one_file(fasta, "FASTA"), regions_file(regions := os.fspath(regions))
    counts: Counter[str | None] = Counter()
    with (
        model.job.output(out, filter(None, [fasta_file, bed])) as unfinished,
        open_reference(fasta_file) as reference,
    ):
        found = find_regions(bed or regions, reference)
        if out.lower().endswith(BEDGRAPH):  # As bedtools expects.
            found.sort(key=lambda region: reference.names[region.contig])
        tiles = Tiles(reference, model.window, kind.is_causal, strands, mask_every)
        results = model.job.map(
            partial(track_values, kind, tiles.most_places),
            (reading for region in found for reading in tiles.readings(region)),
            sum(map(tiles.count, found)),
            identity=(reference.identity(), np.array(found), model.window, strands, mask_every),
            batch_size=model.batch_size,
            label="Tracking",
        )
        stretches = (one for region in found for one in _stretches(region, tiles, results, counts))
        write(stretches, reference, unfinished, out, value)
    skipped = {reason: count for reason, count in counts.most_common() if reason and count}
    return Track(out, model.window, counts[None], skipped)


def _stretches(
    region: Region, tiles: Tiles, results: Iterator[np.ndarray], counts: Counter[str | None]
) -> Iterator[Stretch]:
    starts, each = tiles.of(region), max(1, _BASES_AT_ONCE // tiles.size)
    for some in (starts[at : at + each] for at in range(0, len(starts), each)):
        start = max(some[0], region.start)
        values = tiles.values(some, results)[start - some[0] : region.end - some[0]]
        letters = tiles.reference.letters(region.contig, start, start + len(values))
        bases, scored = sum(map(letters.count, "ACGT")), int((~np.isnan(values[:, 0])).sum())
        counts[None] += scored
        counts["ambiguous base"] += len(values) - bases
        counts["first of its contig"] += bases - scored
        yield Stretch(region.contig, start, values)
