#!/usr/bin/env bash
# Run all GPU tests on one card, once for each kernel back end. Arguments go to pytest.
#   DISTCLIP_KERNELS   run this back end only (default: foreach, then triton)
#   DISTCLIP_FAILURES  the file that gets each failure as it happens (default: gpu-failures.txt in the checkout)
#   DISTCLIP_WORKERS   tests that run at once, each with up to 8 ranks (default: 6)
# DISTCLIP_INSTALL=0 uses an existing environment as it is: see environment.sh.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
failures=${DISTCLIP_FAILURES:-$root/gpu-failures.txt}
[[ $failures == /* ]] || failures=$PWD/$failures
use_environment test
cd "$root"

cards=${CUDA_VISIBLE_DEVICES-0}
export CUDA_VISIBLE_DEVICES=${cards%%,*}
python - <<'PYTHON'
import sys

import torch

if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no CUDA GPU. Check nvidia-smi, CUDA_VISIBLE_DEVICES and torch's build.")
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
PYTHON

: >"$failures"
failed=()
for kernels in ${DISTCLIP_KERNELS:-foreach triton}; do
  echo "== DISTCLIP_KERNELS=$kernels" | tee -a "$failures"
  DISTCLIP_KERNELS=$kernels python -m pytest -m gpu --numprocesses "${DISTCLIP_WORKERS:-6}" --dist worksteal \
    --failures="$failures" "$@" || failed+=("$kernels")
done
if ((${#failed[@]})); then
  echo "Failed with ${failed[*]}. See $failures." >&2
  exit 1
fi
