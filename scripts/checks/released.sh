#!/usr/bin/env bash
# Checks that what was released still works: the programs, items, flags, settings and counters in released/.
# usage: released.sh BIN_DIR
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
use_build "${1:-}"
cd "$root/released"

release=b06880b
if git cat-file -e "$release^{commit}" 2>/dev/null; then
    while read -r file; do
        git show "$release:$file" | cmp -s - "source/$file" || fail "released/source/$file was edited"
    done < <(find source -type f -printf '%P\n')
    echo "ok  the copies are those of $release"
fi

# quietly COMMAND...   Shows its output only if it fails.
quietly() {
    timeout --kill-after 5 300 "$@" >"$scratch/output" 2>&1 </dev/null || fail "$*"$'\n'"$(cat "$scratch/output")"
}

while read -ra arguments; do
    quietly "$bin/weft" "${arguments[@]}"
done <command-lines.txt
quietly xargs --arg-file cases.txt "$bin/weft" test --list --slow
echo "ok  subcommands, flags and filters"

# A bad value is an error, and an unknown setting draws a warning.
complaint() {
    { env "$1" "$bin/weft" run -p weft --dry-run true >/dev/null || echo "it failed"; } 2>&1
}
[[ $(complaint FI_WEFT_NO_SUCH_SETTING=1) ]] || fail "an unknown setting draws no warning"
while read -r setting; do
    [[ -z $(complaint "$setting") ]] || fail "$setting: $(complaint "$setting")"
done <settings.txt
echo "ok  settings"

# Only a fault makes these appear, so the source must do.
while read -r name; do
    grep -rqF --include '*.rs' "\"$name\"" "$root"/{fabric,prov-*,weft}/src || fail "the counter $name is gone"
done <fallback-counters.txt

# This is the build of scripts/test.sh, so cargo only says where the libraries are.
cargo build --quiet --locked --workspace --lib --bins --examples --message-format json >"$scratch/artifacts"
library() { grep -o "[^\"]*/lib$1\(-[0-9a-f]*\)\?\.$2\"" "$scratch/artifacts" | tr -d '"' | tail -1; }
crates=(-L "dependency=$(dirname "$(library rustix rlib)")")
for crate in weft weft_hmem gdrcopy_sys libfabric_sys weft_stand_ins rustix; do
    crates+=(--extern "$crate=$(library "$crate" rlib)")
done
# The stand-ins are looked for beside the program.
ln -s "$(library weft_simulated_gpu so)" "$scratch/libweft_simulated_gpu.so"

# build NAME FILE [OPTION...]
build() {
    quietly rustc --edition 2024 --cap-lints allow -C strip=debuginfo "${crates[@]}" -o "$scratch/$1" "${@:2}"
}

build items items.rs --crate-type lib --emit metadata
build copy_costs source/hmem/examples/copy_costs.rs --emit metadata
echo "ok  items"

for example in ping_pong sleeping_server gpu_transfer; do
    build "$example" "source/weft/examples/$example.rs"
done
cc -o "$scratch/client" source/weft/examples/client.c -lfabric
export FI_PROVIDER=weft
quietly "$scratch/ping_pong" 100000 10
quietly "$scratch/sleeping_server" "$scratch/client"
quietly env LD_LIBRARY_PATH="$("$bin/weft-stand-ins" cuda)" "$scratch/gpu_transfer"
unset FI_PROVIDER
echo "ok  examples"

# run_tests FILE [ARGUMENT...]
run_tests() {
    build tests "$1" --test
    quietly "$scratch/tests" "${@:2}"
    echo "ok  $1: $(grep -o '[0-9]* passed' "$scratch/output" | tail -1)"
}

FI_WEFT_EFA_DEVICE=udp run_tests counters.rs
run_tests source/weft/tests/api.rs
run_tests source/weft/tests/gpu.rs

# These are only built. The crate's own tests have today's form of each.
skipped=(
    # They test the stand-ins, or which calls the crate makes to a driver. Neither was released.
    stand_ins:: a_failed_hip_probe a_registration_works_without_its_mapping a_failed_step
    # They expect a single Copier::tidy to unmap, and that may now take several.
    the_cache_keeps_to_its_limit a_forgotten_import
    # They take long.
    every_kind_is_copied reallocating_at_one_address shareable_memory_is_mapped_once a_hundred_lifetimes
)
run_tests source/hmem/tests/gpu/main.rs "${skipped[@]/#/--skip=}"
