# shellcheck shell=bash
# Sourced by the drop-in's test steps. It builds the library, and ends in an empty scratch folder.

# shellcheck source=scripts/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../../scripts/lib.sh"
need umf

INTEL=$USMPOOL_DRIVERS/umf/lib
WORK=$(mktemp -d)
OURS=$WORK/lib
trap 'rm -rf "$WORK"' EXIT

cargo build --quiet --manifest-path "$ROOT/capi/umf/Cargo.toml" --profile "${PROFILE:-dev}"
install -D "${CARGO_TARGET_DIR:-$ROOT/target}/${PROFILE:-debug}/libumf.so" "$OURS/libumf.so.1"
cd "$WORK" || exit

# compile NAME [FLAG...]: builds one of the C programs against Intel's own headers.
compile() {
    cc -std=gnu11 -O2 -Wall -Wextra -Werror -D_GNU_SOURCE -isystem "$USMPOOL_DRIVERS/umf/include" \
        "$ROOT/capi/umf/tests/$1.c" -o "$1" "${@:2}"
}

# compile_linked NAME [FLAG...]: the same, linked with Intel's library as a user's program is.
compile_linked() {
    compile "$@" "$INTEL/libumf.so.1" -Wl,-rpath-link,"$INTEL"
}

compile_runtime_client() {
    need ur neo-rolling
    local runtime=$USMPOOL_DRIVERS/ur
    compile unified_runtime -isystem "$runtime/include" -L"$runtime/lib" -lur_loader -Wl,-rpath-link,"$runtime/lib:$INTEL"
}

# runtime_client LIBRARY_FOLDER ADAPTER MODE: runs it on Level Zero adapter 1 or 2.
runtime_client() {
    local platforms=(Level-Zero 'Level-Zero V2')
    LD_LIBRARY_PATH=$1:$USMPOOL_DRIVERS/ur/lib:$INTEL ONEAPI_DEVICE_SELECTOR=level_zero:gpu UR_LOADER_USE_LEVEL_ZERO_V2=$(($2 - 1)) \
        "$ROOT/scripts/with-driver" --unchecked neo-rolling ./unified_runtime "$1/libumf.so.1" "${platforms[$2 - 1]}" "$3"
}
