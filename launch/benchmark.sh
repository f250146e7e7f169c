#!/usr/bin/env bash
# Time distclip beside torch, on the GPUs that are found, else on CPU, and write tables and JSON.
#   launch/benchmark.sh [--torchtitan] [FLAG ...]          small models on real ranks; see --help for the flags
#   launch/benchmark.sh [--torchtitan] --gpu [FLAG ...]    large models on one card, against the H100 targets
# --torchtitan first installs torchtitan as one more contender, without the dependencies that clipping does not use.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment demo
if [[ ${1:-} == --torchtitan ]]; then
  shift
  put_first torchtitan
fi
if [[ ${1:-} == --gpu ]]; then
  exec python "$root/benchmarks/gpu.py" "${@:2}"
fi
exec python "$root/benchmarks/speed.py" "$@"
