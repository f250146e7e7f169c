#!/usr/bin/env bash
# Run the tests on several torch releases, each in its own environment: launch/matrix.sh [VERSION ...]
set -euo pipefail
source "$(dirname "$0")/environment.sh"
(($#)) || set -- 2.9.1 2.13.0 2.14.1
failed=()
for version; do
  venv=${DISTCLIP_VENV:-$root/.venv}-torch-$version
  mkdir -p "$venv"
  echo "torch==$version" >"$venv/constraints.txt"
  echo "== torch $version"
  DISTCLIP_VENV=$venv DISTCLIP_CONSTRAINTS=$venv/constraints.txt "$root/launch/test.sh" -q || failed+=("$version")
done
if ((${#failed[@]})); then
  echo "Failed on torch ${failed[*]}" >&2
  exit 1
fi
