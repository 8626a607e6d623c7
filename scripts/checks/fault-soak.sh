#!/usr/bin/env bash
# Soaks every provider side by side, as root so that links can be cut.
# However few the seconds, a soak has twelve rounds, among them one of each kind of fault.
# usage: fault-soak.sh BIN_DIR [SECONDS [SEED]]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
use_build "${1:-}"
require_root "the soak"

declare -A soaks
for provider in "${providers[@]}"; do
    as_root env FI_PROVIDER_PATH="$bin" "$bin/weft" test -p "$provider" --soak "${2:-1}" \
        --seed "${3:-0}" >"$scratch/$provider" 2>&1 &
    soaks[$provider]=$!
done

failed=()
for provider in "${!soaks[@]}"; do
    { wait "${soaks[$provider]}" && ! grep -q 'needs root' "$scratch/$provider"; } || failed+=("$provider")
    cat "$scratch/$provider"
done
((${#failed[@]} == 0)) || fail "the soak on ${failed[*]}"
