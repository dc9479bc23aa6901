"""Weights & Biases, online or offline as its own environment variables say."""

import os
import secrets
from collections.abc import Sequence
from typing import Literal

import wandb

from orchestra.runs.journal import SPLITS, Record
from orchestra.runs.trackers.base import Client, named_scalars


class Tracker(Client):
    def open(self) -> str:
        bookmark = self.bookmark
        self._tracked = self._earlier_run() or self._new_run()
        self._tracked.config.update(dict(self.settings), allow_val_change=True)
        for split in SPLITS:
            self._tracked.define_metric(f"{split}/step", hidden=True)
            self._tracked.define_metric(f"{split}/*", step_metric=f"{split}/step", step_sync=False)
        if not self._tracked.offline:  # A machine that died may have taken steps with it.
            received = max(0, self._tracked.step - 1)
            bookmark.sent = {"train": received, "valid": min(bookmark.sent["valid"], received)}
        self._row = max(bookmark.sent.values()) + 1
        return self._tracked.url or os.path.dirname(self._tracked.dir)

    def send(self, records: Sequence[Record]) -> None:
        for record in records:
            # A row cannot be reopened. So an evaluation that a resume brings goes into the next
            # row, and its own step field puts it in the right place.
            self._row = max(self._row, record["step"])
            fields = {**named_scalars(record), f"{record['split']}/step": record["step"]}
            self._tracked.log(fields, step=self._row)

    def close(self, status: str) -> None:
        self._tracked.summary["status"] = status
        self._tracked.finish(exit_code=int(status == "failed"))

    def _earlier_run(self) -> wandb.Run | None:
        """W&B refuses to make a deleted run's id anew, so only a run that it has is resumed."""
        try:
            return self._start(self.bookmark.id, "must") if self.bookmark.id else None
        except wandb.errors.UsageError:
            return None

    def _new_run(self) -> wandb.Run:
        tracked = self._start(secrets.token_hex(8), "allow")
        self.bookmark.id, self.bookmark.sent = tracked.id, dict.fromkeys(SPLITS, 0)
        self.bookmark.save()
        return tracked

    def _start(self, run_id: str, resume: Literal["must", "allow"]) -> wandb.Run:
        return wandb.init(
            id=run_id,
            resume=resume,
            name=os.environ.get("WANDB_NAME", self.run.name),
            project=os.environ.get("WANDB_PROJECT", "orchestra"),
            dir=os.environ.get("WANDB_DIR", None if self.run.is_remote else str(self.run)),
            # These would describe this process, not the training.
            settings=wandb.Settings(
                console="off", disable_git=True, x_disable_meta=True, x_disable_stats=True
            ),
        )
