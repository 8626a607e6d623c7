#!/usr/bin/env bash
# Installs what the tests need, and runs them all: the crates' own, the conformance suite, and
# every script in scripts/checks.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
cd "$root"

step() {
    local start=$SECONDS
    echo "== $*"
    "$@" || fail "$*"
    echo "== passed in $((SECONDS - start)) s"
}

step scripts/setup.sh
step cargo build --locked --workspace --lib --bins --examples
built=${CARGO_TARGET_DIR:-$root/target}/debug
export FI_WEFT_IFACE=lo
step cargo test --locked --workspace
step "$built/weft" test --builtin
for check in scripts/checks/*.sh; do
    step "$check" "$built"
done
