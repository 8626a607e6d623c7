# shellcheck shell=bash
# Source it, and call use_stand_in_card.

# Builds the stand-in EFA card in the folder given, and has programs started from here load it.
# WEFT_STAND_IN_CARD_FAULTS may name "old" (no reads or senders' addresses), "no-wake" and "mute".
use_stand_in_card() {
    local folder=$1 sources version
    sources=$(dirname "${BASH_SOURCE[0]}")
    mkdir -p "$folder/sys/"{efa_0,class/infiniband_verbs,drivers/efa,0000:00:06.0}
    # What libfabric reads about a card.
    echo 6 >"$folder/sys/class/infiniband_verbs/abi_version"
    ln -s ../0000:00:06.0 "$folder/sys/efa_0/device"
    ln -s ../drivers/efa "$folder/sys/0000:00:06.0/driver"
    # The loader wants the versions to exist, but takes symbols that have none.
    for version in IBVERBS_1.{0..14} EFA_1.{0..4}; do
        echo "$version {};"
    done >"$folder/versions"
    cc -shared -fPIC -O1 -g -Wall -Werror -Wl,--version-script="$folder/versions",-Bsymbolic \
        -o "$folder/libibverbs.so.1" "$sources"/*.c
    ln -s libibverbs.so.1 "$folder/libefa.so.1"
    export WEFT_STAND_IN_CARD=$folder SYSFS_PATH=$folder/sys
    export LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    # This outranks a search path that is built into libfabric.
    export LD_PRELOAD="libibverbs.so.1 libefa.so.1"
}
