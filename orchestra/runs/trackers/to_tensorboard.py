"""Event files in the run's `tensorboard/`."""

import io
import os
import time
from collections.abc import Sequence

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from orchestra.runs.journal import Record
from orchestra.runs.trackers.base import Client, named_scalars

_OBJECT_BYTES = 2**20


class Tracker(Client):
    def open(self) -> str:
        self._begin_file()
        # TensorBoard then forgets any later step that a dying writer left behind its bookmark.
        start = SessionLog(status=SessionLog.START)
        step = self.bookmark.sent["train"] + 1
        self._writer.write(
            Event(wall_time=time.time(), step=step, session_log=start).SerializeToString()
        )
        return str(self._file.parent)

    def send(self, records: Sequence[Record]) -> None:
        for record in records:
            values = [
                Summary.Value(tag=name, simple_value=value)
                for name, value in named_scalars(record).items()
            ]
            event = Event(wall_time=record["time"], step=record["step"], summary={"value": values})
            self._writer.write(event.SerializeToString())
        if not self.run.is_remote:
            self._file.append(self._unsealed.getvalue())
            self._unsealed.seek(0)
            self._unsealed.truncate()
            return
        self._file.write_bytes(self._unsealed.getvalue())  # An object cannot be appended to.
        if self._unsealed.tell() >= _OBJECT_BYTES:
            self._begin_file()

    def close(self, status: str) -> None:
        pass

    def _begin_file(self) -> None:
        """TensorBoard reads files in the order of their names, which no clock may upset."""
        directory = self.run / "tensorboard"
        number = len(directory.children())
        self._file = directory / f"events.out.tfevents.{number:08d}.{os.getpid()}"
        self._unsealed = io.BytesIO()
        self._writer = RecordWriter(self._unsealed)
        version = Event(wall_time=time.time(), file_version="brain.Event:2")
        self._writer.write(version.SerializeToString())
