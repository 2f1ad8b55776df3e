#!/bin/sh
# Runs the program of this file's name from the bundle's archive, under $WARPSMITH_RUNNER if that is set.
set -euf
launcher=$(readlink -f -- "$0")
files=$("${launcher%/*}/../unpack")
. "$files/environment"
exec ${WARPSMITH_RUNNER-} "$files/bin/${launcher##*/}" "$@"
