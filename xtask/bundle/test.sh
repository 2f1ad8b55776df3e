#!/bin/sh
# Runs every test that can use a GPU, and fails if there is none. The arguments go to each test binary:
# `./test softmax` runs the tests with that in their names. Each binary runs under $WARPSMITH_RUNNER if that is set.
set -u
files=$("$(dirname -- "$(readlink -f -- "$0")")/unpack") || exit
. "$files/environment"
export WARPSMITH_REQUIRE_GPU=1

# The paths that cargo compiled into the tests belong to the machine that built them.
for program in "$files"/bin/*; do
    [ -f "$program" ] && export "CARGO_BIN_EXE_${program##*/}=$program"
done

# A test binary refuses the flag twice.
list=--list
case " $* " in *' --list '*) list='' ;; esac

# The tests that need a GPU are ignored unless they are asked for, and some need the pool too.
case " $* " in *' --include-ignored '* | *' --ignored '*) ;; *) set -- --include-ignored "$@" ;; esac
[ "${WARPSMITH_NO_POOL-}" != 1 ] || set -- --skip pooled "$@"

matched='' failed=''
for tests in "$files"/tests/*; do
    if ! listing=$("$tests" $list "$@" 2>&1); then
        echo "$listing" >&2
        case $listing in
        *libcuda.so.1*) echo "error: libcuda.so.1 is missing. These tests need an NVIDIA GPU and its driver." >&2 ;;
        *) echo "error: cannot start $tests" >&2 ;;
        esac
        exit 1
    fi
    echo "$listing" | grep -q ': test$' || continue
    matched=yes
    echo "==== ${tests##*/}"
    (set -f && exec ${WARPSMITH_RUNNER-} "$tests" "$@") || failed="$failed ${tests##*/}"
done

if [ -z "$matched" ]; then
    echo "error: no test matches: $*" >&2
    exit 1
elif [ -n "$failed" ]; then
    echo "error: tests failed in$failed" >&2
    exit 1
fi
echo "All tests passed."
