"""As much of W&B's server as its real client needs to start, resume and fill a run."""

import gzip
import json

from tests.report.readers import SECRETS


class WandbServer:
    def __init__(self):
        self.steps, self._deleted = {}, set()

    def environment(self, address, home):
        folders = {f"WANDB_{kind}_DIR": str(home) for kind in ("CONFIG", "CACHE", "DATA")}
        quiet = {"WANDB_ERROR_REPORTING": "false", "WANDB_INIT_TIMEOUT": "20"}
        return {**SECRETS, **folders, **quiet, "WANDB_MODE": "online", "WANDB_BASE_URL": address}

    def delete(self, run):
        del self.steps[run]
        self._deleted.add(run)

    def answer(self, request):
        packed = request.headers.get("content-encoding") == "gzip"
        sent = json.loads(gzip.decompress(request.body) if packed else request.body or "{}")
        if request.target.endswith("/file_stream"):
            rows = sent.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.steps[request.target.split("/")[-2]] += [json.loads(row)["_step"] for row in rows]
            return _json({})
        query, name = sent.get("query", ""), (sent.get("variables") or {}).get("name")
        project = {"id": "p", "name": "orchestra", "entity": {"id": "e", "name": "me"}}
        if "upsertBucket" in query:
            if name in self._deleted:
                return _json({"errors": [{"message": "previously created and deleted"}]}, 409)
            self.steps.setdefault(name, [])
            bucket = {"id": name, "name": name, "displayName": name, "project": project}
            return _json({"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}})
        if "CreateRunFiles" in query:
            return _json({"data": {"createRunFiles": {"uploadHeaders": [], "files": []}}})
        if "RunResumeStatus" in query:
            return _json({"data": {"model": {**project, "bucket": self._resumable(name)}}})
        return _json({"data": {"viewer": {"id": "u", "entity": "me", "username": "me"}}})

    def _resumable(self, name):
        if name not in self.steps:
            return None
        last = json.dumps({"_step": max(self.steps[name], default=0)})
        counts = {
            "historyLineCount": len(self.steps[name]),
            "eventsLineCount": 0,
            "logLineCount": 0,
        }
        tails = {"historyTail": json.dumps([last]), "eventsTail": "[]", "summaryMetrics": last}
        return {
            "id": name,
            "name": name,
            "config": "{}",
            "wandbConfig": '{"t": 1}',
            **counts,
            **tails,
        }


def _json(value, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(value).encode()
