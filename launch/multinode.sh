#!/usr/bin/env bash
# Start this machine's share of a job. Run it on every machine, in an environment that has distclip:
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=first-host launch/multinode.sh examples/demo.py --wrapper hsdp
# Optional: MASTER_PORT (29500), and NPROC_PER_NODE (one rank for each GPU).
set -euo pipefail
exec torchrun \
  --nnodes "${NNODES:?set it to the number of machines}" \
  --node-rank "${NODE_RANK:-${SLURM_NODEID:?set NODE_RANK to the number of this machine, counted from 0}}" \
  --master-addr "${MASTER_ADDR:?set it to the address of the machine whose NODE_RANK is 0}" \
  --master-port "${MASTER_PORT:-29500}" \
  --nproc-per-node "${NPROC_PER_NODE:-gpu}" \
  "$@"
