#!/bin/bash
# Runs workflows/full_study.py on a Ray cluster made of this allocation, and exits with its code:
#
#   sbatch --nodes=4 --cpus-per-task=32 --gpus-per-node=4 --mem=200G cluster/slurm.sbatch paper --out runs/paper
#
# NBL_PYTHON   the Python that has libnbl; by default the checkout's .venv, or else python3
# NBL_HEAD_IP  the first node's address; by default the one that it reaches the second node from
#
#SBATCH --job-name=nbl
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -euo pipefail

readonly MOST_REQUEUES=50

# $0 is a spooled copy of this script.
script=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=\(.*slurm\.sbatch\).*/\1/p')
root=$(dirname "$(dirname "${script:-cluster/slurm.sbatch}")")
python=${NBL_PYTHON:-$([[ -x $root/.venv/bin/python ]] && echo "$root/.venv/bin/python" || echo python3)}
mapfile -t others < <(scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -vxF "$SLURMD_NODENAME")

state=$(mktemp -d)
head='' study='' out_of_time=''
stop() {
    trap '' TERM USR1
    rm -f "$state/address"
    # Only this job's steps and this script's children.
    ((${#others[@]} == 0)) || scancel --signal=TERM "$SLURM_JOB_ID" 2>/dev/null || true
    [[ -z $head ]] || kill "$head" 2>/dev/null || true
    wait
    rm -rf "$state"
}
# shellcheck disable=SC2317 # Called from the traps.
interrupt() { [[ -z $study ]] || kill "$study" 2>/dev/null || true; }
trap stop EXIT
trap 'interrupt; exit 143' TERM
trap 'out_of_time=1; interrupt' USR1

export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$state/token
ip=${NBL_HEAD_IP:-$("$python" "$root/cluster/slurm_steps.py" head-ip "${others[@]:0:1}")}
"$python" "$root/cluster/start_ray.py" --listen "$ip" --ready-file "$state/address" \
    --port=0 --include-dashboard=false >"$state/head.log" 2>&1 &
head=$!
until [[ -s $state/address ]]; do
    kill -0 "$head" 2>/dev/null || { cat "$state/head.log" >&2; exit 1; }
    sleep 0.2
done
RAY_ADDRESS=$(<"$state/address")
export RAY_ADDRESS

# A step would inherit --gpus=N, and ask one node for the whole job's GPUs.
declare -A gpus
if [[ -n ${SLURM_GPUS:-} ]]; then
    while read -r node count; do gpus[$node]=$count; done < <("$python" "$root/cluster/slurm_steps.py" gpus-by-node)
fi

# The token travels on standard input, so it is in no command line and on no shared disk.
for node in "${others[@]}"; do
    srun --nodes=1 --ntasks=1 --nodelist="$node" --whole --export=ALL ${gpus[$node]:+"--gpus=${gpus[$node]}"} \
        "$python" "$root/cluster/start_ray.py" --join "$RAY_ADDRESS" --token-from-stdin \
        <"$state/token" >"$state/$node.log" 2>&1 ||
        { [[ ! -e $state/address ]] || { echo "Ray ended early on $node:"; tail "$state/$node.log"; }; } &
done
"$python" "$root/cluster/slurm_steps.py" await-nodes "$SLURM_JOB_NUM_NODES"

code=130
if [[ -z $out_of_time ]]; then
    "$python" "$root/workflows/full_study.py" "$@" &
    study=$!
    # A trapped signal ends a wait early.
    while code=0 && { wait "$study" || code=$?; } && kill -0 "$study" 2>/dev/null; do :; done
    wait "$study" || code=$?
fi

# Any code but 0 counts, since an interrupted study can also end with 1 while it disconnects from Ray.
if [[ -n $out_of_time ]] && ((code != 0 && ${SLURM_RESTART_COUNT:-0} < MOST_REQUEUES)); then
    echo "The time limit is near: requeueing, to carry on from the cache."
    stop
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
