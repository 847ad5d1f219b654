# shellcheck shell=bash
# Sourced by the scripts. Each function builds a program, unless a variable already names one, and
# leaves its absolute path in that variable. The argument is a Cargo profile.

repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
PATH=$PATH:$repository/.cache/tools/bin

need_product() {
  SWAMP_SIDECAR_BIN=$(binary "${SWAMP_SIDECAR_BIN:-}" swamp-sidecar "$1") || exit
  export SWAMP_SIDECAR_BIN
}

# Also installs the servers that the kit starts.
need_testkit() {
  "$repository/scripts/peers" || exit
  TESTKIT_BIN=$(binary "${TESTKIT_BIN:-}" testkit "$1") || exit
  export TESTKIT_BIN
}

# Usage: binary GIVEN NAME PROFILE
binary() {
  local path=$1
  if [[ -z $path ]]; then
    path=$(cd "$repository" &&
      cargo build --locked --profile "$3" --bin "$2" --message-format json-render-diagnostics |
      sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')
  fi
  if [[ ! -x $path ]]; then
    echo "There is no $2 executable${1:+ at $1}." >&2
    return 1
  fi
  echo "$(cd "$(dirname "$path")" && pwd)/$(basename "$path")"
}
