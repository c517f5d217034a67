#!/bin/bash
# Checks the C kernels as other compilers build them, and the message of a build without OpenMP.
# Needs clang, gcc-aarch64-linux-gnu and qemu-user.
# Usage: tools/check_compilers.sh [aarch64] [clang] [no-openmp]    (default: all)
# shellcheck source=tools/common.sh
source "$(dirname "$0")/common.sh"

# run_on_aarch64 COMPILER...
run_on_aarch64() {
    local c=$root/fluidc/_kernels/c
    for bits in 32 64; do
        "$@" -O2 -fno-math-errno -ffp-contract=fast -Wall -Werror -DISA=neon -DREAL_BITS=$bits \
            -c "$c/kernels.c" -o "$work/neon$bits.o"
    done
    aarch64-linux-gnu-gcc -O1 -Wall -Werror -static -I "$c" "$root/tools/check_kernels.c" \
        "$c/variants.c" "$work"/neon{32,64}.o -lm -o "$work/check_kernels"
    qemu-aarch64 "$work/check_kernels"
    for format in int8 bfloat16; do
        "$@" -O2 -Wall -Werror -Wno-psabi -I "$c" -c "$root/tools/check_$format.c" -o "$work/$format.o"
        aarch64-linux-gnu-gcc -static "$work/$format.o" -lm -o "$work/check_$format"
        qemu-aarch64 -cpu max "$work/check_$format"
    done
}

check_aarch64() {
    run_on_aarch64 aarch64-linux-gnu-gcc
    run_on_aarch64 clang --target=aarch64-linux-gnu
}

# The whole package, on LLVM's OpenMP (libomp-dev), as macOS has it.
check_clang() {
    CC=clang LDSHARED="clang -shared" new_environment python3 "$work/source" pytest hypothesis
    "$work/env/bin/pytest" --quiet "$work"/source/tests/{kernels,regions,runtime}
}

check_no_openmp() {
    cat > "$work/cc" <<'SHELL'
#!/bin/sh
case "$*" in *-fopenmp*) echo "unsupported option '-fopenmp'" >&2; exit 1 ;; esac
exec cc "$@"
SHELL
    chmod +x "$work/cc"
    if CC=$work/cc new_environment python3 --no-deps "$work/source" 2> "$work/log"; then
        fail "the build succeeded without OpenMP"
    fi
    grep -A 5 "needs a C compiler with OpenMP" "$work/log" || fail "$(cat "$work/log")"
}

copy_sources
(($#)) || set -- aarch64 clang no-openmp
for check in "$@"; do
    [[ $check =~ ^(aarch64|clang|no-openmp)$ ]] || fail "there is no check '$check'"
    echo "== $check"
    "check_${check/-/_}"
done
