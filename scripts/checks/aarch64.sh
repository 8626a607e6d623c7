#!/usr/bin/env bash
# Links Weft for aarch64, and runs under QEMU the crates' tests, a part of the conformance suite
# and the packaged program. That shows wrong layouts and calls. It does not show weak memory ordering.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
cd "$root"

# The other integration tests would take minutes, or need a libfabric for aarch64.
integration_tests=(api channel settings stats)
tests_left_out=(
    # QEMU has no cross-memory attach, and is slow to reserve the addresses of a stand-in GPU.
    cma::tests gpu_tests
    # These run long loops, which take a hundred times as long here.
    simulation::mixed the_fuzz_targets what_a_peer_leaves_open _flood every_interleaving behaves_as_a_queue
    pairs_as_a_plain_search taking_all_by_id the_pipe_may_end_at_any_byte a_peer_that_never_reads
    a_block_list a_claimed_message a_dropped_ every_kind_of_buffer a_region_is_reached
    handles_and_their_endpoint small_messages_allocate_nothing
    survives_a_cut survive_a_cut survives_random_cuts a_peer_that_knows_no_credits closing_a_region_fails
    atomics_apply_once messages_cross_in_order a_short_buffer_truncates only_a_long_send_or a_refusal_fails_that
    what_is_written_is_read_back a_hostile_frame
)
cases=(message/unaligned message/remote_data rma/inject atomic/every_form wait/first_contact_wakes)

build_for aarch64
built=${CARGO_TARGET_DIR:-$root/target}/$CARGO_BUILD_TARGET/debug

if [[ ${WEFT_IN_NAMESPACE:-} != yes ]]; then
    [[ -d $(rustc --print target-libdir --target "$CARGO_BUILD_TARGET") ]] || rustup target add "$CARGO_BUILD_TARGET" ||
        leave_out "aarch64, for want of Rust's $CARGO_BUILD_TARGET target"
    hash aarch64-linux-gnu-gcc qemu-aarch64-static || leave_out "aarch64, for want of the cross compiler or QEMU"
    # Compiling takes longer than all the tests, so it is made as quick as can be. Both commands take
    # the same packages and a test, and so the same features: no library is compiled twice.
    export CARGO_INCREMENTAL=0
    options=(--quiet --locked --workspace --exclude weft-python --lib "${integration_tests[@]/#/--test=}"
        --config profile.dev.opt-level=0 --config profile.dev.debug=false)
    cargo build "${options[@]}" --bins
    echo "ok  the providers and programs link for $CARGO_BUILD_TARGET"
    WEFT_TEST_PROGRAMS=$(
        cargo test "${options[@]}" --no-run --message-format json-render-diagnostics |
            sed -n 's/.*"test":true},"features".*"executable":"\([^"]*\/deps\/[^"]*\)".*/\1/p'
    )
    WEFT_TEST_PROGRAMS=$WEFT_TEST_PROGRAMS WEFT_IN_NAMESPACE=yes exec unshare --map-root-user --mount --net "$root/scripts/checks/aarch64.sh"
fi
ip link set lo up
use_build "$built"

# The tests start copies of themselves, so the kernel must know the emulator. Since Linux 6.7 a user
# namespace has a table of its own for that. The processor is that of Graviton 2.
mount -t binfmt_misc none /proc/sys/fs/binfmt_misc ||
    leave_out "the tests on aarch64, for want of binfmt_misc in a user namespace"
printf '#!/bin/sh\nexec %s -cpu neoverse-n1 -L /usr/aarch64-linux-gnu "$@"\n' "$(command -v qemu-aarch64-static)" >"$scratch/qemu"
chmod +x "$scratch/qemu"
printf ':aarch64:M:18:\\xb7\\x00::%s:' "$scratch/qemu" >/proc/sys/fs/binfmt_misc/register

# shellcheck disable=SC2016
CC=aarch64-linux-gnu-gcc RUST_BACKTRACE=0 xargs -P "$(nproc)" -I PROGRAM \
    bash -c 'log=$0/${1##*/}.log; timeout 300 "$@" >"$log" 2>&1 || { cat "$log" && false; }' \
    "$scratch" PROGRAM "${tests_left_out[@]/#/--skip=}" <<<"$WEFT_TEST_PROGRAMS" || fail "a test failed under emulation"
passed=$(awk '/^test result: ok/ { last[FILENAME] = $4 } END { for (file in last) sum += last[file]; print sum + 0 }' "$scratch"/*.log)
((passed > 0)) || fail "no test program was found"
echo "ok  $passed tests of the crates pass under emulation"

DPKG_DEB_COMPRESSOR_TYPE=none BIN_DIR=$bin scripts/package.sh --arch aarch64 "$scratch" >/dev/null
[[ $(dpkg-deb --field "$scratch"/weft_*_arm64.deb Architecture) == arm64 ]] || fail "the .deb is not for arm64"
tar -xzf "$scratch"/weft-*-aarch64-linux.tar.gz -C "$scratch" --strip-components 1
printf '%s\n' weft weft_tcp weft_efa | FI_PROVIDER_PATH=$scratch/lib/libfabric \
    xargs -P 3 -I NAME "$scratch/bin/weft" test --builtin -p NAME --timeout 60 "${cases[@]}"
