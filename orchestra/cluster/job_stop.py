"""Time to save after `ray job stop`, which otherwise kills the driver in three seconds."""

import json
import logging
import os
from contextlib import suppress
from typing import Any

log = logging.getLogger(__name__)

WAIT_VARIABLE, WAIT_S = "RAY_JOB_STOP_WAIT_TIME_S", "600"
_ANSWER_S = 10.0


def lengthen_job_stop(connected: bool) -> None:
    """`connected` says that this process has joined a Ray cluster. A user's own limit stands."""
    job_config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    job = job_config.get("metadata", {}).get("job_submission_id")
    if job and WAIT_VARIABLE not in os.environ and not (connected and _tell_supervisor(job)):
        log.warning(
            "`ray job stop` would kill this job in 3 s, and cut short a save that takes longer. "
            "Submit it with --runtime-env-json '%s'.",
            json.dumps({"env_vars": {WAIT_VARIABLE: WAIT_S}}),
        )


def _tell_supervisor(job: str) -> bool:
    """Each job has a supervisor of its own, which reads the variable when it is told to stop."""
    import ray

    name, value = WAIT_VARIABLE, WAIT_S  # The supervisor may be unable to import this module.
    with suppress(ValueError, ray.exceptions.RayError):
        supervisor = ray.get_actor(
            f"_ray_internal_job_actor_{job}", "SUPERVISOR_ACTOR_RAY_NAMESPACE"
        )
        call: Any = supervisor.__ray_call__.remote(lambda _: os.environ.setdefault(name, value))
        return bool(ray.get(call, timeout=_ANSWER_S))
    return False
