#!/usr/bin/env bash
# Install the project, then train a small language model under torchrun and clip it. See --help for the flags.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment demo
exec python "$root/examples/demo.py" "$@"
