"""Time to save before Slurm or Ray ends a job."""

import json
import time

import pytest

from orchestra.cluster.job_stop import WAIT_VARIABLE, lengthen_job_stop
from orchestra.config.schema import RunSettings
from orchestra.runs.stopping import StopRequest


@pytest.mark.parametrize(("limit", "stops_s"), [(None, 3480), ("10m", 600), ("2h", 3480)])
def test_the_earlier_of_slurms_limit_and_the_runs_holds(monkeypatch, limit, stops_s):
    monkeypatch.setenv("SLURM_JOB_END_TIME", "3600")
    monkeypatch.setattr(time, "time", lambda: 0)
    stop = StopRequest(RunSettings(time_limit=limit))
    for now, reason in [(stops_s - 1, None), (stops_s, "the time limit")]:
        monkeypatch.setattr(time, "time", lambda now=now: now)
        assert stop.reason == reason


@pytest.mark.parametrize(("job", "wait", "told"), [("a", None, 1), ("a", "5", 0), (None, None, 0)])
def test_a_job_that_cannot_get_more_time_says_so(monkeypatch, caplog, job, wait, told):
    config = {"metadata": {"job_submission_id": job} if job else {}}
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(config))
    monkeypatch.delenv(WAIT_VARIABLE, raising=False)
    if wait:
        monkeypatch.setenv(WAIT_VARIABLE, wait)
    lengthen_job_stop(connected=False)
    assert caplog.text.count(f'{{"env_vars": {{"{WAIT_VARIABLE}": "600"}}}}') == told
