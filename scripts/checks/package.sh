#!/usr/bin/env bash
# Builds the packages, and runs MPI jobs from each outside the checkout. It installs the .deb for a
# moment, as root.
# usage: package.sh BIN_DIR
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
use_build "${1:-}"
unset FI_PROVIDER_PATH FI_PROVIDER
export FI_WEFT_STATS=1
cd "$scratch"

BIN_DIR=$bin "$root/scripts/package.sh" . >/dev/null
mkdir moved
tar -xzf weft-*.tar.gz -C moved --strip-components 1
weft=$scratch/moved/bin/weft

for file in moved/lib/libfabric/*; do
    exported=$(nm -D --defined-only --format just-symbols "$file")
    [[ $exported == fi_prov_ini ]] || fail "$file exports: $exported"
done
needed=$(objdump -p "$weft" moved/lib/libfabric/* | awk '$1 == "NEEDED" { print $2 }')
if grep -vE '^(libc|libm|libdl|libpthread|libgcc_s|ld-linux[^.]*)\.so' <<<"$needed"; then
    fail "the libraries above are needed to load Weft"
fi
echo "ok  the provider files export only their entry point, and need only the C library"

# job NAME COMMAND...   Both ranks' own counters must show that Weft carried their traffic.
job() {
    local name=$1 carried
    shift
    timeout --kill-after 5 45 "$@" >log 2>&1 </dev/null || { tail -n 40 log && fail "$name"; }
    carried=$(grep -E 'shm_operations=[0-9]{3,}' log | grep -oE 'pid=[0-9]+' | sort -u | wc -l || true)
    ((carried == 2)) || { tail -n 40 log && fail "$name: Weft carried $carried of 2 ranks"; }
    echo "ok  $name"
}
ring=(-m mpi4py.bench ringtest --loop 200 --size 65536)
ranks=(--oversubscribe --bind-to none -n 2)
openmpi4=(/usr/bin/mpirun.openmpi "${ranks[@]}")
openmpi5=("$tools/openmpi5/bin/mpirun" "${ranks[@]}")
mpich5=("$tools/mpich5/bin/mpiexec" -iface lo -n 2)

job "tarball, Open MPI 4" "$weft" run -- "${openmpi4[@]}" "$tools/python/bin/python" "${ring[@]}"
newer=no
if has_conda "the packages under Open MPI 5 and MPICH 5"; then
    newer=yes
    job "tarball, Open MPI 5" "$weft" run -- "${openmpi5[@]}" "$tools/openmpi5/bin/python" "${ring[@]}"
    job "tarball, MPICH 5" "$weft" run -- "${mpich5[@]}" -hosts 127.0.0.1 "$tools/mpich5/bin/python" "${ring[@]}"
fi

# This stands in for ssh, so the rank on the second "host" inherits no variable.
cat >login <<'SCRIPT'
#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
shift
exec env -i PATH="$PATH" HOME="$HOME" unshare --map-root-user --uts sh -c "hostname second; $*"
SCRIPT
# Open MPI 5 reaches no other host through loopback, so these jobs get a network of their own.
cat >isolated <<'SCRIPT'
#!/bin/sh -e
ip link set dev lo up
ip link add name near type veth peer name far
ip address add 10.9.0.1/24 dev near
ip link set dev near up
ip link set dev far up
until ip link show dev near | grep -q 'state UP'; do sleep 0.1; done
unset PRTE_MCA_if_include PMIX_MCA_if_include
exec "$@"
SCRIPT
chmod +x login isolated
export OMPI_MCA_plm_rsh_agent=$scratch/login PRTE_MCA_plm_ssh_agent=$scratch/login
apart=(unshare --map-root-user --net ./isolated "$weft" run --)
hosts=(-H "127.0.0.1,127.0.0.2" -x HOME)
job "two hosts, Open MPI 4" "${apart[@]}" "${openmpi4[@]}" "${hosts[@]}" "$tools/python/bin/python" "${ring[@]}"
if [[ $newer == yes ]]; then
    job "two hosts, Open MPI 5" "${apart[@]}" "${openmpi5[@]}" "${hosts[@]}" "$tools/openmpi5/bin/python" "${ring[@]}"
    job "two hosts, MPICH 5" "${apart[@]}" "${mpich5[@]}" -launcher ssh -launcher-exec "$scratch/login" \
        -hosts 127.0.0.1,127.0.0.2 "$tools/mpich5/bin/python" "${ring[@]}"
fi

# Open MPI 4 is particular about mixing the ways to pass variables on.
both_arrive() {
    local seen
    seen=$(THEIRS=kept timeout 45 "$weft" run -- /usr/bin/mpirun.openmpi "$@" -H 127.0.0.2 -n 1 \
        printenv THEIRS FI_PROVIDER </dev/null | paste -sd ' ')
    [[ $seen == "kept weft" ]] || fail "with '$*', the second host has: $seen"
}
echo "-x THEIRS" >tuning
both_arrive --tune tuning
both_arrive --mca mca_base_env_list THEIRS
OMPI_MCA_mca_base_env_list=THEIRS both_arrive
echo "ok  the user's own variables reach the second host too"

require_root "installing the .deb"
if dpkg -s weft >/dev/null 2>&1; then
    fail "a weft package is installed, and this check would replace it; remove it first"
fi
trap 'as_root dpkg --purge weft >/dev/null; rm -rf "$scratch"' EXIT
as_root dpkg --install weft_*.deb >/dev/null
job ".deb, with no path set" env FI_PROVIDER=weft "${openmpi4[@]}" --mca pml cm --mca mtl ofi \
    "$tools/python/bin/python" "${ring[@]}"
[[ $newer == no ]] ||
    job ".deb, with another libfabric" /usr/bin/weft run -- "${openmpi5[@]}" "$tools/openmpi5/bin/python" "${ring[@]}"
/usr/bin/weft info >log || { cat log && fail "weft info"; }
grep -q 'FI_PROVIDER=weft loads /usr/lib' log || fail "weft info did not find the installed plugin"
echo "ok  weft info"
