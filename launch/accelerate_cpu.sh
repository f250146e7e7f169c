#!/usr/bin/env bash
# Run an accelerate script on several CPU processes: launch/accelerate_cpu.sh SCRIPT [ARGUMENT ...]
# `accelerate launch --cpu` would silently start one process, hence --multi_gpu with the CPU forced.
# Optional: NPROC (2) and MASTER_PORT (29500).
set -euo pipefail
ACCELERATE_USE_CPU=true exec accelerate launch --multi_gpu --num_processes "${NPROC:-2}" --num_machines 1 \
  --mixed_precision no --dynamo_backend no --main_process_port "${MASTER_PORT:-29500}" "$@"
