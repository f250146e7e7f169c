# Sourced by the other scripts. `use_environment EXTRAS` installs the project into a virtual environment and enters it.
#   DISTCLIP_VENV         where the environment lives (default: .venv in the checkout)
#   DISTCLIP_CONSTRAINTS  pip constraints, which pin torch (default: launch/constraints.txt)
#   DISTCLIP_INSTALL      0 installs nothing, and uses DISTCLIP_VENV if it is set, else the python on the PATH
#   PYTHON                the interpreter that makes the environment (default: python3)
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
  local venv=${DISTCLIP_VENV:-$root/.venv} constraints=${DISTCLIP_CONSTRAINTS:-$root/launch/constraints.txt}
  local wanted extra missing=
  if [[ ${DISTCLIP_INSTALL:-1} == 0 ]]; then
    if [[ -n ${DISTCLIP_VENV:-} ]]; then
      if [[ ! -x $venv/bin/python ]]; then
        echo "DISTCLIP_VENV names $venv, which has no bin/python. Unset DISTCLIP_INSTALL to have it made." >&2
        exit 2
      fi
      PATH=$(cd "$venv" && pwd)/bin:$PATH
    fi
    export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
    return
  fi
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
  for extra in ${1//,/ }; do
    [[ -e $venv/distclip-extras-$extra ]] || missing=yes
  done
  if [[ -n $missing ]]; then
    echo "Installing distclip[$1] into $venv. The first time takes a few minutes." >&2
    "$venv/bin/pip" install --quiet --constraint "$constraints" --editable "${root}[$1]" 2>"$venv/pip.err" || {
      cat "$venv/pip.err" >&2
      exit 1
    }
    echo "$wanted" >"$venv/distclip-installed"
    for extra in ${1//,/ }; do
      touch "$venv/distclip-extras-$extra"
    done
  fi
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}

# `put_first NAME` installs the pins of launch/NAME.txt into a folder that comes first on the path. torch stays as it is.
put_first() {
  local pins=$root/launch/$1.txt folder=${DISTCLIP_VENV:-$root/.venv}/pinned/$1
  if ! cmp -s "$pins" "$folder/installed.txt"; then
    rm -rf "$folder"
    python -m pip install --quiet --no-deps --no-compile --target "$folder" --requirement "$pins"
    cp "$pins" "$folder/installed.txt"
  fi
  PYTHONPATH=$(cd "$folder" && pwd)${PYTHONPATH:+:$PYTHONPATH}
  export PYTHONPATH
}
