#!/usr/bin/env bash
# Install the project, then train a small language model under torchrun, clip it, and report on its record.
# See --help for the flags.
# Without a GPU, `TRITON_INTERPRET=1 DISTCLIP_KERNELS=triton launch/demo.sh --steps 3` runs the Triton kernels.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment demo
# torch's CUDA builds bring Triton, and its CPU builds do not.
if [[ ${DISTCLIP_KERNELS:-} == triton && ${DISTCLIP_INSTALL:-1} != 0 ]] && ! python -c "import triton" 2>/dev/null; then
  echo "Installing Triton, which takes about 1 GB." >&2
  pip install --quiet --constraint "${DISTCLIP_CONSTRAINTS:-$root/launch/constraints.txt}" triton
fi
exec python "$root/examples/demo.py" "$@"
