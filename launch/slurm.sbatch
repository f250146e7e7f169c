#!/usr/bin/env bash
#SBATCH --job-name=distclip
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=00:30:00
# From the checkout's root, in an environment that has distclip:
#   sbatch --nodes=4 launch/slurm.sbatch examples/demo.py --wrapper hsdp
set -euo pipefail
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NNODES=$SLURM_JOB_NUM_NODES MASTER_ADDR=${hosts%%$'\n'*}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# Slurm runs a copy of this file from its spool, so the recipe is found from where the job was submitted.
# In Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task, and all ranks of a node would share one core.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" "$SLURM_SUBMIT_DIR/launch/multinode.sh" "$@"
