#!/bin/bash
# Runs the kernel tests under AddressSanitizer and UBSan, on a copy of the sources. Needs gcc.
# Usage: tools/sanitize.sh [PYTEST ARGUMENTS]
# shellcheck source=tools/common.sh
source "$(dirname "$0")/common.sh"

sanitizers="-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
copy_sources
cd "$work/source"
CC=gcc CFLAGS="-O1 -g1 -fno-omit-frame-pointer -fno-wrapv $sanitizers" LDFLAGS=$sanitizers \
    new_environment python3 --editable . pytest hypothesis

# Python does not free everything at exit, and some tests ask for more memory than there is.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
# ASan finds the C++ runtime, which NumPy and SciPy throw exceptions with, only if it loads early.
runtimes="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so.6)"
sanitized_python() { LD_PRELOAD=$runtimes PYTHONMALLOC=malloc "$work/env/bin/python" "$@"; }

# A clean result means something only if a kernel that overruns a pooled array is caught.
sanitized_python - 2> "$work/overrun" <<'PYTHON' || true
import numpy as np
from fluidc._kernels import rowwise, runtime

def read_one_too_many():
    x = np.lib.stride_tricks.as_strided(np.ones(2**16 - 1, "float32"), (1, 2**16), (0, 4))
    rowwise.apply("softmax", (np.empty_like(x), x))

runtime.run_isolated(read_one_too_many)
PYTHON
grep -q AddressSanitizer "$work/overrun" || fail "a deliberate overrun went unnoticed"

(($#)) || set -- tests/kernels tests/rows tests/test_parity.py
# The reports go straight to descriptor 2, which pytest must leave alone.
sanitized_python -m pytest --quiet --capture=sys "$@"
