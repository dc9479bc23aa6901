"""A workload's code and values as they are now, beside those that a run's record has."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from orchestra.blocks.user_code import arguments_state, workload_state
from orchestra.contract.workload import Workload, unwrapped
from orchestra.errors import ConfigError
from orchestra.runs.record import CodeVersion, RunRecord
from orchestra.storage import Location

log = logging.getLogger(__name__)
_PARTS_SHOWN = 5


class Version:
    def __init__(self, workload: Workload) -> None:
        workload = unwrapped(workload)
        self._name = type(workload).__name__
        self._state, self._arguments = workload_state(workload), arguments_state(workload)

    @classmethod
    @contextmanager
    def of(cls, workload: Workload) -> Iterator["Version"]:
        """Call the workload's methods only within this, so that what they note is no change."""
        version = cls(workload)
        with version._state.own_changes_ignored(), version._arguments.own_changes_ignored():
            yield version

    def change_since(self, record: RunRecord) -> str:
        """In words; empty if there is none, or if the record cannot tell."""
        then, now = record.code_parts, self._state.parts
        if not record.code_versions or then == now:
            return ""
        parts = [name for name in now if then.get(name) != now[name]] or [*then.keys() - now.keys()]
        shown = [name.removeprefix("the source of ") for name in parts[:_PARTS_SHOWN]]
        more = ", ..." * (len(parts) > _PARTS_SHOWN)
        return f"the state or the source of {self._name} has changed ({', '.join(shown)}{more})"

    def require_known(self, run: Location) -> None:
        if self._state.unknown:
            raise ConfigError(
                f"{run} is finished, but whether {self._state.unknown[0]} is as it was cannot be "
                "known, since it cannot be pickled by value. Make it inside the method that uses "
                "it, or choose another run.name. orchestra.load still opens that run."
            )

    def enter(self, record: RunRecord, step: int) -> None:
        """Note in the record that this version trains from `step` on."""
        versions = record.code_versions or [CodeVersion(record.code, 1)] * bool(record.code)
        if change := self.change_since(record):
            log.warning("The run goes on from step %d, though %s.", step, change)
        if not versions or record.code_parts != self._state.parts:
            versions = [version for version in versions if version.from_step < step]
            versions.append(CodeVersion(self._state.digest, step))
        record.code, record.code_versions = versions[-1].code, versions
        record.code_parts = self._state.parts
        record.arguments = self._arguments.digest if self._arguments.parts else ""
