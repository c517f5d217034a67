#!/bin/bash
# Runs the tests of many threads under ThreadSanitizer, on a copy of the sources. Needs gcc.
# Usage: tools/sanitize_threads.sh [PYTEST ARGUMENTS]
# shellcheck source=tools/common.sh
source "$(dirname "$0")/common.sh"

copy_sources
cd "$work/source"
# The wrappers, in c/team.h, tell the sanitizer of libgomp's fork, barrier and join.
wrappers=-Wl,--wrap=GOMP_parallel,--wrap=GOMP_barrier
CC=gcc CFLAGS="-O1 -g1 -fsanitize=thread" LDFLAGS="-fsanitize=thread $wrappers" \
    new_environment python3 --editable . pytest hypothesis

# OpenBLAS's own threads synchronise in ways that the sanitizer cannot see.
export OPENBLAS_NUM_THREADS=1
# So does the C library, when it frees the thread-local memory of a thread that has ended.
echo race:_dl_deallocate_tls > "$work/suppressions"
export TSAN_OPTIONS=suppressions=$work/suppressions
# gcc's runtime needs fixed address ranges, which a randomised layout may already have taken.
sanitized_python() {
    setarch --addr-no-randomize \
        env LD_PRELOAD="$(gcc -print-file-name=libtsan.so)" "$work/env/bin/python" "$@"
}

# A clean result means something only if threads that write to the same row are caught.
sanitized_python - 2> "$work/race" <<'PYTHON' || true
import numpy as np
import fluidc
from fluidc._kernels import threads
from fluidc.runtime import lines

threads.set_oversubscribed(True)
threads.set_smallest_part(1)
fluidc.set_num_threads(8)
x = np.ones((64, 256), "float32")
overlapping_rows = np.lib.stride_tricks.as_strided(np.empty(512, "float32"), x.shape, (4, 4))
lines.along_lines("softmax", [overlapping_rows], [x])
PYTHON
grep -q "SUMMARY: ThreadSanitizer: data race .*_kernels/c/" "$work/race" ||
    fail "a deliberate race went unnoticed: $(cat "$work/race")"

(($#)) || set -- tests/regions tests/runtime -k many_threads
# The reports go straight to descriptor 2, which pytest must leave alone. Any report fails the run.
sanitized_python -m pytest --quiet --capture=sys "$@"
