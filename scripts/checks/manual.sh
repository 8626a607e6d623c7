#!/usr/bin/env bash
# Checks the links of every Markdown page, and runs its code blocks. docs/testing.md says how a
# block is marked.
# usage: manual.sh BIN_DIR [PAGE...]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
use_build "${1:-}"
shift

[[ -e $tools/python/ready ]] || leave_out "the manual's samples, for want of scripts/setup.sh's Python"
unshare --map-root-user --net true || leave_out "the manual's samples, for want of user namespaces"
for file in libweft.rlib libweft_python.so weft-stand-ins; do
    [[ -e $bin/$file ]] || fail "$bin has no $file; build the whole workspace"
done

# The Python package, as its wheel lays it out. The module is copied, because python.sh links it anew.
mkdir "$scratch/site"
cp -r "$root/python/weft" "$scratch/site/"
cp "$bin/libweft_python.so" "$scratch/site/weft/_native.abi3.so"
ln -s "$bin" "$scratch/site/weft/bin"

# A sample runs as a reader's would, with no variable of Weft's set. Its private network confines it.
unset FI_PROVIDER FI_PROVIDER_PATH FI_WEFT_IFACE OMPI_MCA_oob_tcp_if_include PRTE_MCA_if_include PMIX_MCA_if_include
export OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_hwloc_base_binding_policy=none
# Samples free their buffers as programs do, without waiting for peers to unmap them.
export WEFT_STAND_IN_TOLERATE=free-while-imported
export PYTHONPATH=$scratch/site PYTHONDONTWRITEBYTECODE=1 RUSTUP_HOME=${RUSTUP_HOME:-$HOME/.rustup}
export PATH=$root/scripts/checks/manual/bin:$bin:$tools/python/bin:$PATH
python3 "$root/scripts/checks/manual/run.py" "$bin" "$scratch" "$@"
