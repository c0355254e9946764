#!/bin/bash
# sbatch [SLURM OPTIONS] train.sbatch CONFIG.toml RUN_DIR [OVERRIDES]
#
# Redis, Ray's head and the command run on the first node. Every node offers its GPUs to Ray.
#SBATCH --job-name=afresh
#SBATCH --nodes=2
#SBATCH --gres=gpu:4
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -euo pipefail

fail() {
  echo "$1" >&2
  exit 1
}

secret() {
  od -An -N32 -tx1 /dev/urandom | tr -d ' \n'
}

# await WHAT PID CHECK...
await() {
  local deadline=$((SECONDS + 300))
  until "${@:3}" >/dev/null 2>&1; do
    kill -0 "$2" 2>/dev/null || fail "$1 ended while starting."
    ((SECONDS < deadline)) || fail "$1 did not start in 300 s."
    sleep 1
  done
}

end_children() {
  # shellcheck disable=SC2046 # one word for each process
  kill $(jobs -p) 2>/dev/null || true
  wait
}

[[ $# -ge 2 && $2 != -* ]] || fail "Usage: sbatch train.sbatch CONFIG.toml RUN_DIR [OVERRIDES]"
config=$1
run_dir=$(realpath -m "$2")
shift 2
redis=$(command -v redis-server || command -v valkey-server) || fail "Put redis-server or valkey-server on PATH."
head=${AFRESH_HEAD_HOST:-$(hostname)}
trap end_children EXIT

# Both secrets are new at each start, and travel only in the environment and on stdin.
password=$(secret)
RAY_AUTH_TOKEN=$(secret)
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export AFRESH_REDIS_URL=redis://:$password@$head:6380

"$redis" - < <(
  printf '%s\n' "port 6380" "requirepass $password" "maxmemory-policy noeviction" 'save ""' "appendonly no"
) &
await Redis $! python -c 'import os, redis; redis.from_url(os.environ["AFRESH_REDIS_URL"]).ping()'

# /tmp/ray may belong to another user.
ray start --head --port=6379 --temp-dir="/tmp/afresh-$SLURM_JOB_ID" --include-dashboard=false --block &
await "Ray's head" $! ray health-check --address="$head:6379"

if ((SLURM_JOB_NUM_NODES > 1)); then
  others=$((SLURM_JOB_NUM_NODES - 1))
  # The run survives a lost node, so its loss must not end the step on the others.
  srun --nodes="$others" --ntasks="$others" --ntasks-per-node=1 --exclude="$SLURMD_NODENAME" \
    --cpu-bind=none --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0 \
    ray start --address="$head:6379" --block &
  # afresh's defaults follow from the GPUs that it sees at the start.
  await "Ray on the other nodes" $! python -c \
    'import ray, sys; ray.init(sys.argv[1]); sys.exit(len(ray.nodes()) < int(sys.argv[2]))' \
    "$head:6379" "$SLURM_JOB_NUM_NODES"
fi

afresh train "$config" --run.dir "$run_dir" --cluster.address "$head:6379" --monitor.port 8780 "$@" &
train=$!

# USR1 warns of the time limit. It is passed on once: a second SIGTERM would not wait for the checkpoint.
out_of_time=false
trap '$out_of_time || kill -TERM "$train" 2>/dev/null || true; out_of_time=true' USR1
while kill -0 "$train" 2>/dev/null; do
  wait "$train" || true # a trapped signal ends the wait early
done
wait "$train"

if $out_of_time; then
  scontrol requeue "$SLURM_JOB_ID"
fi
