#!/usr/bin/env bash
# Time distclip beside torch, on the GPUs that are found, else on CPU, and write a table, JSON and a plot.
#   launch/benchmark.sh [--torchtitan] [FLAG ...]    see --help for the flags
# --torchtitan first installs torchtitan as one more contender, without the dependencies that clipping does not use.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment demo
if [[ ${1:-} == --torchtitan ]]; then
  shift
  pip install --quiet --no-deps torchtitan==0.3.0
  pip install --quiet tyro docstring_parser typeguard spmd_types==0.2.3
fi
exec python "$root/benchmarks/speed.py" "$@"
