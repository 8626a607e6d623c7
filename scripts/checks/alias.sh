#!/usr/bin/env bash
# Checks that `weft run --as` takes a provider's place for its job alone, under libfabric 1.17 and 2.6.
# usage: alias.sh BIN_DIR
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
use_build "${1:-}"

# check VERSION PREFIX...   The prefix makes a command load that version of libfabric.
check() {
    local version=$1 name listing
    shift
    listing=$("$@" fi_info -l)
    grep -q 32767 <<<"$listing" && fail "Weft took a name that nobody gave it"

    for name in tcp shm efa; do
        listing=$("$@" "$bin/weft" run --as "$name" -- fi_info -p "$name" | grep -E 'provider:|version:' | sort -u)
        [[ ${listing//[$' \n']/} == "version:32767.0provider:$name" ]] ||
            fail "under --as $name, libfabric $version lists: $listing"
        "$@" "$bin/weft" run --as "$name" -- "$bin/weft" test -p "$name" alias/ getinfo/ >"$scratch/log" 2>&1 ||
            fail "$(cat "$scratch/log")"
    done

    listing=$("$@" "$bin/weft" run --as tcp -- fi_info | grep provider: | sort -u)
    [[ $listing == "provider: tcp" ]] || fail "a program that names no provider gets: $listing"
    listing=$("$@" "$bin/weft" run --as tcp -- fi_info -p weft -t FI_EP_RDM -v)
    grep -A2 '^    nic:' <<<"$listing" | grep -q 'name: lo$' || fail "fi_info shows no nic: $listing"
    FI_WEFT_ALIAS=tcp FI_WEFT_TIMEOUT=soon "$@" fi_info -p tcp >/dev/null 2>&1 &&
        fail "a bad setting left the job to libfabric's tcp"
    echo "ok  libfabric $version"
}

check 1.17 env LC_ALL=C
has_conda "the alias under libfabric 2.6 and Open MPI 5" || exit 0
check 2.6 env LC_ALL=C "LD_PRELOAD=$tools/openmpi5/lib/libfabric.so.1"

timeout 60 "$bin/weft" run --stats --as tcp -- "$tools/openmpi5/bin/mpirun" --oversubscribe -n 2 \
    "$tools/openmpi5/bin/python" "$root/scripts/checks/two-hosts.py" >"$scratch/log" 2>&1 || fail "$(cat "$scratch/log")"
(($(grep -c 'rank=[01] provider=weft as=tcp' "$scratch/log") == 2)) || fail "$(cat "$scratch/log")"
echo "ok  Open MPI under an alias"
