#!/usr/bin/env bash
# Checks that everything compiles for aarch64. It links and runs nothing.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
cd "$root"

target=aarch64-unknown-linux-gnu
if [[ ! -d $(rustc --print target-libdir --target $target) ]] && ! rustup target add $target; then
    [[ -z ${CI:-} ]] || fail "Rust's $target target cannot be installed"
    echo "skipped: Rust's $target target cannot be installed"
    exit
fi
cargo check --quiet --locked --workspace --all-targets --target $target
echo "ok  the workspace compiles for $target"
