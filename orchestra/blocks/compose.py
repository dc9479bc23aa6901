"""A mixture's manifest, from those of its sources."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from orchestra.blocks.format import SPLITS, Block, Column
from orchestra.blocks.manifest import Manifest, Part
from orchestra.blocks.piece import Receipt
from orchestra.blocks.trees import pack, unpack
from orchestra.contract.source import Dataset
from orchestra.errors import InputError
from orchestra.storage import Location


def compose(
    directory: Location,
    earlier: Manifest | None,
    kept: int,
    new: Sequence[tuple[str, str, int]],
    made: Mapping[str, Manifest],
    inherits_metadata: bool,
) -> Manifest:
    """The first `kept` sources of `earlier`, then the `new` names, inputs and turns, all whole."""
    first = earlier if earlier and kept else next(iter(made.values()))
    parts = [replace(part, left_out=_nothing()) for part in first.mix[:kept]]
    blocks: dict[str, list[Block]] = {
        split: first.blocks[split][: sum(part.blocks[split] for part in parts)] for split in SPLITS
    }
    columns = first.columns
    for name, given, turn in new:
        own = made[name]
        _require_alike(name, own.columns, columns)
        columns = [column for column in columns if column in own.columns]
        counts = {split: len(own.blocks[split]) for split in SPLITS}
        parts.append(Part(name, own.fingerprint, given, turn, counts, _nothing()))
        for split in SPLITS:
            blocks[split] += [
                replace(b, file=f"{own.fingerprint}/{b.file}") for b in own.blocks[split]
            ]
    begun_with = [made[name].dataset for name, _, turn in new if not turn]
    dataset = _pooled(begun_with) if begun_with else first.dataset
    return _counted(
        Manifest(
            directory,
            directory.name,
            first.source,
            columns,
            blocks,
            dataset,
            inherits_metadata,
            parts,
        )
    )


def with_left_out(manifest: Manifest, left_out: Sequence[dict[str, list[int]]]) -> Manifest:
    parts = [replace(part, left_out=own) for part, own in zip(manifest.mix, left_out, strict=True)]
    return _counted(replace(manifest, mix=parts))


def _nothing() -> dict[str, list[int]]:
    return {split: [] for split in SPLITS}


def _counted(manifest: Manifest) -> Manifest:
    return replace(manifest, dataset=replace(manifest.dataset, rows=manifest.counted_rows()))


def _require_alike(name: str, own: list[Column], others: list[Column]) -> None:
    new, old = (sorted(str(one) for one in found if not one.origin) for found in (own, others))
    if new != old:
        raise InputError(
            f"The rows of mix.{name} ({', '.join(new)}) differ from those of the sources before "
            f"it ({', '.join(old)}). Give every source the same columns, types and shapes."
        )


def _pooled(datasets: Sequence[Dataset]) -> Dataset:
    total = Receipt()
    for one in datasets:
        total.add(Receipt([], [], dict(one.skipped), dict(one.skipped_names), dict(one.totals)))
    totals = unpack(*pack(total.totals, "totals"))
    return replace(
        datasets[0], totals=totals, skipped=total.skipped, skipped_names=total.skipped_names
    )
