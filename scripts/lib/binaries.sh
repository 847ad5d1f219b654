# shellcheck shell=bash
# Sourced by the scripts. Each function builds a program, unless a variable already names one, and
# leaves its absolute path in that variable. The arguments are a Cargo profile and any more flags.

repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
PATH=$PATH:$repository/.cache/tools/bin

need_product() {
  SWAMP_SIDECAR_BIN=$(artifact "${SWAMP_SIDECAR_BIN:-}" swamp-sidecar "$@" --bin swamp-sidecar) || exit
  export SWAMP_SIDECAR_BIN
}

# With every library as a target, and not one package, it shares the product's dependencies.
need_extension() {
  library_suffix=so
  [[ $(uname) != Darwin ]] || library_suffix=dylib
  SWAMP_SIDECAR_EXTENSION=$(artifact "${SWAMP_SIDECAR_EXTENSION:-}" "liblitestream_vfs.$library_suffix" "$@" --lib) || exit
  export SWAMP_SIDECAR_EXTENSION
}

# Also installs the servers that the kit starts.
need_testkit() {
  "$repository/scripts/peers" || exit
  TESTKIT_BIN=$(artifact "${TESTKIT_BIN:-}" testkit "$@" --bin testkit) || exit
  export TESTKIT_BIN
}

# Usage: artifact GIVEN FILE_NAME PROFILE CARGO_FLAG...
artifact() {
  local path=$1
  if [[ -z $path ]]; then
    path=$(cd "$repository" &&
      cargo build --locked --message-format json-render-diagnostics --profile "${@:3}" |
      sed -n 's|.*"filenames":\["\([^"]*/'"$2"'\)".*|\1|p')
  fi
  if [[ ! -f $path ]]; then
    echo "There is no $2${1:+ at $1}." >&2
    return 1
  fi
  echo "$(cd "$(dirname "$path")" && pwd)/$(basename "$path")"
}
