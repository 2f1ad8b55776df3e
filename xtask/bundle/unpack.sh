#!/bin/sh
# Unpacks the bundle's archive, unless an earlier run has, and prints the folder that holds its files.
set -eu
archive=$(dirname -- "$0")/programs.tar.xz

fail() {
    echo "error: $1" >&2
    exit 1
}

decompress() {
    if command -v xz >/dev/null; then
        xz --decompress
    elif command -v python3 >/dev/null; then
        python3 -c 'import lzma, sys; sys.stdout.buffer.write(lzma.decompress(sys.stdin.buffer.read()))'
    else
        fail "unpacking $archive needs xz or python3"
    fi
}

# Programs are run from here, so nobody else may have made it.
cache=${TMPDIR:-/tmp}/warpsmith-$(id -u)
mkdir -m 700 -- "$cache" 2>/dev/null || true
[ -O "$cache" ] && [ -w "$cache" ] && [ ! -L "$cache" ] ||
    fail "cannot use $cache. Set TMPDIR to a folder that you can write in."

checksum=$(cksum <"$archive")
folder=$cache/${checksum%% *}-${checksum##* }
if [ ! -d "$folder" ]; then
    draft=$(mktemp -d -- "$cache/draft-XXXXXX")
    trap 'rm -rf -- "$draft"' EXIT
    mkdir -- "$draft/files"
    decompress <"$archive" >"$draft/tar" && tar -xmof - -C "$draft/files" <"$draft/tar" ||
        fail "cannot unpack $archive into $cache"
    # The folder appears whole or not at all. Of several runs that start together, one wins.
    mv -T -- "$draft/files" "$folder" 2>/dev/null || [ -d "$folder" ] || fail "cannot make $folder"
fi
set -- "$folder"/bin/*
[ -x "$1" ] ||
    fail "cannot run the programs in $folder. Remove it, or set TMPDIR to a folder that allows programs."
readlink -f -- "$folder"
