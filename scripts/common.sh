# shellcheck shell=bash disable=SC2034
# What the scripts share. Source it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=$root/target/tools
mpi4py_version=4.1.2
providers=(weft weft_shm weft_tcp weft_efa)

# Debian's libfabric loads libinfinipath, which would leave a file in the current folder for each crash.
export IPATH_NO_BACKTRACE=1

# Debian keeps nft and tc out of an ordinary user's path.
PATH=$PATH:/usr/sbin:/sbin

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# Says what cannot be tested on this machine, and why. With WEFT_TEST_ALL=yes that is a failure.
# scripts/test.sh repeats these lines at its end.
note_left_out() {
    [[ ${WEFT_TEST_ALL:-} != yes ]] || fail "WEFT_TEST_ALL forbids leaving out $*"
    echo "left out: $*"
}

# Leaves out the rest of this script.
leave_out() {
    note_left_out "$@"
    exit 0
}

# Leaves out the rest of this script, unless as_root can work.
require_root() {
    ((EUID == 0)) || hash sudo 2>/dev/null || leave_out "$*, for want of root or sudo"
}

# Whether conda-forge's MPI libraries, UCX and libfabric are installed. If not, what is named is left out.
has_conda() {
    [[ ! -e $tools/openmpi5/ready || ! -e $tools/mpich5/ready ]] || return 0
    note_left_out "$*, for want of micromamba, mamba or conda"
    return 1
}

# Has cargo build for the processor given, such as aarch64, with Debian's cross compiler for it.
build_for() {
    export CARGO_BUILD_TARGET=$1-unknown-linux-gnu
    local name=${CARGO_BUILD_TARGET//-/_}
    export "CARGO_TARGET_${name^^}_LINKER=$1-linux-gnu-gcc" "CC_$name=$1-linux-gnu-gcc"
}

# Starts this script again with the arguments given, as root of a new network namespace.
restart_in_own_network() {
    [[ ${WEFT_IN_NAMESPACE:-} == yes ]] || WEFT_IN_NAMESPACE=yes exec unshare --map-root-user --net "$0" "$@"
}

# Has libfabric load the provider files in the folder given, and keeps all traffic on loopback.
# Sets bin to that folder, and scratch to one that is removed at exit.
use_build() {
    bin=$(realpath "${1:?give the folder that holds weft and the provider files}")
    export FI_PROVIDER_PATH=$bin FI_WEFT_IFACE=lo
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    export OMPI_MCA_oob_tcp_if_include=lo PRTE_MCA_if_include=lo PMIX_MCA_if_include=lo
    export UCX_NET_DEVICES=lo
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
}
