# Sourced by the other scripts. `use_environment EXTRAS` installs the project into a virtual environment and enters it.
#   DISTCLIP_VENV         where the environment lives (default: .venv in the checkout)
#   DISTCLIP_CONSTRAINTS  pip constraints, which pin torch (default: launch/constraints.txt)
#   PYTHON                the interpreter that makes the environment (default: python3)
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
  local venv=${DISTCLIP_VENV:-$root/.venv} constraints=${DISTCLIP_CONSTRAINTS:-$root/launch/constraints.txt} wanted
  if [[ ! -r $constraints ]]; then
    echo "DISTCLIP_CONSTRAINTS names $constraints, which cannot be read." >&2
    exit 2
  fi
  [[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
  venv=$(cd "$venv" && pwd)
  wanted=$({ echo "$root"; cat "$root/pyproject.toml" "$constraints"; } | cksum)
  if [[ $(cat "$venv/distclip-installed" 2>/dev/null) != "$wanted" ]]; then
    rm -f "$venv"/distclip-extras-*
  fi
  if [[ ! -e $venv/distclip-extras-$1 ]]; then
    echo "Installing distclip[$1] into $venv. The first time takes a few minutes." >&2
    "$venv/bin/pip" install --quiet --constraint "$constraints" --editable "${root}[$1]" 2>"$venv/pip.err" || {
      cat "$venv/pip.err" >&2
      exit 1
    }
    echo "$wanted" >"$venv/distclip-installed"
    touch "$venv/distclip-extras-$1"
  fi
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}
