#!/usr/bin/env bash
# Install what the tests need and run them. Arguments go to pytest.
# `-m quick` is the short subset, `-m long` is what is left out by default, and `-m ''` is everything.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment test
cd "$root"
# Each test starts up to 8 ranks, so more workers would only queue for the cores, or for the GPUs.
exec python -m pytest --numprocesses 2 --dist worksteal -m "not long" "$@"
