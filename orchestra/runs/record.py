"""`orchestra.json`: what a run is, with enough to load its model without the data."""

import os
import re
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, TypedDict

from orchestra import __version__
from orchestra.blocks.format import SPLITS
from orchestra.blocks.manifest import read_dataset, write_dataset
from orchestra.config.mix import first_step
from orchestra.contract.source import Dataset
from orchestra.errors import InputError
from orchestra.runs.journal import METRICS
from orchestra.storage import Location
from orchestra.storage.documents import MisfitError, Name, Positive, Rule, conform, document

FORMAT_VERSION = 2
"""Version 2 allows a fine-tuning. Any other run is written as 1."""
RECORD = "orchestra.json"
_IN_FIRST_RELEASE: dict[str, Any] = {
    "code_versions": [],
    "code_parts": {},
    "arguments": "",
    "input": "",
    "content": "",
    "first_release": True,
}


class _Sizes(TypedDict, total=False):
    eval_micro_batch_size: Positive
    share: Positive


class _Chosen(TypedDict):
    """An export keeps only the sizes."""

    basis: Annotated[list[Any], Rule("four values", lambda values: len(values) == 4)]
    micro_batch_size: Positive
    eval_micro_batch_size: Positive
    precision: Annotated[str, Rule("a precision", ("fp32", "bf16", "fp16").__contains__)]
    compile: bool


class _Sized(TypedDict):
    choices: _Sizes


class _Begun(TypedDict):
    choices: _Chosen


@dataclass(frozen=True)
class CodeVersion:
    code: str
    from_step: int


@dataclass
class RunRecord:
    __required_keys__ = ("order_version", "choices")

    workload: str
    code: str
    """A hash of a user's workload's code and values."""
    settings: dict[str, Any]
    blocks: Name
    """The blocks' fingerprint."""
    source: str
    """The class that made them."""
    inherits_metadata: bool
    """Whether their metadata is an earlier run's."""
    dataset: Dataset
    steps: int
    decay_steps: int
    order_version: int = 1
    choices: dict[str, Any] = field(default_factory=dict)
    """What each `auto` came to, and on what hardware."""
    code_versions: list[CodeVersion] = field(default_factory=list)
    """Each `code` that has trained it."""
    code_parts: dict[str, str] = field(default_factory=dict)
    """The hashes that make up `code`, by the name of the function or variable."""
    arguments: str = ""
    """A hash of what the workload was given."""
    input: str = ""
    """The fingerprint that the input has in this release, if that is known."""
    content: str = ""
    """A hash of the input's files."""
    started_from: str = ""
    """A model on the Hugging Face hub, with its commit."""
    first_release: bool = False
    """Whether it began in the first release, and so keeps that one's defaults."""
    first_step: int = 0
    """The step of `run.init_from` that it goes on from, with `run.init_optimizer`."""
    origin_step: int | None = None
    """The step of the weights that `run.init_from` gave."""
    decay_from: int = 0
    """The rate falls only after this step, at which `run.init_from` still had all of it."""
    shorter: list[int] = field(default_factory=list)
    """The lengths that it had before its decay was moved."""

    @property
    def is_tuned(self) -> bool:
        return "finetune.task" in self.settings

    @property
    def training_rows_label(self) -> str:
        """`dataset` counts only the sources that a mixture begins with."""
        joins = {first_step(source) for source in (self.settings.get("mix") or {}).values()}
        return "Training rows of the first sources" if len(joins) > 1 else "Training rows"

    @property
    def rows_at_once(self) -> int | None:
        """What one worker evaluated at a time. A release does not say."""
        sizes = (self.choices.get(name) for name in ("eval_micro_batch_size", "share"))
        return min(filter(None, sizes), default=None)

    def write(self, run: Location, file: str = RECORD, **more: Any) -> None:
        """An export keeps the same fields in another `file`, with `more` of its own."""
        fields = {name: value for name, value in vars(self).items() if name != "dataset"}
        fields["code_versions"] = list(map(asdict, self.code_versions))
        head = {"format_version": 1 + self.is_tuned, "orchestra_version": __version__, **more}
        (run / file).write_json({**head, **fields, **write_dataset(run, self.dataset)})

    @classmethod
    def read(cls, run: Location, file: str = RECORD, newest: int = FORMAT_VERSION) -> "RunRecord":
        location = run / file
        if not location.exists():
            raise InputError(
                f"{run} is not a run's directory: it has no {RECORD}. "
                "Give the path that `orchestra pretrain` printed."
            )
        with document(location, newest) as stored:
            if "basis" in conform(_Sized, stored)["choices"]:
                conform(_Begun, stored)
            record = conform(cls, _IN_FIRST_RELEASE | stored, dataset=read_dataset(run, stored))
            if file == RECORD and record.dataset.rows.keys() != set(SPLITS):
                raise MisfitError("must count train and valid", "rows")
            return record


def begun_record(run: Location) -> RunRecord | None:
    """None also for a run that has trained no step: it has nothing to lose, so binds no name."""
    if not (run / RECORD).exists():
        return None
    record, metrics = RunRecord.read(run), run / METRICS
    has_steps = (run / "checkpoints").children() or (metrics.exists() and metrics.size())
    return record if has_steps else None


def shorter_run(run: Location, steps: int) -> Location:
    """Where a run that was made longer keeps what it was."""
    return run / f"length-{steps}"


def is_shorter_run(directory: Location) -> bool:
    return bool(re.fullmatch(r"length-\d+", directory.name))


def runs_named(storage: Location, pattern: str) -> list[Location]:
    """Storage on a disk that cannot be listed has none; writing to it gives the better error."""
    entries = storage.children() if storage.is_remote or _is_listable(storage.uri) else []
    return [entry for entry in entries if re.fullmatch(pattern, entry.name)]


def _is_listable(path: str) -> bool:
    return os.path.isdir(path) and os.access(path, os.R_OK)
