#!/usr/bin/env bash
# Installs what the tests need: Debian packages, and under target/tools NIXL, the MPI libraries and
# the libfabric that Debian lacks. Does nothing where they are in place.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

packages=(
    build-essential bzip2 ca-certificates curl iproute2 libfabric-bin libfabric-dev libibverbs-dev nftables
    gcc-aarch64-linux-gnu ibverbs-providers libc6-dev-arm64-cross qemu-user-static
    libopenmpi-dev openmpi-bin python3-dev python3-venv shellcheck valgrind
)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${packages[@]}" >/dev/null
fi

if [[ ! -e $tools/python/ready || ! -x $tools/python/bin/maturin ]]; then
    python3 -m venv --clear "$tools/python"
    pip=("$tools/python/bin/pip" --quiet --disable-pip-version-check)
    "${pip[@]}" install "mpi4py==$mpi4py_version" maturin mypy numpy pytest ruff
    # mpi4py's tests are only in its source package.
    "${pip[@]}" download --no-deps --no-binary mpi4py --dest "$tools" "mpi4py==$mpi4py_version"
    tar -xzf "$tools/mpi4py-$mpi4py_version.tar.gz" -C "$tools"
    touch "$tools/python/ready"
fi

if [[ ! -e $tools/nixl/ready ]]; then
    # Its dependencies would bring PyTorch, which the test does without.
    "$tools/python/bin/pip" --quiet --disable-pip-version-check install --no-deps --no-compile --upgrade \
        --target "$tools/nixl" nixl-cu13==1.5.2 'nvidia-cuda-runtime==13.0.*'
    touch "$tools/nixl/ready"
fi

conda_environment() {
    local prefix=$tools/$1 conda
    shift
    [[ -e $prefix/ready ]] && return
    conda=$(command -v micromamba || command -v mamba || command -v conda) ||
        leave_out "Open MPI 5, MPICH 5, UCX and libfabric 2.6, for want of micromamba, mamba or conda"
    rm -rf "$prefix"
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
        libfabric=2.6 "mpi4py=$mpi4py_version" numpy python=3.12 "$@" >/dev/null
    touch "$prefix/ready"
}
conda_environment openmpi5 openmpi=5
conda_environment mpich5 mpich=5
