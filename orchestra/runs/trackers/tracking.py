"""The driver's side of a tracker: a thread that feeds its process, and gives up on it in time."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, Self

from orchestra.errors import ConfigError
from orchestra.runs.feed import BEHIND, Feed
from orchestra.runs.journal import Journal, Record, json_safe
from orchestra.storage import Location

log = logging.getLogger(__name__)
PACKAGES = {"tensorboard": "tensorboard", "wandb": "wandb", "mlflow": "mlflow-skinny"}
GATHER_S = 2.0
SILENCE_S = 300.0
RETRY_S = 60.0
PATIENCE_S = 60.0
"""The most that trackers add to a run's end."""
_EXIT_S = 5.0


def require_trackers(names: Iterable[str], run: Location) -> None:
    for name in names:
        spec = find_spec(name)
        if not (spec and spec.origin):  # A directory called wandb is not the package.
            raise ConfigError(
                f"log.trackers names {name}, which is not installed. "
                f"Run `pip install {PACKAGES[name]}`, or take it out of log.trackers."
            )
        if name == "mlflow" and run.is_remote and not os.environ.get("MLFLOW_TRACKING_URI"):
            raise ConfigError(
                "log.trackers names mlflow, which cannot keep its records in a bucket. "
                "Set MLFLOW_TRACKING_URI to your MLflow server."
            )


class _TrackerError(Exception):
    pass


class Tracking:
    def __init__(
        self, name: str, run: Location, journal: Journal, settings: Mapping[str, Any]
    ) -> None:
        self._name, self._journal = name, journal
        self._opening = {"tracker": name, "run": str(run), "settings": json_safe(settings)}
        self._feed = Feed()
        self._relay: _Relay | None = None
        self._status = "failed"
        self._deadline: float | None = None
        self._failing = self._abandoned = False
        self._thread = threading.Thread(target=self._follow, name=name, daemon=True)

    def __enter__(self) -> Self:
        self._journal.listeners.append(self._feed.put)
        self._thread.start()
        return self

    def conclude(self, summary: Record) -> None:
        """Begin to close the tracker's run. Leaving the context waits for it."""
        self._status, self._deadline = summary["status"], time.monotonic() + PATIENCE_S
        self._feed.close()

    def __exit__(self, *_: object) -> None:
        self._feed.close()
        try:
            self._thread.join(self._deadline - time.monotonic() if self._deadline else PATIENCE_S)
        finally:
            if self._thread.is_alive():
                self._abandoned = True
                self._warn(f"it did not finish in {PATIENCE_S:.0f} s", closed=True)
                if relay := self._relay:
                    relay.kill()

    def _follow(self) -> None:
        retry_at = 0.0
        while True:
            taken, closed = self._feed.gather(GATHER_S)
            records = [record for record in taken if "split" in record or record is BEHIND]
            # It starts with the first record, so as to take nothing from the run's start.
            wanted = self._journal.latest if closed else records and time.monotonic() >= retry_at
            try:
                if wanted:
                    self._deliver(records, closed)
            except Exception as error:  # Whatever it is, it is not worth the run.
                if self._relay:
                    self._relay.close()
                self._relay, retry_at = None, time.monotonic() + RETRY_S
                if not self._abandoned and (closed or not self._failing):
                    self._warn(str(error) or repr(error), closed)
                self._failing = True
            if closed or self._abandoned:
                return

    def _deliver(self, records: list[Record], closed: bool) -> None:
        if not self._relay:
            self._relay = _Relay()
            extensions = sum(event["event"] == "extended" for event in self._journal.events)
            where = self._relay.ask([{**self._opening, "extensions": extensions}])["where"]
            log.info("Tracking with %s: %s", self._name, where)
            records = [BEHIND, *records]
        if BEHIND in records:
            self._journal.flush()
        if records:
            self._relay.ask(records)
        self._failing = False
        if closed:
            self._relay.ask([{"event": "ended", "status": self._status}])
            self._relay.close()

    def _warn(self, reason: str, closed: bool) -> None:
        then = "metrics.jsonl has every record" if closed else "Training goes on; it is tried again"
        log.warning("The tracker %s failed: %s. %s.", self._name, reason.rstrip("."), then)


class _Relay:
    """In a session of its own, so that a Ctrl-C leaves it to close the tracker's run."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "orchestra.runs.trackers.relay"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,
            )
        self._socket.settimeout(SILENCE_S)
        self._answers = self._socket.makefile("rb")

    def ask(self, message: list[Record]) -> Record:
        answer: Record = {}
        try:
            self._socket.sendall(json.dumps(message, default=str).encode() + b"\n")
            for line in self._answers:
                answer |= json.loads(line)
                if "error" in answer:
                    raise _TrackerError(answer["error"])
                if "done" in answer:
                    return answer
        except TimeoutError:
            raise _TrackerError(f"it gave no answer in {SILENCE_S:.0f} s") from None
        except ConnectionError:
            pass
        raise _TrackerError("its process died")

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        """A client that is done may still be flushing its files."""
        self._answers.close()
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_S)
        self.kill()
        self._process.wait()
