#!/usr/bin/env bash
# Runs mpi4py's own tests over Weft, under three MPI libraries.
# usage: mpi.sh BIN_DIR [PATTERN]   The pattern picks among the runs, by the lines that they print.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
use_build "${1:-}"
pattern=${2:-} newer=yes
has_conda "Open MPI 5 and MPICH 5" || newer=no

messages=(
    test_p2p_buf test_p2p_obj test_p2p_buf_matched test_p2p_obj_matched test_cco_buf test_cco_obj
    test_request
)
one_sided=(test_rma test_rma_nb test_win)

openmpi=(--oversubscribe --bind-to none)
tagged=(--mca pml cm --mca mtl ofi --mca btl self)
rdma=(--mca pml cm --mca mtl ofi --mca osc rdma --mca btl "self,ofi")

# Left alone, all but Open MPI's messages use scalable endpoints. These turn each choice around.
openmpi_flipped=(--mca btl_ofi_disable_sep 1 --mca mtl_ofi_enable_sep 1)
mpich_flipped=(MPIR_CVAR_CH4_OFI_ENABLE_SCALABLE_ENDPOINTS=0)

# run LIBRARY PROVIDER RANKS TEST...
run() {
    local library=$1 provider=$2 ranks=$3 launcher python start=$SECONDS
    shift 3
    [[ "$library $provider $ranks ranks" =~ $pattern ]] || return 0
    [[ $library == openmpi4 || $newer == yes ]] || return 0
    case $library in
    openmpi4) python=python launcher=(/usr/bin/mpirun.openmpi "${openmpi[@]}" "${tagged[@]}") ;;
    openmpi5) python=openmpi5 launcher=("$tools/openmpi5/bin/mpirun" "${openmpi[@]}" "${tagged[@]}") ;;
    openmpi5-rdma) python=openmpi5 launcher=("$tools/openmpi5/bin/mpirun" "${openmpi[@]}" "${rdma[@]}") ;;
    openmpi5-flipped)
        python=openmpi5
        launcher=("$tools/openmpi5/bin/mpirun" "${openmpi[@]}" "${rdma[@]}" "${openmpi_flipped[@]}")
        ;;
    mpich5*)
        python=mpich5 launcher=(env)
        [[ $library == mpich5 ]] || launcher+=("${mpich_flipped[@]}")
        launcher+=(MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_OFI_ENABLE_RMA=1
            MPIR_CVAR_CH4_OFI_ENABLE_ATOMICS=1 "$tools/mpich5/bin/mpiexec" -iface lo -hosts 127.0.0.1)
        ;;
    esac

    local log=$scratch/log carrier=${provider#weft_}
    FI_PROVIDER=$provider FI_WEFT_STATS=1 timeout --kill-after 5 "${MPI_TIMEOUT:-300}" "${launcher[@]}" -n "$ranks" \
        "$tools/$python/bin/python" "$tools/mpi4py-$mpi4py_version/test/main.py" --no-builddir "$@" \
        >"$log" 2>&1 || {
        tail -n 60 "$log"
        fail "$library on $provider with $ranks ranks"
    }
    # Every rank's own counters must show that Weft carried its traffic.
    [[ $provider == weft ]] && carrier=shm
    local carried
    carried=$(grep -E "${carrier}_operations=[0-9]{3,}" "$log" | grep -oE 'weft: pid=[0-9]+' | sort -u | wc -l || true)
    ((carried == ranks)) || fail "$library on $provider: Weft carried only $carried of $ranks ranks"
    echo "ok  $library $provider $ranks ranks: $(grep -om1 'Ran [0-9]* tests' "$log" | head -n 1), $((SECONDS - start)) s"
}

for provider in weft weft_tcp weft_efa; do
    # On every provider, Open MPI 4.1 reads uninitialised memory when it cancels a send, and its
    # matched receive never acknowledges a synchronous send. The _matched modules still use it.
    MPI4PY_RC_RECV_MPROBE=0 run openmpi4 "$provider" 2 "${messages[@]}" \
        -x '*TestP2PObj*.testCancel' -x '*TestP2PBuf*.testProbeCancel'
    run openmpi5 "$provider" 4 "${messages[@]}"
    run openmpi5-rdma "$provider" 2 "${one_sided[@]}"
    run mpich5 "$provider" 2 "${messages[@]}" "${one_sided[@]}" test_threads
done
for library in openmpi5-flipped mpich5-flipped; do
    run "$library" weft 2 test_p2p_buf test_p2p_buf_matched test_cco_buf test_rma_nb test_threads
done
