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
    local start=$SECONDS log verdict=passed
    log=$(mktemp --tmpdir="$logs" --suffix .log)
    "$@" >"$log" 2>&1 </dev/null || { verdict=FAILED && echo "$*" >>"$logs/failed"; }
    flock "$logs" cat <(echo "== $*") "$log" <(echo "== $verdict in $((SECONDS - start)) s")
}

# check NAME...   Runs those scripts of scripts/checks, one after the other.
check() {
    for name; do
        step "scripts/checks/$name.sh" "$built"
    done
}

suite() {
    step "$built/weft" test --builtin -p "$1" -p "$2"
}

scripts/setup.sh | tee "$logs/setup.log"
cargo build --locked --workspace --all-targets
built=${CARGO_TARGET_DIR:-$root/target}/debug

# These mostly wait or compile, so they run side by side.
waiting=(fault-cases two-hosts) brief=(alias efa-loss examples libfabric nixl unprivileged)
compiling=(released python aarch64)
(suite weft_shm weft && check "${brief[@]}") &
suite weft_tcp weft_efa &
(step cargo test --locked --workspace --no-fail-fast && check "${compiling[@]}" "${waiting[@]}") &
wait

# The processes of the others spin, and would slow each other many times over.
for script in scripts/checks/*.sh; do
    name=$(basename "$script" .sh)
    [[ " ${waiting[*]} ${brief[*]} ${compiling[*]} " == *" $name "* ]] || check "$name"
done

grep -h '^left out: ' "$logs"/*.log || true
[[ ! -s $logs/failed ]] || fail "$(paste -sd ';' "$logs/failed")"
echo "Every test that ran has passed."
