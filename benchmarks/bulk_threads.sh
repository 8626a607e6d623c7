#!/usr/bin/env bash
# Streams messages of 1 MiB on loopback in libfabric's fi_rdm_tagged_bw, on tcp and on weft_tcp with and
# without threads and encryption. Each process gets half of the cores. It prints MB/s for each round.
# usage: bulk_threads.sh BIN_DIR FABTESTS_BIN_DIR [ROUNDS]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../scripts/common.sh"
use_build "${1:-}"
program=${2:?give the folder of fi_rdm_tagged_bw}/fi_rdm_tagged_bw
export FI_TCP_IFACE=lo FI_WEFT_AUTH_KEY=benchmark
cores=$(nproc)
port=$((20000 + $$ % 9000))

# measure PROVIDER THREADS ENCRYPT
measure() {
    port=$((port + 1))
    local command=(env "FI_WEFT_TCP_THREADS=$2" "FI_WEFT_ENCRYPT=$3"
        timeout 20 "$program" -p "$1" -s 127.0.0.1 "-E=$port" -S 1048576 -I 2048 -w 128)
    taskset --cpu-list "0-$((cores / 2 - 1))" "${command[@]}" >/dev/null &
    local server=$!
    until grep -q ":$(printf %04X $port) 0*:0000 0A " /proc/net/tcp*; do
        kill -0 "$server" || fail "the server on $1 has ended"
        sleep 0.01
    done
    taskset --cpu-list "$((cores / 2))-$((cores - 1))" "${command[@]}" 127.0.0.1 | awk 'END { printf "%12.0f", $5 }'
    wait "$server"
}

printf '%12s' tcp weft_tcp "4 threads" encrypted "both"
for _ in $(seq "${3:-5}"); do
    echo
    measure tcp 0 no
    measure weft_tcp 0 no
    measure weft_tcp 4 no
    measure weft_tcp 0 yes
    measure weft_tcp 4 yes
done
echo
