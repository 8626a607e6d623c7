#!/usr/bin/env bash
# Runs weft_efa on Debian's and conda-forge's libibverbs and libefa, over a fake kernel and cards:
# against itself, against libfabric's own efa, and into each fault that a card can have.
# PARTS may name some of the functions at the end, to run only those.
# usage: efa-card.sh BIN_DIR [LIB_DIR]   LIB_DIR holds rdma-core and libfabric 2.6; by default conda-forge's.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
[[ ${2:-} ]] || has_conda "the fake EFA card" || exit 0
restart_in_own_network "$@"
use_build "${1:-}"
upstream=${2:-$tools/openmpi5/lib}
[[ -n ${2:-} ]] || has_conda "weft_efa on the fake card" || exit 0
[[ -e $upstream/libfabric.so.1 ]] || fail "there is no libfabric in $upstream"

"$root/prov-efa/fake-card/build.sh" "$scratch"
for program in exchange on_card; do
    cc -O1 -Wall -Werror -rdynamic -o "$scratch/$program" "$root/prov-efa/tests/$program.c" -lfabric
done
cuda=$("$bin/weft-stand-ins" cuda)
cuda_gdrcopy=$("$bin/weft-stand-ins" cuda-gdrcopy)
rocm=$("$bin/weft-stand-ins" rocm)
export FI_WEFT_EFA_DEVICE=card FI_EFA_ENABLE_SHM_TRANSFER=0 FI_EFA_USE_DEVICE_RDMA=1
export WEFT_STAND_IN_TOLERATE=free-while-imported,leak
exchange=$scratch/exchange on_card=$scratch/on_card

# attempt [FAKE_EFA_OPTION...] COMMAND...   Its output and the cards' counters go to $log.
# It runs on Debian's libraries, unless $libraries names folders to look in first. It has its own network
# namespace, since a process's choice of card depends on all others in that.
attempt() {
    ran="$*" log=$scratch/log.$BASHPID
    unshare --net sh -c 'ip link set lo up && exec env "$@"' - \
        LD_LIBRARY_PATH="${libraries:-}" "$scratch/fake-efa" --report "$@" >"$log" 2>&1
}

run() {
    attempt "$@" || { cat "$log" && fail "$ran"; }
}

# The last run must have printed each of these patterns.
shows() {
    local pattern
    for pattern; do
        grep -qE -- "$pattern" "$log" || { cat "$log" && fail "$ran did not show: $pattern"; }
    done
}

counted() {
    shows "${@/%/=[1-9]}"
}

exchanges() {
    export FI_WEFT_STATS=1
    libraries=$upstream run "$exchange" weft_efa efa
    counted efa_{eager,medium,long_cts,long_read,rdma_reads,rdma_writes,reordered}
    WEFT_STAND_IN=cuda libraries=$upstream:$cuda run "$exchange" weft_efa efa gpu
    counted efa_{runt_read,rdma_reads,rdma_writes,copies_local_read,card_gathered,reordered} dma_buf_registrations
    FI_EFA_USE_DEVICE_RDMA=0 libraries=$upstream run --generation 0 "$exchange" weft_efa efa
    counted efa_{eager,medium,long_cts}
    echo "ok  weft_efa and libfabric's efa exchange messages, RMA and atomics, from host and GPU memory"
    run --late-handles "$exchange" weft_efa weft_efa
    counted efa_{eager,medium,long_cts,long_read,rdma_reads}
    FI_EFA_USE_DEVICE_RDMA=0 run --generation 0 --late-handles "$on_card" unregistered_buffers_are_never_registered
}

registrations_and_rdma() {
    local libraries=$upstream
    for name in registered_buffers_are_registered_once the_target_need_not_poll keys_are_checked \
        a_chosen_key_may_move_to_other_memory the_target_gets_data_and_counts a_cancelled_send_is_not_read \
        unregistered_buffers_are_never_registered pages_may_change_without_fi_mr_allocated \
        only_a_descriptor_leads_to_a_registration peers_cannot_read_what_is_only_received_into \
        a_registration_may_be_too_long_to_pin a_write_under_way_misses_the_next_region a_denied_write_changes_no_range \
        a_refused_key_is_asked_for_again a_write_that_has_landed_succeeds \
        read_only_pages_are_sent_by_rdma long_reads_and_writes_are_rdma; do
        run "$on_card" "$name"
    done
    grep 'by RDMA' "$log"
    for name in long_reads_and_writes_are_rdma keys_are_checked a_chosen_key_may_move_to_other_memory; do
        # Debian 12's rdma-core knows no RDMA write.
        libraries='' run "$on_card" "$name"
    done
    for name in keys_are_checked a_write_under_way_misses_the_next_region; do
        run --no-iova "$on_card" "$name"
        shows 'so all buffers are copied' ' writes=0'
    done
    run --limit-memory prlimit --memlock=$((8 << 20)) "$on_card" endpoints_come_before_registrations
    echo "ok  memory is registered once, and read and written by RDMA under Weft's checks"
}

gpu_registrations() {
    export WEFT_STAND_IN=cuda
    local libraries=$upstream:$cuda
    for name in registered_buffers_are_registered_once keys_are_checked a_failed_registration_is_tried_again \
        short_gpu_messages_need_no_registration_and_no_staging; do
        run "$on_card" "$name" gpu
        counted dma_buf_registrations
    done
    run --no-dma-buf --peer-memory "$on_card" long_reads_and_writes_are_rdma gpu
    run --no-dma-buf "$on_card" keys_are_checked gpu
    shows ' writes=0'
    echo "ok  GPU memory goes by dma-buf, by address without that, and otherwise staged"
}

doorbells() {
    if [[ $(uname -m) == x86_64 ]]; then
        run --count-doorbells "$on_card" a_burst_shares_doorbells
        grep '64 sends' "$log"
    fi
}

choice_of_card() {
    run --cards 4 "$on_card" domains
    shows '^weft_efa efa_0 ' '^efa_1 efa_1 10:1c 100000000000$' '^efa_3 efa_3 20:1c '
    run --cards 4 "$on_card" four_ranks
    shows '^2 2 2 2$'
    if taskset -c 1 true 2>/dev/null; then
        run --cards 4 taskset -c 1 "$on_card" four_ranks
        shows '^0 0 4 4$'
    fi
    GPU=1 WEFT_STAND_IN=cuda libraries=$cuda run --cards 4 "$on_card" four_ranks
    shows '^0 0 4 4$'
    FI_WEFT_EFA_CARD=efa_1,efa_2 run --cards 4 "$on_card" four_ranks
    shows '^0 4 4 0$'
    DOMAIN=efa_3 run --cards 4 "$on_card" four_ranks
    shows '^0 0 0 8$'
    run --cards 4 "$on_card" endpoints_that_race_share_a_card
    run --cards 2 "$bin/weft" run --stats --as efa -- "$bin/weft" test -p efa alias/its_hints getinfo/old_api
    shows 'provider=weft as=efa card=efa_[01]$' '^2 passed'
    run --cards 2 "$bin/weft" run --as efa -- fi_info -t FI_EP_RDM
    shows 'domain: efa_0' 'domain: efa_1'
    echo "ok  ranks spread over the nearest cards, or take those that are named"
}

# reported PATTERN [FAKE_EFA_OPTION...] [PREFIX...]   An endpoint says it, though it could use UDP.
# So does weft info.
reported() {
    local pattern=$1
    shift
    FI_WEFT_EFA_DEVICE=auto attempt "$@" "$bin/weft" test --builtin -p weft_efa message/unaligned || true
    shows "^weft: .*$pattern" '^weft: UDP is used'
    attempt "$@" "$bin/weft" info || true
    shows "efa_0 .*$pattern"
}

statuses() {
    run "$on_card" every_status_fails_both_ends_and_is_named
    echo "ok  every status of the card is named"
}

timeouts() {
    local libraries=$upstream
    for name in a_read_that_timed_out_fills_nothing a_{write,send}_that_timed_out_takes_nothing \
        a_lost_request_times_out_among_others a_timeout_spares_other_links a_card_that_recovers_is_awaited_again; do
        run "$on_card" "$name"
    done
    echo "ok  a lost request times out, and the card then has no hold on its buffer"
}

unusable_cards() {
    reported 'may not open /dev/infiniband/uverbs0' --open-error 13
    reported 'descriptors have run out' --open-error 24
    reported 'cannot be locked for it' --limit-memory prlimit --memlock=65536
    reported 'failed its self-check' --mute-after 0
    attempt --mute-after 2 "$on_card" fork_protection && fail "a card that lost a read passed its self-check"
    shows 'a read from itself did not end'
    mkdir "$scratch/old"
    echo 'EFA_1.1 { efadv_*; };' >"$scratch/old/versions"
    printf 'void efadv_%s(void) {}\n' query_device query_ah create_qp_ex |
        cc -shared -fPIC -Wl,--version-script="$scratch/old/versions" -x c -o "$scratch/old/libefa.so.1" -
    libraries=$scratch/old reported 'libefa.so.1 lacks efadv_create_cq'
    run --cards 4 --open-error 13 "$on_card" four_ranks
    shows 'efa_0 cannot be used' '^0 [24] [24] [24]$'
    run --limit-memory prlimit --memlock=$((8 << 20)) "$exchange" weft_efa weft_efa
    shows 'queues of EFA card efa_0 are short' 'cannot pin .* .ulimit -l. is 8192'
    FI_WEFT_EFA_CARD=efa_9 attempt "$on_card" fork_protection && fail "an unknown card was opened"
    shows 'FI_WEFT_EFA_CARD names "efa_9", and this host has efa_0'
    echo "ok  a card that cannot be used is reported, with its reason"
}

forks() {
    run "$on_card" a_child_keeps_nothing_of_the_card
    run "$on_card" fork_protection
    shows '^0$'
    run setarch --uname-2.6 "$on_card" fork_protection
    shows '^1$'
    echo "ok  a forked child keeps nothing of the card"
}

# suite [FAKE_EFA_OPTION...] -- ARGUMENT...
suite() {
    local options=()
    while [[ $1 != -- ]]; do
        options+=("$1")
        shift
    done
    run "${options[@]}" "$bin/weft" test --builtin --provider weft_efa --timeout 60 "${@:2}"
    echo "ok  ${WEFT_STAND_IN:-host} ${options[*]} ${title:-${*:2}}: $(tail -n 2 "$log" | head -n 1)"
}

# whole_suite SHARE   The suite mostly waits, so each of several runs takes a share of its cases.
whole_suite() {
    local cases
    mapfile -t cases < <("$bin/weft" test --list | awk "NR % ${#shares[@]} == $1")
    title="share $1 of the suite" libraries=$upstream suite --cards 2 -- "${cases[@]}"
    counted reordered
}

older_suite() {
    suite -- rma/ lifetime/ sends_of_mixed_sizes
    suite --generation 0 -- sends_of_mixed_sizes no_wake_up_is_lost
}

gpu_suite() {
    WEFT_STAND_IN=cuda-gdrcopy libraries=$upstream:$cuda_gdrcopy suite -- --memory cuda \
        message/{expected,unexpected,iovecs,truncated} rma/{write,read} registration/ gpu/
    counted dma_buf_registrations
    for kind in vmm pool; do
        WEFT_STAND_IN=cuda libraries=$upstream:$cuda suite -- --memory "cuda-$kind" gpu/long
        counted dma_buf_registrations
    done
    WEFT_STAND_IN=rocm libraries=$upstream:$rocm suite -- --memory rocm gpu/long
    counted dma_buf_registrations
}

# The other host is this one.
report() {
    printf '#!/bin/sh\nshift\nexec env -u SSH_CONNECTION bash -c "$*"\n' >"$scratch/login"
    chmod +x "$scratch/login"
    BIN_DIR=$bin RSH=$scratch/login libraries=$upstream run --cards 2 \
        "$root/scripts/efa-report.sh" 127.0.0.1 --quick --output "$scratch/report"
    log=$scratch/report shows '^0 steps failed' 'efa_1 .* passed its self-check' '^[1-9][0-9]* passed, 0 failed'
    echo "ok  efa-report.sh writes its report"
}

shares=(0 1 2)
parts=("${shares[@]/#/whole_suite }" timeouts statuses gpu_suite exchanges older_suite registrations_and_rdma
    unusable_cards report gpu_registrations choice_of_card doorbells forks)
# The longest come first, and four run at a time. With more, cases that measure time could fail.
started=() status=0
for part in "${parts[@]}"; do
    [[ " ${PARTS:-${part% *}} " == *" ${part% *} "* ]] || continue
    while (($(jobs -pr | wc -l) >= 4)); do sleep 0.1; done
    $part &
    started+=($!)
done
for job in "${started[@]}"; do wait "$job" || status=1; done
((status == 0))
