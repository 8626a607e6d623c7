#!/usr/bin/env bash
# Runs weft_efa on the stand-in EFA card: against itself, and against libfabric's own efa.
# usage: efa-card.sh BIN_DIR [LIB_DIR]   LIB_DIR holds libfabric 2.6 with efa; by default conda-forge's.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=prov-efa/stand-ins/install.sh
source "$root/prov-efa/stand-ins/install.sh"
restart_in_own_network "$@"
ip link set lo up
# The card's receiver is not ready once this many packets wait.
sysctl -qw net.unix.max_dgram_qlen=200
use_build "${1:-}"
upstream=${2:-$tools/openmpi5/lib}
[[ -e $upstream/libfabric.so.1 ]] || fail "there is no libfabric in $upstream"

cc -O1 -Wall -Werror -o "$scratch/exchange" "$root/prov-efa/tests/exchange.c" -lfabric
use_stand_in_card "$scratch"
export FI_WEFT_EFA_DEVICE=card
export FI_EFA_USE_DATA_PATH_DIRECT=0 FI_EFA_ENABLE_SHM_TRANSFER=0 FI_EFA_USE_DEVICE_RDMA=1
log=$scratch/log

# exchange PROVIDER PROVIDER COUNTER...   Weft must have moved each counter.
exchange() {
    FI_WEFT_STATS=1 "$scratch/exchange" "$1" "$2" >"$log" 2>&1 || {
        cat "$log"
        fail "$1 and $2 did not exchange traffic"
    }
    for counter in "${@:3}"; do
        grep -q "efa_$counter=[1-9]" "$log" || fail "$1 and $2 never used $counter"
    done
}

LD_LIBRARY_PATH+=:$upstream exchange weft_efa efa eager medium long_cts long_read reordered
LD_LIBRARY_PATH+=:$upstream FI_EFA_USE_DEVICE_RDMA=0 WEFT_STAND_IN_CARD_FAULTS=old \
    exchange weft_efa efa eager medium long_cts
echo "ok  weft_efa and libfabric's efa exchange messages, RMA and atomics"
exchange weft_efa weft_efa eager medium long_cts long_read reordered

FI_LOG_LEVEL=warn WEFT_STAND_IN_CARD_FAULTS=mute "$scratch/exchange" weft_efa weft_efa >"$log" 2>&1 &&
    fail "a mute card was used"
grep -q "failed its self-check" "$log" || fail "a mute card was not reported"
echo "ok  a card that does not reach itself is refused"

"$bin/weft" test --builtin --provider weft_efa lifetime/ wait/ rma/ sends_of_mixed_sizes
WEFT_STAND_IN_CARD_FAULTS=old,no-wake "$bin/weft" test --builtin --provider weft_efa sends_of_mixed_sizes no_wake_up_is_lost
