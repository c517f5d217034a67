#!/bin/bash
# Runs tests under AddressSanitizer and UBSan, on a copy of the sources. Needs gcc.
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
from fluidc._kernels import runtime
from fluidc.runtime import lines

def read_one_too_many():
    x = np.lib.stride_tricks.as_strided(np.ones(2**16 - 1, "float32"), (1, 2**16), (0, 4))
    lines.along_lines("softmax", [np.empty_like(x)], [x])

runtime.run_isolated(read_one_too_many)
PYTHON
grep -q AddressSanitizer "$work/overrun" || fail "a deliberate overrun went unnoticed"

# So must a task that overruns a value which only the next task reads.
sanitized_python - 2> "$work/overrun" <<'PYTHON' || true
import numpy as np
from fluidc.runtime import linking, traced

def read_one_too_many(values, lods):
    return (values[0] + 1).strided((100,), (8,), skipped=8) * 2

linking.uses_arenas = False
traced.TracedFunction(read_one_too_many).call([np.ones(100)])
PYTHON
grep -q AddressSanitizer "$work/overrun" || fail "a deliberate overrun in a task went unnoticed"

(($#)) || set -- tests/kernels tests/regions tests/test_parity.py tests/ops/test_native_operators.py \
    tests/runtime/test_{deferred_arrays,traced_functions,native_steps,absurd_sizes}.py
# The reports go straight to descriptor 2, which pytest must leave alone.
sanitized_python -m pytest --quiet --capture=sys --without-arenas "$@"
