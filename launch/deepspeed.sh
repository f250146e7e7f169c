#!/usr/bin/env bash
# Run the tests that need DeepSpeed, on CPU. Options go to pytest.
# It gets a folder of its own, since accelerate and transformers act differently once they can import it.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment test
put_first deepspeed
exec "$root/launch/test.sh" -m long -k deepspeed "$@"
