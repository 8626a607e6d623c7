#!/usr/bin/env bash
# Builds everything for aarch64, and runs under QEMU the crates' tests, a part of the conformance suite
# and the packaged program. That shows wrong layouts and calls. It does not show weak memory ordering.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
cd "$root"

# Test programs that would take minutes, or need a libfabric for aarch64.
programs_left_out='allocations|command|gpu|launch|loom|model'
tests_left_out=(
    # QEMU has no cross-memory attach, and is slow to reserve the addresses of a stand-in GPU.
    cma::tests gpu_tests
    # These run long loops, which take a hundred times as long here.
    simulation::mixed the_fuzz_targets what_a_peer_leaves_open _flood every_interleaving behaves_as_a_queue
    pairs_as_a_plain_search taking_all_by_id the_pipe_may_end_at_any_byte a_peer_that_never_reads
    a_block_list a_claimed_message a_dropped_ every_kind_of_buffer a_region_is_reached
    handles_and_their_endpoint small_messages_allocate_nothing
)
cases=(message/unaligned message/remote_data rma/inject atomic/every_form wait/first_contact_wakes)

skip() {
    [[ -z ${CI:-} ]] || fail "$1"
    echo "skipped: $1"
    exit
}

build_for aarch64
built=${CARGO_TARGET_DIR:-$root/target}/$CARGO_BUILD_TARGET/debug

if [[ ${WEFT_IN_NAMESPACE:-} != yes ]]; then
    [[ -d $(rustc --print target-libdir --target "$CARGO_BUILD_TARGET") ]] || rustup target add "$CARGO_BUILD_TARGET" ||
        skip "Rust's $CARGO_BUILD_TARGET target cannot be installed"
    hash aarch64-linux-gnu-gcc qemu-aarch64-static || skip "scripts/setup.sh has not run"
    # Compiling takes longer than all the tests, so it is made as quick as can be.
    WEFT_TEST_PROGRAMS=$(
        CARGO_INCREMENTAL=0 cargo build --quiet --locked --workspace --all-targets --message-format json-render-diagnostics \
            --config profile.dev.opt-level=0 --config 'profile.dev.package."*".opt-level=0' --config profile.dev.debug=false |
            sed -n 's/.*"test":true},"features".*"executable":"\([^"]*\/deps\/[^"]*\)".*/\1/p'
    )
    echo "ok  the workspace links for $CARGO_BUILD_TARGET"
    WEFT_TEST_PROGRAMS=$WEFT_TEST_PROGRAMS WEFT_IN_NAMESPACE=yes exec unshare --map-root-user --mount --net "$root/scripts/checks/aarch64.sh"
fi
ip link set lo up
use_build "$built"

# The tests start copies of themselves, so the kernel must know the emulator. Since Linux 6.7 a user
# namespace has a table of its own for that. The processor is that of Graviton 2.
mount -t binfmt_misc none /proc/sys/fs/binfmt_misc || skip "this kernel has no binfmt_misc for a user namespace"
printf '#!/bin/sh\nexec %s -cpu neoverse-n1 -L /usr/aarch64-linux-gnu "$@"\n' "$(command -v qemu-aarch64-static)" >"$scratch/qemu"
chmod +x "$scratch/qemu"
printf ':aarch64:M:18:\\xb7\\x00::%s:' "$scratch/qemu" >/proc/sys/fs/binfmt_misc/register

passed=0
while read -r program; do
    CC=aarch64-linux-gnu-gcc RUST_BACKTRACE=0 "$program" "${tests_left_out[@]/#/--skip=}" >"$scratch/log" 2>&1 </dev/null ||
        fail "$(cat "$scratch/log")"
    passed=$((passed + $(grep -oP '^test result: ok\. \K\d+' "$scratch/log" | tail -n 1)))
done < <(grep -vE "/($programs_left_out)-[0-9a-f]+$" <<<"$WEFT_TEST_PROGRAMS")
((passed > 0)) || fail "no test program was found"
echo "ok  $passed tests of the crates pass under emulation"

BIN_DIR=$bin scripts/package.sh --arch aarch64 "$scratch" >/dev/null
[[ $(dpkg-deb --field "$scratch"/weft_*_arm64.deb Architecture) == arm64 ]] || fail "the .deb is not for arm64"
tar -xzf "$scratch"/weft-*-aarch64-linux.tar.gz -C "$scratch" --strip-components 1
FI_PROVIDER_PATH=$scratch/lib/libfabric "$scratch/bin/weft" test --builtin -p weft -p weft_tcp -p weft_efa "${cases[@]}"
