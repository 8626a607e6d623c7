#!/usr/bin/env bash
# Runs libfabric's own fi_info and fi_pingpong on every name, under libfabric 1.17 and 2.6.
# usage: libfabric.sh BIN_DIR
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
use_build "${1:-}"

# Only libfabric is to come from the conda environment. It finds its own dependencies.
newer=(env "LD_PRELOAD=$tools/openmpi5/lib/libfabric.so.1")
free_port() {
    python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

check() {
    local version=$1 provider=$2 port server
    shift 2
    grep -q "^libfabric: $version" < <("$@" fi_info --version) || fail "this is not libfabric $version"
    grep -qx "provider: $provider" < <("$@" fi_info -p "$provider") || fail "$provider is not listed"
    grep -aq FI_WEFT_UNEXPECTED_LIMIT < <("$@" fi_info -e) || fail "the settings are not listed"

    port=$(free_port)
    local pingpong=(timeout 60 "$@" fi_pingpong -p "$provider" -e rdm -c -I 10)
    "${pingpong[@]}" -B "$port" >"$scratch/server" 2>&1 &
    server=$!
    until ss -Hltn "sport = $port" | grep -q .; do
        kill -0 "$server" || fail "fi_pingpong did not start: $(cat "$scratch/server")"
        sleep 0.05
    done
    "${pingpong[@]}" -P "$port" 127.0.0.1 >"$scratch/client" 2>&1 || fail "$(cat "$scratch/client")"
    wait "$server" || fail "$(cat "$scratch/server")"
    grep -q '^1m ' "$scratch/client" || fail "fi_pingpong did not reach 1 MiB"
    echo "ok  libfabric $version $provider"
}

for provider in "${providers[@]}"; do
    check 1.17 "$provider" env
done
has_conda "libfabric 2.6" || exit 0
for provider in "${providers[@]}"; do
    check 2.6 "$provider" "${newer[@]}"
done
