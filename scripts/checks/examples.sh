#!/usr/bin/env bash
# Runs the examples. The Rust ones are taken from BIN_DIR if they were built there.
# usage: examples.sh BIN_DIR
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
use_build "${1:-}"

built=$bin
if [[ ! -x $built/examples/ping_pong || ! -x $built/weft-stand-ins ]]; then
    target=${CARGO_TARGET_DIR:-$root/target}
    cargo build --quiet --locked --manifest-path "$root/Cargo.toml" --target-dir "$target" \
        --workspace --bins --examples
    built=$target/debug
fi
examples=$built/examples
for program in client counters; do
    cc -Wall -Wextra -Werror -o "$scratch/$program" "$root/weft/examples/$program.c" -lfabric
done

# expect NAME PATTERN COMMAND...   The pattern is for its lines, sorted and joined by spaces.
expect() {
    local name=$1 pattern=$2 output
    shift 2
    output=$(timeout --kill-after 5 60 "$@" | sort | paste -sd ' ') || fail "$name on $FI_PROVIDER"
    [[ $output =~ ^$pattern$ ]] || fail "$name on $FI_PROVIDER printed: $output"
    echo "ok  $name on $FI_PROVIDER"
}

for provider in "${providers[@]}"; do
    export FI_PROVIDER=$provider
    replies="$provider: LOOM $provider: WARP $provider: WEFT"
    expect "short ping-pong" "$provider: 8 B in .*" "$examples/ping_pong" 8 1000
    expect "long ping-pong" "$provider: 3000000 B in .*" "$examples/ping_pong" 3000000 5
    expect "GPU transfer" "received 4194304 bytes .*" \
        env LD_LIBRARY_PATH="$("$built/weft-stand-ins" cuda)" "$examples/gpu_transfer"
    # It frees its caches as programs do, without waiting for the peer to unmap them.
    WEFT_STAND_IN_TOLERATE=free-while-imported expect "block list" "read: .* write: .*" \
        env LD_LIBRARY_PATH="$("$built/weft-stand-ins" cuda)" "$examples/block_list" cuda "$provider" 70 4099
    expect "sleeping server" "$replies" "$examples/sleeping_server"
    expect "C client" "$provider: hello" "$scratch/client" hello
    carrier=${provider#weft_}
    carrier=${carrier/weft/shm}
    traffic="${carrier}_operations=3 ${carrier}_bytes_sent=15 ${carrier}_bytes_received=15 .* errors=0"
    expect "C counters" " endpoint: $traffic .* rx_posted=1 .* peers: address=weft:[^ ]* fi_addr=0 $traffic .*" \
        "$scratch/counters"
    # One side links the crate, and the other loads the plugin.
    expect "Rust server with C clients" "$replies" "$examples/sleeping_server" "$scratch/client"
done
