#!/usr/bin/env bash
# Installs what the tests need, and runs them all: the crates' own, the conformance suite, and
# every script in scripts/checks. It ends with a list of what failed and what it had to leave out.
# With --quick it installs nothing, and runs the suite's cases for the common calls.
# usage: test.sh [--quick]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
cd "$root"
export FI_WEFT_IFACE=lo

case "$#:${1:-}" in
0:) ;;
1:--quick)
    exec cargo run --locked --profile quick -p weft-fabtests -- test --builtin -p weft -p weft_tcp -p weft_efa \
        message/ matching/ peek/ cancel/ rma/ atomic/ counter/ completion/
    ;;
*) fail "usage: $0 [--quick]" ;;
esac

logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
touch "$logs/failed"

# Runs a command, and prints its output in one piece when it has ended.
step() {
    local start=$SECONDS log=$logs/$BASHPID.log verdict=passed
    "$@" >"$log" 2>&1 </dev/null || { verdict=FAILED && echo "$*" >>"$logs/failed"; }
    flock "$logs" cat <(echo "== $*") "$log" <(echo "== $verdict in $((SECONDS - start)) s")
}

# Most steps mostly wait, so two run at a time.
start() {
    while (($(jobs -pr | wc -l) >= 2)); do wait -n; done
    step "$@" &
}

scripts/setup.sh | tee "$logs/setup.log"
cargo build --locked --workspace --all-targets
built=${CARGO_TARGET_DIR:-$root/target}/debug

start "$built/weft" test --builtin
start cargo test --locked --workspace --no-fail-fast
for check in scripts/checks/*.sh; do
    [[ $check == */package.sh ]] || start "$check" "$built"
done
wait
# It installs Weft for a moment, which no other check may see.
start scripts/checks/package.sh "$built"
wait

grep -h '^left out: ' "$logs"/*.log || true
[[ ! -s $logs/failed ]] || fail "$(paste -sd ';' "$logs/failed")"
echo "Every test that ran has passed."
