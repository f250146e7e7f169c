#!/usr/bin/env bash
# Run the tests on several torch releases, each in its own environment: launch/matrix.sh [VERSION ...]
# On each, all tests run with the newest frameworks, and the integrations' tests again with the oldest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
(($#)) || set -- 2.9.1 2.13.0 2.16.0
base=${DISTCLIP_VENV:-$root/.venv} failed=()
for version; do
  export DISTCLIP_VENV=$base-torch-$version DISTCLIP_CONSTRAINTS=$base-torch-$version/constraints.txt
  mkdir -p "$DISTCLIP_VENV"
  echo "torch==$version" >"$DISTCLIP_CONSTRAINTS"
  # The interpreter of this release's Triton fails on a newer numpy.
  [[ $version != 2.9.* ]] || echo "numpy<2.4" >>"$DISTCLIP_CONSTRAINTS"
  echo "== torch $version, newest frameworks"
  "$root/launch/test.sh" -q -m "" || failed+=("$version/newest")
  echo "== torch $version, oldest frameworks"
  "$root/launch/oldest.sh" -q || failed+=("$version/oldest")
done
if ((${#failed[@]})); then
  echo "Failed on torch ${failed[*]}" >&2
  exit 1
fi
