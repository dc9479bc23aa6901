"""Keeping a running run's report current, from a thread that training never waits for."""

import logging
import threading
from time import monotonic
from typing import Self

from orchestra.runs.feed import Feed
from orchestra.runs.journal import Journal, Record, read_metrics
from orchestra.runs.report.history import History
from orchestra.runs.summary import REPORT, summarize
from orchestra.storage import Location

log = logging.getLogger(__name__)
GATHER_S = 1.0
"""Also spares a run the refresh for its last evaluation, which its end is about to bring."""
PATIENCE_S = 30.0
_TIME_SHARE = 0.02


class Refresher:
    def __init__(self, run: Location, journal: Journal) -> None:
        self._run, self._journal = run, journal
        self._feed = Feed()
        self._history: History | None = None
        self._summary: Record | None = None
        self._warned = False
        self._allowed_at = 0.0
        self._thread = threading.Thread(target=self._follow, name="report", daemon=True)

    def __enter__(self) -> Self:
        self._journal.listeners.append(self._feed.put)
        self._thread.start()
        return self

    def conclude(self, summary: Record) -> None:
        """Begin on the last page. Leaving the context waits for it."""
        self._summary = summary
        self._feed.close()

    def __exit__(self, *_: object) -> None:
        self._feed.close()
        self._thread.join(PATIENCE_S)
        if self._thread.is_alive():
            self._warn(f"it was not written in {PATIENCE_S:.0f} s")

    def _follow(self) -> None:
        due = False
        while True:
            records, closed = self._feed.gather(GATHER_S)
            due = due or any(map(_calls_for_refresh, records))
            try:
                self._absorb(records)
                if closed and self._summary:
                    self._write(self._summary)
                # Not before the first record, so as to take nothing from the run's start.
                elif due and self._history and not closed and monotonic() >= self._allowed_at:
                    due = False
                    self._refresh()
            except Exception as error:  # Whatever it is, it is not worth the run.
                if closed or not self._warned:
                    self._warn(str(error) or repr(error))
            if closed:
                return

    def _absorb(self, records: list[Record]) -> None:
        for record in records:
            if "split" in record:
                self._loaded().add(record)
            elif self._history and _outdates(record, self._history):
                self._history = None

    def _loaded(self) -> History:
        if self._history is None:
            self._journal.flush()
            self._history = History(self._journal.events, read_metrics(self._run))
        return self._history

    def _refresh(self) -> None:
        began = monotonic()
        try:
            self._write(None)
        finally:
            self._allowed_at = began + (monotonic() - began) / _TIME_SHARE

    def _write(self, summary: Record | None) -> None:
        from orchestra.runs.report.page import render
        from orchestra.runs.report.view import view_of

        history = self._loaded()
        summary = summary or summarize("running", history.step, history.events, history.latest)
        page = render([view_of(self._run, summary, history)])
        (self._run / REPORT).write_bytes(page, durable=False)

    def _warn(self, reason: str) -> None:
        self._warned = True
        log.warning(
            "%s is out of date (%s). `orchestra report` writes it again.",
            self._run / REPORT,
            reason.rstrip("."),
        )


def _calls_for_refresh(record: Record) -> bool:
    """A checkpoint does too, for the runs that seldom or never evaluate."""
    return record.get("split") == "valid" or record.get("event") in (
        "checkpoint",
        "fault",
        "behind",
    )


def _outdates(event: Record, history: History) -> bool:
    rewound = event["event"] in ("resumed", "extended") and history.step > event["step"]
    return bool(rewound or event["event"] == "behind")
