#!/usr/bin/env bash
# Runs the fault cases that need root, where a skip is a failure, and tries mistyped settings.
# usage: fault-cases.sh BIN_DIR
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
use_build "${1:-}"
require_root "the privileged fault cases and mistyped settings"

privileged() {
    local log=$scratch/$BASHPID
    as_root env FI_PROVIDER_PATH="$bin" "$bin/weft" test "$@" | tee "$log"
    grep -q ' 0 failed, 0 skipped$' "$log" || fail "a case that needs root did not run"
}

# These mostly wait for timeouts, each in network namespaces of its own.
jobs=()
for provider in weft weft_tcp weft_efa; do
    privileged -p "$provider" cut_link bridge_is_passed_over host/only_ host/clients_ &
    jobs+=($!)
done
privileged -p weft_tcp session/hosts_ interface/hosts_ &
jobs+=($!)
privileged -p weft_tcp lane/hosts_ &
jobs+=($!)
privileged -p weft_efa session/hosts_ interface/hosts_ --skip sender_ends &
jobs+=($!)
privileged other_user dev_shm_is_full pid_in_two_namespaces nested_pid_namespace
privileged -p weft -p weft_shm host/no_network host/containers
for job in "${jobs[@]}"; do wait "$job"; done

for setting in UNEXPECTED_LIMIT=64q STATS=maybe TIMEOUT=soon NET=udp IFACE=nowhere IFACE=10.0.0.0/33 PORTS=9-8; do
    if env "FI_WEFT_$setting" fi_info -p weft >"$scratch/log" 2>&1; then
        fail "FI_WEFT_$setting was accepted"
    fi
    grep -q "FI_WEFT_${setting%=*} is \"${setting#*=}\"" "$scratch/log" || fail "FI_WEFT_$setting was not named"
done
FI_WEFT_TIMOUT=5 fi_info -p weft >"$scratch/log" 2>&1
grep -q "FI_WEFT_TIMOUT is not a setting" "$scratch/log" || fail "a mistyped name went unnoticed"
for setting in UNEXPECTED_LIMIT={64k,64K,64KiB} CROSS_COPY={0,no,Off,FALSE}; do
    env "FI_WEFT_$setting" fi_info -p weft >/dev/null || fail "FI_WEFT_$setting was refused"
done
echo "ok  mistyped settings are named"
