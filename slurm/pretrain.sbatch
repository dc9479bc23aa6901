#!/bin/bash
# sbatch --nodes=4 --gpus-per-node=8 slurm/pretrain.sbatch RECIPE [key=value ...]
#
# Starts Ray on the allocation and runs `orchestra pretrain`. A run that reaches the time limit
# saves, and the job is requeued to resume it. Submit it with Orchestra's environment active.
#
#SBATCH --job-name=orchestra
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -euo pipefail
readonly STOPPED=4 START_S=300 MOST_REQUEUES=100

address=$(scontrol --oneliner show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\K\S+')
port=$((20000 + SLURM_JOB_ID % 10000))
# Ray opens its own directories to every user, so they lie inside a closed one.
private=/tmp/orchestra-$SLURM_JOB_ID
# The token travels in the environment, where other users cannot read it.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_ADDRESS=$address:$port RAY_USAGE_STATS_ENABLED=0
if [ -z "${SLURM_JOB_END_TIME:-}" ]; then # Older Slurms do not set it.
  SLURM_JOB_END_TIME=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)
  export SLURM_JOB_END_TIME
fi
ulimit -n "$(ulimit -Hn)"
unset SLURM_GPUS # srun would ask each step, even the head's, for all of `sbatch --gpus`.

# start_ray COUNT WHERE [RAY_OPTION ...]
start_ray() {
  # shellcheck disable=SC2016 # Each node makes its own directory, and counts its own CPUs.
  srun --nodes="$1" --ntasks="$1" "$2" --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0 \
    bash -ec 'mkdir -p -m 700 "$0"
      [[ -O $0 && ! -L $0 ]] || { echo "$0 belongs to another user. Submit again." >&2; exit 1; }
      exec ray start --block --num-cpus="$SLURM_CPUS_ON_NODE" "$@"' "$private" "${@:3}" \
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 >/dev/null &
}

start_ray 1 --nodelist="$SLURMD_NODENAME" \
  --head --port="$port" --include-dashboard=false --temp-dir="$private/ray"
head_step=$!
until ray health-check --address="$RAY_ADDRESS" 2>/dev/null; do
  if ((SECONDS > START_S)) || ! kill -0 "$head_step" 2>/dev/null; then
    echo "Ray did not start on $SLURMD_NODENAME. See $private/ray there." >&2
    exit 1
  fi
  sleep 1
done
if ((SLURM_JOB_NUM_NODES > 1)); then
  start_ray $((SLURM_JOB_NUM_NODES - 1)) --exclude="$SLURMD_NODENAME" --address="$RAY_ADDRESS"
fi

timeout "$START_S" python - <<'END' || echo "Not every node has joined. Going on with the rest." >&2
import os, time, ray

ray.init(logging_level="ERROR")
while len(ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(1)
END

# After SIGTERM the job's fate is Slurm's: scancel ends it, and pre-emption requeues it.
signalled=false
trap 'signalled=true' TERM
status=0
orchestra pretrain "$@" || status=$?
if ((status == STOPPED && ${SLURM_RESTART_COUNT:-0} < MOST_REQUEUES)) && ! $signalled; then
  # One task of an array has the array's own id, which would requeue them all.
  task=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
  scontrol requeue "${task:-$SLURM_JOB_ID}"
fi
exit "$status"
