#!/usr/bin/env bash
# Run the integrations' tests on the oldest supported frameworks. Options go to pytest.
# They are installed into folders that come first on the path, so that torch is not installed again.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment test
folders=${DISTCLIP_VENV:-$root/.venv}/oldest
mkdir -p "$folders"
folders=$(cd "$folders" && pwd)

put_first() {
  local pins=$root/launch/oldest-$1.txt folder=$folders/$1
  if ! cmp -s "$pins" "$folder/installed.txt"; then
    rm -rf "$folder"
    python -m pip install --quiet --no-deps --no-compile --target "$folder" --requirement "$pins"
    cp "$pins" "$folder/installed.txt"
  fi
  export PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH}
}

# The newest huggingface_hub registers a pytest plugin, which the old one that hides it lacks.
tests=("$root/launch/test.sh" -p no:huggingface_hub "$@") status=0
trainer=(tests/integrations/test_with_transformers.py tests/integrations/test_dropping.py::test_with_transformers)
export DISTCLIP_TEST_OLDEST=1
put_first frameworks
"${tests[@]}" tests/integrations "${trainer[@]/#/--deselect=}" || status=$?
put_first for-trainer
"${tests[@]}" "${trainer[@]}" || status=$?
exit "$status"
