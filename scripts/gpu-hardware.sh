#!/usr/bin/env bash
# Runs the GPU cases on this machine's GPUs, for every kind of allocation and every transport.
# With --quick, plain device memory gets every case on weft, and the other kinds and transports a few.
# gdrcopy is used, and its use checked, wherever it is installed. Nothing else may use the GPUs.
# usage: gpu-hardware.sh [--quick] cuda|rocm [BIN_DIR]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

quick=no
if [[ ${1:-} == --quick ]]; then
    quick=yes
    shift
fi
case ${1:-} in
cuda) others=(cuda-{managed,pinned,vmm,vmm-spanning,vmm-private,pool,vmm-host,vmm-host-closed}) ;;
rocm) others=(rocm-{managed,pinned}) ;;
*) fail "usage: $0 [--quick] cuda|rocm [BIN_DIR]" ;;
esac
if [[ -z ${2:-} ]]; then
    cargo build --release --locked --manifest-path "$root/Cargo.toml" -p weft-fabtests
fi
use_build "${2:-${CARGO_TARGET_DIR:-$root/target}/release}"

status=0
# run KIND ARGUMENT...
run() {
    echo "== $*"
    "$bin/weft" test --builtin --slow --memory "$@" || status=1
}

if [[ $quick == yes ]]; then
    run "$1" -p weft together/ gpu_lifetime/death gpu_lifetime/kernel batch/kernel_turned_off
    run "$1" -p weft_tcp -p weft_efa batch/queued_blocks_share gpu/long_transfers_in gpu_lifetime/kernel_fills
    for kind in "${others[@]}"; do
        run "$kind" -p weft batch/queued_blocks_share gpu/long_transfers_in
    done
    run "$1" -p weft --spread batch/queued_blocks_of
else
    for kind in "$1" "${others[@]}"; do
        run "$kind" together/ gpu_lifetime/death gpu_lifetime/kernel
        run "$kind" -p weft --spread batch/queued_blocks_of
    done
    run "$1" -p weft gpu/ batch/kernel_turned_off gpu_lifetime/eight_ranks completion/delivery_waits
fi
exit "$status"
