#!/bin/bash
# One node on each machine of the allocation, and the trainer on the first. Submit it from a folder
# that all of them see, with lossfleet's environment active:
#
#     sbatch examples/slurm.sbatch                       # the demo
#     sbatch --nodes=8 examples/slurm.sbatch train.py    # a script that calls lossfleet.connect()
#
# For a trainer on a GPU machine of its own, submit slurm_gpu.sbatch.
#
#SBATCH --job-name=lossfleet
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=00:30:00
#SBATCH --no-kill
set -euo pipefail

# The job gets a key and a folder of announcements that no other job shares.
job=$(mktemp -d "$PWD/.lossfleet-$SLURM_JOB_ID-XXXX")
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$job"' EXIT
export LOSSFLEET_KEY_FILE="$job/key" LOSSFLEET_ADDRESS="dir:$job/nodes"
lossfleet keygen

# In a heterogeneous job, the nodes get the second component. Their step must outlive a machine that
# fails, a node that crashes and a node that has drained. Not every cluster confines a task to its
# cores, so the count is spelled out. Port 0 picks a free port, since jobs may share a machine.
cores=${SLURM_CPUS_PER_TASK_HET_GROUP_1:-$SLURM_CPUS_PER_TASK}
srun ${SLURM_HET_SIZE:+--het-group=1} --cpus-per-task="$cores" \
    --no-kill --kill-on-bad-exit=0 --wait=0 \
    lossfleet serve --listen 0.0.0.0:0 --workers "$cores" --announce "$job/nodes" &
nodes=$!

# Importing torch from a shared file system can take longer than connect() waits.
until compgen -G "$job/nodes/*" >/dev/null; do
    kill -0 "$nodes" 2>/dev/null || { echo "no node could start" >&2; exit 1; }
    sleep 1
done

# As a step, so that sbatch's --signal reaches it.
(($#)) || set -- examples/forecast.py
cores=${SLURM_CPUS_PER_TASK_HET_GROUP_0:-$SLURM_CPUS_PER_TASK}
srun --overlap --nodes=1 --ntasks=1 --relative=0 --cpus-per-task="$cores" python "$@"
