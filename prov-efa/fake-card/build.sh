#!/usr/bin/env bash
# Builds fake-efa, which runs a command on the real libibverbs and libefa over a fake kernel and cards.
# usage: build.sh FOLDER   Then `FOLDER/fake-efa` with no arguments lists its options.
set -euo pipefail
out=$(realpath "${1:?give the folder to build in}")
cd "$(dirname "$0")"
flags=(-O1 -g -Wall -Werror -U_FORTIFY_SOURCE)
cc "${flags[@]}" -o "$out/fake-efa" main.c kernel.c card.c dma.c sysfs.c
cc "${flags[@]}" -shared -fPIC -o "$out/preload.so" preload.c doorbells.c
