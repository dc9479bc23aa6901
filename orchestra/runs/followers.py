"""All that follows a run's journal from the side: its report and its trackers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from orchestra.config.merge import flat_settings
from orchestra.config.schema import Config
from orchestra.runs.differences import spelled_out
from orchestra.runs.journal import Journal, Record
from orchestra.runs.report.refresher import Refresher
from orchestra.runs.trackers.tracking import Tracking
from orchestra.storage import Location


@contextmanager
def followed(run: Location, journal: Journal, config: Config) -> Iterator[Callable[[Record], None]]:
    """Gives the function that takes the summary. They then finish side by side."""
    with ExitStack() as stack:
        trackers = [
            stack.enter_context(Tracking(name, run, journal, spelled_out(flat_settings(config))))
            for name in dict.fromkeys(config.log.trackers)
        ]
        report = stack.enter_context(Refresher(run, journal))

        def conclude(summary: Record) -> None:
            report.conclude(summary)
            for tracker in trackers:
                tracker.conclude(summary)

        yield conclude
