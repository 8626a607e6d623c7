#!/usr/bin/env bash
# Runs part of the suite as the user nobody. Anyone but root has run all of it that way already.
# usage: unprivileged.sh BIN_DIR [ARGUMENTS OF weft test]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../common.sh"
use_build "${1:-}"
shift

if ((EUID != 0)); then
    echo "ok  the suite has run without root already"
    exit
fi
(($# > 0)) || set -- -p weft -p weft_efa message/ rma/ cancel/ wait/ route/ shm/ guest/ peer_loss/ --skip cut_link

cp "$bin/weft" "$bin"/libweft*_fi.so "$scratch"
chmod -R a+rX "$scratch"
cd "$scratch"
FI_PROVIDER_PATH=$scratch setpriv --reuid=65534 --regid=65534 --clear-groups ./weft test "$@"
