#!/usr/bin/env bash
# Builds Weft, then installs PREFIX/bin/weft and the provider files in PREFIX/lib/libfabric.
set -euo pipefail

usage() {
    echo "usage: $0 PREFIX"
    echo "With BIN_DIR set, installs the weft and libweft*_fi.so in that folder and builds nothing."
}

case "$#:${1:-}" in
1:-h | 1:--help) usage; exit ;;
1:[!-]*) prefix=$1 ;;
*) usage >&2; exit 2 ;;
esac

# Before the build, so that a prefix which cannot be written costs no wait.
folders=("$prefix/bin" "$prefix/lib/libfabric")
if ! (umask 022 && mkdir -p "${folders[@]}") || [[ ! -w ${folders[0]} || ! -w ${folders[1]} ]]; then
    echo "$0: cannot write to $prefix; choose another prefix, such as ~/.local" >&2
    exit 1
fi

if [[ -z ${BIN_DIR:-} ]]; then
    if ! command -v cargo >/dev/null; then
        echo "$0: cargo is not on the PATH; install Rust from https://rustup.rs" >&2
        exit 1
    fi
    root=$(cd "$(dirname "$0")/.." && pwd)
    target=${CARGO_TARGET_DIR:-$root/target}
    cargo build --release --locked --manifest-path "$root/Cargo.toml" --target-dir "$target" \
        -p weft-fabtests -p 'weft*-fi'
    BIN_DIR=$target/${CARGO_BUILD_TARGET:+$CARGO_BUILD_TARGET/}release
fi

for file in weft libweft_fi.so; do
    if [[ ! -f $BIN_DIR/$file ]]; then
        echo "$0: $BIN_DIR has no $file; unset BIN_DIR to build it" >&2
        exit 1
    fi
done

# install replaces each file rather than writing into it, so running jobs are not disturbed.
install -m 755 "$BIN_DIR/weft" "$prefix/bin/"
install -m 644 "$BIN_DIR"/libweft*_fi.so "$prefix/lib/libfabric/"
echo "Installed $prefix/bin/weft and the provider files in $prefix/lib/libfabric"
