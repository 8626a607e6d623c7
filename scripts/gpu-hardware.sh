#!/usr/bin/env bash
# Runs the GPU cases on this machine's GPU, for every kind of allocation and every transport.
# gdrcopy is used, and its use checked, wherever it is installed. Nothing else may use the GPU.
# usage: gpu-hardware.sh cuda|rocm [BIN_DIR]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

case ${1:-} in
cuda) kinds=(cuda cuda-{managed,pinned,vmm,vmm-spanning,vmm-private,pool,vmm-host,vmm-host-closed}) ;;
rocm) kinds=(rocm rocm-{managed,pinned}) ;;
*) fail "usage: $0 cuda|rocm [BIN_DIR]" ;;
esac
if [[ -z ${2:-} ]]; then
    cargo build --release --locked --manifest-path "$root/Cargo.toml" -p weft-fabtests
fi
use_build "${2:-${CARGO_TARGET_DIR:-$root/target}/release}"

status=0
for kind in "${kinds[@]}"; do
    echo "$kind"
    "$bin/weft" test --builtin --memory "$kind" --slow together/ gpu_lifetime/death gpu_lifetime/kernel ||
        status=1
done
"$bin/weft" test --builtin --memory "$1" -p weft --slow gpu/ gpu_lifetime/eight_ranks \
    completion/delivery_waits || status=1
exit "$status"
