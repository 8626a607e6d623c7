#!/usr/bin/env bash
# Runs cases of `weft test` under valgrind, through the C ABI of the built-in Weft. A bad access
# or a definite leak in any rank fails its case.
# usage: valgrind.sh BIN_DIR [ARGUMENT...]   The arguments go to `weft test`, in place of a short list.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
use_build "${1:-}"
shift

check() {
    valgrind --quiet --trace-children=yes --trace-children-skip='*/ip' --fair-sched=yes \
        --error-exitcode=99 --exit-on-first-error=yes --leak-check=full --show-leak-kinds=definite \
        --errors-for-leak-kinds=definite --suppressions="$root/scripts/checks/valgrind.supp" \
        "$bin/weft" test --builtin --timeout 300 "$@"
}

if (($# > 0)); then
    check "$@"
    exit
fi

# Most of the time goes to reading symbols in each rank. Name a case to see inlined calls too.
export VALGRIND_OPTS=--read-inline-info=no
check -p weft getinfo/profile endpoint/in_use_cannot_close address/lookup_and_text \
    counter/rma_and_atomics event/first_in_first_out completion/errors_keep_their_place &
status=0
check -p weft -p weft_tcp -p weft_efa peek/claim_truncated lifetime/close_with_work_in_flight || status=1
wait $! || status=1
exit "$status"
