#!/usr/bin/env bash
# Shows that a change of hostname does not cost a checkout its sidecar.
#
# It starts a sidecar, rewrites the hostname in its presence.json as if the machine had been renamed
# since, and writes again and again. It fails if a write is refused or the sidecar's pid changes.
# Usage: scripts/repro_hostname.sh [WRITES]
set -euo pipefail
# shellcheck source=scripts/lib/binaries.sh
source "$(dirname "$0")/lib/binaries.sh"
need_product dev

writes=${1:-10}
dir=$(mktemp -d /tmp/swamp-hostname.XXXXXX)
export SWAMP_SIDECAR_PRIVATE_ROOT=$dir/private SWAMP_SIDECAR_IDLE_MS=300000
db=$dir/checkout/commits.db
presence=$dir/checkout/.commits.db-replication/presence.json

clean_up() {
  "$SWAMP_SIDECAR_BIN" shutdown --db "$db" >/dev/null 2>&1 || true
  rm -rf "$dir"
}
trap clean_up EXIT

# Usage: turn read|write DB SQL
turn() {
  "$SWAMP_SIDECAR_BIN" "$1" --db "$2" --replica "$dir/datastore" -- python3 -c 'import sqlite3, sys
for row in sqlite3.connect(sys.argv[1], isolation_level=None).execute(sys.argv[2]): print(*row)' "$2" "$3"
}

sidecar_pid() {
  sed -E 's/.*"supervisorPid":([0-9]+).*/\1/' "$presence" 2>/dev/null || echo none
}

turn write "$db" "create table t(x)"
first=$(sidecar_pid)
echo "Sidecar $first is running."

sed -E 's/"(host|hostname)":"[^"#]*/"\1":"before-the-rename/g' "$presence" >"$presence.new"
mv "$presence.new" "$presence"
grep -q '"hostname":"before-the-rename".*"host":"before-the-rename' "$presence"
echo "Its presence.json now names the host before-the-rename; this machine is $(uname -n)."

failures=0
TIMEFORMAT=%3R
for ((n = 1; n <= writes; n++)); do
  outcome=ok
  seconds=$({ time turn write "$db" "insert into t values ($n)" 2>"$dir/error"; } 2>&1) || outcome=REFUSED
  pid=$(sidecar_pid)
  [[ $outcome != ok || $pid == "$first" ]] || outcome=REPLACED
  printf 'write %2d  %-8s  %s s  sidecar %s\n' "$n" "$outcome" "$seconds" "$pid"
  cat "$dir/error" >&2
  [[ $outcome == ok ]] || failures=$((failures + 1))
done

rows=$(turn read "$dir/other/commits.db" "select count(*) from t")
echo "Another checkout reads $rows of $writes rows."
[[ $failures == 0 && $rows == "$writes" ]]
