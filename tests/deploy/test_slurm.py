"""The batch script's own decisions, with stand-ins for Slurm's commands, Ray and the run."""

import os
import re
import subprocess

import pytest

from tests.support import ROOT, program

STAND_INS = {
    "scontrol": 'echo "NodeName=n1 NodeAddr=10.0.0.1 NodeHostName=n1"',
    "squeue": "echo 1800000000",
    "srun": 'while [ "$1" != bash ]; do shift; done; exec "$@"',
    "ray": '[ "$1" != start ] || echo "token $RAY_AUTH_TOKEN" >>calls',
    "python": 'until [ "$(grep -c ^token calls)" = 2 ]; do sleep 0.01; done',
    "orchestra": 'printf "%s\\n" "$RAY_ADDRESS" "$SLURM_JOB_END_TIME" "$RAY_AUTH_TOKEN" "$@"\n'
    '[ -z "$CANCEL" ] || kill -TERM $PPID\nexit "$STATUS"',
}


@pytest.fixture
def job(tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f'#!/bin/bash\necho "{name} $*" >>calls\n{body}\n')
        (tmp_path / name).chmod(0o755)

    def run(*arguments, **variables):
        slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "3", "SLURM_CPUS_ON_NODE": "4"}
        path = f"{tmp_path}:{os.environ['PATH']}"
        done = subprocess.run(
            [program("bash"), ROOT / "slurm" / "pretrain.sbatch", *arguments],
            env={"PATH": path, "SLURMD_NODENAME": "n1", **slurm, **variables},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=60,
        )
        return done, (tmp_path / "calls").read_text()

    return run


@pytest.mark.parametrize(
    ("status", "more", "requeued"),
    [
        (0, {}, False),
        (3, {}, False),
        (4, {}, True),
        (4, {"CANCEL": "1"}, False),
        (4, {"SLURM_RESTART_COUNT": "100"}, False),
    ],
)
def test_only_a_run_that_stopped_by_itself_is_requeued(job, status, more, requeued):
    done, calls = job(STATUS=str(status), **more)
    assert (done.returncode, "scontrol requeue 7" in calls) == (status, requeued), done.stderr


def test_every_node_gets_the_token_and_no_command_line_shows_it(job):
    done, calls = job("demo", "data.path=a b/$c*.fa", STATUS="0")
    address, end, token, *arguments = done.stdout.splitlines()
    assert (address, end) == ("10.0.0.1:20007", "1800000000")
    assert arguments == ["pretrain", "demo", "data.path=a b/$c*.fa"]
    assert re.fullmatch("[0-9a-f]{64}", token)
    assert [line for line in calls.splitlines() if token in line] == [f"token {token}"] * 2
    assert "srun --nodes=2 --ntasks=2 --exclude=n1" in calls
