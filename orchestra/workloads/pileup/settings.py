"""The pileup workload's `data.*`, `model.*` and `objective.*` keys."""

from dataclasses import dataclass

from orchestra import ConfigError, DataSettings, setting

GENOTYPES = ("hom_ref", "het_alt", "hom_alt")


@dataclass
class PileupData(DataSettings):
    length: int | None = setting(
        None, "Positions in a window. Default: what the files have.", minimum=1, fixed=True
    )
    split_by: str = setting(
        "stretch",
        "What `valid_fraction` holds out: stretches of a million bases, contigs or files.",
        choices=("stretch", "contig", "file"),
        per_input=True,
    )
    valid_contigs: list[str] = setting(
        [], "Contigs to hold out, instead of a fraction.", per_input=True
    )

    def __post_init__(self) -> None:
        names = (name.strip() for entry in self.valid_contigs for name in entry.split(","))
        self.valid_contigs = sorted(filter(None, set(names)))


@dataclass
class PileupModel:
    width: int = setting(256, "Units in each direction of the LSTMs.", minimum=1)
    linear_width: int = setting(512, "Units in each of the five linear layers.", minimum=1)


@dataclass
class PileupObjective:
    class_weights: list[float] = setting(
        [0.3, 1.0, 1.0], "The training loss's weights for 0, 1 and 2 copies of the allele.", above=0
    )

    def __post_init__(self) -> None:
        if len(self.class_weights) != len(GENOTYPES):
            raise ConfigError(
                f"objective.class_weights={self.class_weights} must be three numbers, "
                "such as [0.3,1,1]."
            )
