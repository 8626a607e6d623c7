#!/usr/bin/env bash
# Builds a relocatable tarball and a .deb, and prints their paths.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

usage() {
    echo "usage: $0 [--arch x86_64|aarch64] [FOLDER]"
    echo "The packages go to FOLDER, by default target/packages. Another processor than this one needs"
    echo "its Rust target and Debian's cross compiler, such as gcc-aarch64-linux-gnu."
    echo "With BIN_DIR set, packs the weft and libweft*_fi.so in that folder and builds nothing."
}

processor=$(uname -m)
if [[ ${1:-} == --arch && ${2:-} =~ ^(x86_64|aarch64)$ ]]; then
    processor=$2
    shift 2
fi
case "$#:${1:-}" in
1:-h | 1:--help) usage && exit ;;
0: | 1:[!-]*) out=${1:-$root/target/packages} ;;
*) usage >&2 && exit 2 ;;
esac

# What the names of the tools for that processor start with.
cross=
if [[ $processor != "$(uname -m)" ]]; then
    cross=$processor-linux-gnu-
    command -v "${cross}gcc" >/dev/null || fail "${cross}gcc is not installed"
    build_for "$processor"
fi

umask 022
mkdir -p "$out"
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

tree=$stage/tree
"$root/scripts/install.sh" "$tree" >/dev/null
binaries=("$tree/bin/weft" "$tree"/lib/libfabric/*)
"${cross}strip" --strip-debug "${binaries[@]}" || fail "the files are not for $processor; see --arch"
if [[ $cross ]]; then
    version=$(grep -m 1 -oP '^version = "\K[^"]+' "$root/Cargo.toml")
else
    version=$("$tree/bin/weft" --version)
    version=${version#weft }
fi

manual=$tree/share/doc/weft
install -D -m 644 "$root/LICENSE" "$manual/copyright"
find "$root" -maxdepth 1 -name '*.md' -exec cp -t "$manual" {} +
cp -r "$root/docs" "$manual/"

name=weft-$version-$processor-linux
tar -czf "$out/$name.tar.gz" --owner 0 --group 0 --sort name --transform "s/^tree/$name/" -C "$stage" tree
echo "$out/$name.tar.gz"

if ! command -v dpkg-deb >/dev/null; then
    echo "$0: no .deb was built, because dpkg-deb is not installed" >&2
    exit
fi
glibc=$("${cross}objdump" -p "${binaries[@]}" | grep -oP 'GLIBC_\K[0-9.]+' | sort -V | tail -n 1)
case $processor in
x86_64) architecture=amd64 ;;
aarch64) architecture=arm64 ;;
*) architecture=$(dpkg --print-architecture) ;;
esac

# Debian's libfabric looks in this folder when FI_PROVIDER_PATH is unset.
deb=$stage/deb
libraries=$deb/usr/lib/$processor-linux-gnu
mkdir -p "$deb/DEBIAN" "$libraries"
mv "$tree/lib/libfabric" "$libraries/"
mv "$tree/bin" "$tree/share" "$deb/usr/"
cat >"$deb/DEBIAN/control" <<CONTROL
Package: weft
Version: $version
Architecture: $architecture
Maintainer: The Weft project
Section: net
Priority: optional
Installed-Size: $(du -sk "$deb/usr" | cut -f 1)
Depends: libc6 (>= $glibc), libgcc-s1
Recommends: libfabric1 (>= 1.17)
Description: libfabric provider for shared memory, TCP and EFA
 Weft carries tagged messages, RMA and atomics from host or GPU memory.
 Select it with FI_PROVIDER=weft, or start a job with "weft run".
CONTROL
file=$out/weft_${version}_$architecture.deb
dpkg-deb --root-owner-group -Zgzip -z6 --build "$deb" "$file" >/dev/null
echo "$file"
