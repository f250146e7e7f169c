#!/usr/bin/env bash
# Run the tests that need torchtitan, on CPU. Options go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment test
put_first torchtitan
exec "$root/launch/test.sh" -m long tests/integrations/test_with_torchtitan.py "$@"
