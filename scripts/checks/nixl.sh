#!/usr/bin/env bash
# Has NIXL, unmodified from its wheel, write and read through Weft: host memory, and GPU memory on
# the stand-in for CUDA.
# usage: nixl.sh BIN_DIR
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
has_conda NIXL || exit 0
restart_in_own_network "$@"
use_build "${1:-}"
ip link set lo up

locate=("$bin/weft-stand-ins")
[[ -x ${locate[0]} ]] || locate=(cargo run -q --locked --manifest-path "$root/Cargo.toml" -p weft-stand-ins --)
# NIXL's plugin needs libfabric 1.20 or later, and does not load without CUDA's two libraries.
preloaded=$tools/openmpi5/lib/libfabric.so.1
libraries=$("${locate[@]}" cuda):$tools/nixl/nvidia/cu13/lib

# NIXL takes GPU memory only if hwloc shows it an NVIDIA GPU.
cat >"$scratch/gpu.xml" <<'END'
<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0x1" complete_cpuset="0x1" allowed_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1" allowed_nodeset="0x1" gp_index="1">
    <object type="NUMANode" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1" gp_index="2"/>
    <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1" gp_index="3"/>
    <object type="PCIDev" gp_index="4" pci_busid="0000:1a:00.0" pci_type="0302 [10de:2330] [10de:0000] a1"/>
  </object>
</topology>
END

# transfer ALIAS PROVIDER CARRIER MEMORY
transfer() {
    local log=$scratch/log
    LD_PRELOAD=$preloaded LD_LIBRARY_PATH=$libraries PYTHONPATH=$tools/nixl HWLOC_XMLFILE=$scratch/gpu.xml \
        WEFT_STAND_IN_TOLERATE=leak,free-while-imported timeout --kill-after 5 60 \
        "$bin/weft" run --stats --as "$1" -p "$2" -- \
        "$tools/python/bin/python" "$root/scripts/checks/nixl-transfer.py" "$4" >"$log" 2>&1 || {
        tail -n 40 "$log"
        fail "NIXL with $4 on $2 as $1"
    }
    (($(grep -c "weft: pid=.* $3_operations=" "$log") == 2)) || fail "$2 did not carry it: $(cat "$log")"
    (($(grep -c "provider=$2 as=$1 interface=lo" "$log") == 2)) || fail "no opening lines: $(cat "$log")"
    echo "ok  $4 on $2 as $1"
}

transfer tcp weft shm DRAM
transfer tcp weft_tcp tcp DRAM
transfer efa weft shm VRAM
transfer efa weft_efa efa VRAM
