#!/usr/bin/env bash
# Tries Weft on the EFA cards of this host and another, and writes a report to send to its authors.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

usage() {
    cat <<USAGE
usage: $0 HOST [--memory KIND] [--output FILE] [--quick]
Runs the conformance suite between this host and HOST, and compares Weft with libfabric's efa.
HOST needs the same processor and system as this one, and no Weft. Both need libfabric with efa.
  --memory KIND   also use buffers of this kind, such as cuda
  --output FILE   the report [weft-efa-report.txt]
  --quick         only a few cases and one size, to try the set-up
RSH replaces ssh, and PORT the port 7741 at which HOST listens meanwhile. With BIN_DIR set, the weft
and libweft*_fi.so in that folder are used, and nothing is built.
USAGE
}

host='' report=weft-efa-report.txt memory=() cases=() measures=(latency rate bandwidth write read)
while (($#)); do
    case $1 in
    -h | --help) usage && exit ;;
    --memory) memory=(--memory "${2:?--memory needs a kind}") && shift ;;
    --output) report=${2:?--output needs a file} && shift ;;
    --quick) cases=(message/expected rma/write) measures=(latency write --size 64k --rounds 1 --time 20) ;;
    *) if [[ $1 == -* || -n $host ]]; then usage >&2 && exit 2; else host=$1; fi ;;
    esac
    shift
done
[[ -n $host ]] || { usage >&2 && exit 2; }
read -ra rsh <<<"${RSH:-ssh}"
: >"$report"

# Runs the words given on HOST, as they are.
there() {
    "${rsh[@]}" "$host" "$(printf '%q ' "$@")"
}

here=$(mktemp -d)
far=$(there mktemp -d </dev/null) || { rmdir "$here" && echo "$0: cannot run a command on $host" >&2 && exit 1; }
trap 'rm -rf "$here"; there rm -rf "$far" </dev/null' EXIT
"$root/scripts/install.sh" "$here" >/dev/null
tar -cC "$here" . | there tar -xC "$far"

# A login shell would find Amazon's libfabric by itself.
variables=(FI_WEFT_EFA_DEVICE=card FI_EFA_ENABLE_SHM_TRANSFER=0 FI_EFA_USE_DEVICE_RDMA="${FI_EFA_USE_DEVICE_RDMA:-1}")
variables+=(LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/opt/amazon/efa/lib:/opt/amazon/efa/lib64")
for name in ${!FI_WEFT_@}; do
    [[ $name == FI_WEFT_EFA_DEVICE ]] || variables+=("$name=${!name}")
done
near_weft=(env "${variables[@]}" FI_PROVIDER_PATH="$here/lib/libfabric" "$here/bin/weft")
far_weft=(there env "${variables[@]}" FI_PROVIDER_PATH="$far/lib/libfabric" "$far/bin/weft")

# shellcheck disable=SC2016
facts='uname -a; grep PRETTY_NAME /etc/os-release; echo "ulimit -l: $(ulimit -l)"
    for file in /sys/devices/virtual/dmi/id/product_name /sys/module/efa/version; do
        [ ! -r $file ] || echo "$file: $(cat $file)"
    done
    PATH=$PATH:/sbin ldconfig -p | sed -n "s/.*lib\(efa\|ibverbs\)\.so\.1 .*=> //p" | xargs -r realpath'

# HOST may be a name that only ssh knows.
read -r _ _ far_ip _ < <(there printenv SSH_CONNECTION </dev/null) || far_ip=${host#*@}

# across ARGUMENT...   One run of weft, with every other process on HOST.
across() {
    local port=${PORT:-7741} status=0 address=$far_ip
    [[ $far_ip != *:* ]] || address=[$far_ip]
    "${far_weft[@]}" "$1" --listen "$address:$port" </dev/null &
    "${near_weft[@]}" "$@" --connect "$address:$port" </dev/null || status=$?
    # If this end never connected, the listener still waits for its one caller.
    ((status == 0)) || there bash -c ": </dev/tcp/$far_ip/$port" </dev/null 2>/dev/null
    wait $! || true
    return $status
}

# Weft and libfabric's efa as the two ends of one link, both on this host.
exchange() {
    cc -O1 -I/opt/amazon/efa/include -L/opt/amazon/efa/lib{,64} -o "$here/exchange" "$root/prov-efa/tests/exchange.c" -lfabric -ldl &&
        env "${variables[@]}" FI_PROVIDER_PATH="$here/lib/libfabric" FI_WEFT_STATS=1 "$here/exchange" weft_efa efa
}

failed=()
# step TITLE COMMAND...   A step that fails is as worth reporting, so the others still run.
step() {
    local title=$1 start=$SECONDS outcome=passed
    shift
    echo "== $title" | tee -a "$report"
    "$@" 2>&1 | tee -a "$report" || { outcome=FAILED && failed+=("$title"); }
    printf '== %s in %d s\n\n' $outcome $((SECONDS - start)) | tee -a "$report"
}

step "This host" sh -c "$facts"
step "The other host" there sh -c "$facts" </dev/null
step "weft info on this host" "${near_weft[@]}" info
step "weft info on the other host" "${far_weft[@]}" info </dev/null
step "The conformance suite" across test -p weft_efa "${memory[@]}" "${cases[@]}"
step "Speed beside libfabric's efa" across bench -p weft_efa --vs efa "${memory[@]}" "${measures[@]}"
step "Traffic between weft_efa and libfabric's efa" exchange

echo "${#failed[@]} steps failed${failed[*]:+: $(IFS=';' && echo "${failed[*]}")}" | tee -a "$report"
echo "Please send us $report"
((${#failed[@]} == 0))
