"""The batch script's own decisions, with stand-ins for Slurm's commands, Ray and the run."""

import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT, program

SCRIPT = ROOT / "slurm" / "pretrain.sbatch"
JOB = f"{os.getpid()}0007"
PRIVATE = Path(f"/tmp/orchestra-{JOB}")
STAND_INS = {
    "scontrol": 'echo "NodeName=n1 NodeAddr=10.0.0.1 NodeHostName=n1"',
    "squeue": "echo 1800000000",
    "srun": 'echo "gpus $SLURM_GPUS" >>calls; while [ "$1" != bash ]; do shift; done; exec "$@"',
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
        slurm = {"SLURM_JOB_ID": JOB, "SLURM_JOB_NUM_NODES": "3", "SLURM_CPUS_ON_NODE": "4"}
        path = f"{tmp_path}:{os.environ['PATH']}"
        done = subprocess.run(
            [program("bash"), SCRIPT, *arguments],
            env={"PATH": path, "SLURMD_NODENAME": "n1", **slurm, **variables},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=60,
        )
        return done, (tmp_path / "calls").read_text()

    yield run
    shutil.rmtree(PRIVATE, ignore_errors=True)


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
    assert (done.returncode, f"scontrol requeue {JOB}\n" in calls) == (status, requeued), (
        done.stderr
    )


def test_every_node_gets_the_token_and_no_command_line_shows_it(job):
    done, calls = job("demo", "data.path=a b/$c*.fa", STATUS="0")
    address, end, token, *arguments = done.stdout.splitlines()
    assert (address, end) == ("10.0.0.1:20007", "1800000000")
    assert arguments == ["pretrain", "demo", "data.path=a b/$c*.fa"]
    assert re.fullmatch("[0-9a-f]{64}", token)
    assert [line for line in calls.splitlines() if token in line] == [f"token {token}"] * 2
    assert "srun --nodes=2 --ntasks=2 --exclude=n1" in calls


def test_the_job_asks_for_all_of_its_nodes_memory():
    head = SCRIPT.read_text().partition("\nset ")[0]  # sbatch reads no further.
    assert {"--exclusive", "--mem=0"} <= {*re.findall(r"(?m)^#SBATCH (\S+)$", head)}


def test_no_step_asks_for_the_whole_jobs_gpus(job):
    _, calls = job(STATUS="0", SLURM_GPUS="24")
    assert re.findall(r"(?m)^gpus (.*)", calls) == ["", ""]


def test_a_task_of_an_array_requeues_only_itself(job):
    _, calls = job(STATUS="4", SLURM_ARRAY_JOB_ID=JOB, SLURM_ARRAY_TASK_ID="3")
    assert re.findall(r"scontrol requeue (.*)", calls) == [f"{JOB}_3"]


def test_rays_files_lie_in_a_directory_that_is_closed_to_others(job):
    _, calls = job(STATUS="0")
    assert Path(re.search(r"--temp-dir=(\S+)", calls)[1]).parent == PRIVATE
    assert stat.S_IMODE(PRIVATE.stat().st_mode) == 0o700
