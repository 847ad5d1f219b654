#!/usr/bin/env bash
# Replays a report against swamp: a checkout that spelled the S3 endpoint differently saw an empty
# datastore and started a history of its own. Exits non-zero on a fork.
set -euo pipefail
# shellcheck source=scripts/lib/binaries.sh
source "$(dirname "$0")/lib/binaries.sh"
need_product dev
if [[ -z ${TESTKIT_ENDPOINT:-} ]]; then
  need_testkit dev
  exec "$TESTKIT_BIN" with-s3 -- "$repository/scripts/repro_endpoint.sh"
fi

cd "${TESTKIT_DIR:?}"
proxied="s3://$TESTKIT_BUCKET/team?endpoint=$TESTKIT_PROXY_ENDPOINT"
direct="s3://$TESTKIT_BUCKET/team?endpoint=$TESTKIT_ENDPOINT"

say() { printf '\n# %s\n' "$*"; }

fork() {
  echo "FORK: $*" >&2
  exit 1
}

# Usage: turn read|write CHECKOUT URL SQL
turn() {
  local db=$2/commits.db
  "$SWAMP_SIDECAR_BIN" "$1" --db "$db" --replica "$3" -- sqlite3 -cmd '.timeout 5000' "$db" "$4"
}

# Usage: write CHECKOUT URL NOTE
write() {
  turn write "$1" "$2" "create table if not exists notes(note); insert into notes values('$3')"
  echo "$1 wrote $3"
}

# Usage: expect CHECKOUT URL NOTES
expect() {
  local notes
  notes=$(turn read "$1" "$2" "select note from notes" | paste -sd ' ' -) || true
  echo "$1 reads: $notes"
  [[ $notes == "$3" ]] || fork "$1 should read: $3"
}

# Prints each lineage with its root, straight from the emulator, which asks for no signature.
lineages() {
  python3 - "$TESTKIT_ENDPOINT/$TESTKIT_BUCKET" <<'PYTHON'
import json, re, sys, urllib.request

get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
listing = get(sys.argv[1] + "?list-type=2&prefix=team/_control/lineage/").read().decode()
for key in re.findall(r"<Key>([^<]*/started\.json)</Key>", listing):
    start = json.load(get(f"{sys.argv[1]}/{key}"))
    print(f"  lineage {start['fence']} follows {start.get('follows', 'none')}, root {start['replicaRoot']}")
PYTHON
}

expect_one_lineage() {
  local found
  found=$(lineages)
  printf 'the bucket holds\n%s\n' "$found"
  [[ $(grep -c lineage <<<"$found") == 1 ]] || fork "there should be one lineage"
}

say "A writer goes through the proxy, $TESTKIT_PROXY_ENDPOINT, and writes three times."
for note in one two three; do write writer "$proxied" "$note"; done
expect_one_lineage

say "A clone with the same spelling sees all three."
expect clone "$proxied" "one two three"

say "A clone that goes direct, to $TESTKIT_ENDPOINT, sees them too, and starts nothing by reading."
before=$(lineages)
expect direct "$direct" "one two three"
[[ $(lineages) == "$before" ]] || fork "a read changed the lineages"
expect_one_lineage

say "It writes."
write direct "$direct" four
expect_one_lineage

say "The writer writes again, on top of that."
write writer "$proxied" five
expect_one_lineage

say "Everybody has one history."
expect writer "$proxied" "one two three four five"
expect clone "$proxied" "one two three four five"
expect direct "$direct" "one two three four five"
