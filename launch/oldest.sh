#!/usr/bin/env bash
# Run the integrations' tests on the oldest supported frameworks. Options go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment test

# The newest huggingface_hub registers a pytest plugin, which the old one that hides it lacks.
tests=("$root/launch/test.sh" -p no:huggingface_hub "$@") status=0
trainer=(tests/integrations/test_with_transformers.py tests/integrations/test_dropping.py::test_with_transformers)
export DISTCLIP_TEST_OLDEST=1
put_first oldest-frameworks
"${tests[@]}" tests/integrations "${trainer[@]/#/--deselect=}" || status=$?
put_first oldest-for-trainer
"${tests[@]}" "${trainer[@]}" || status=$?
exit "$status"
