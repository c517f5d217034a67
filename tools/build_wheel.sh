#!/bin/bash
# Builds the sdist, and from it a Linux wheel with OpenMP inside. Both go to FOLDER.
# Usage: tools/build_wheel.sh [FOLDER]    (default: wheelhouse)
# shellcheck source=tools/common.sh
source "$(dirname "$0")/common.sh"

copy_sources
new_environment python3 build auditwheel patchelf abi3audit
export PATH=$work/env/bin:$PATH

python -m build --outdir "$work/dist" "$work/source" > "$work/log" 2>&1 || fail "$(cat "$work/log")"
auditwheel repair --strip --wheel-dir "$work/repaired" "$work"/dist/*.whl
wheel=$(echo "$work"/repaired/*.whl)
size=$(stat --format=%s "$wheel")

[[ $wheel == *-cp311-abi3-manylinux* ]] || fail "$wheel is not an abi3 manylinux wheel"
abi3audit --strict "$wheel"
[[ $(python -m zipfile --list "$wheel") == *fluidc.libs/lib*omp* ]] || fail "OpenMP is not bundled"
[[ $(python -m zipfile --list "$wheel") == *licenses/libgomp.txt* ]] || fail "libgomp has no notice"
[[ $(python -m zipfile --list "$wheel") == *licenses/libomp.txt* ]] || fail "libomp has no notice"
((size < 5000000)) || fail "the wheel has $size bytes, which is over 5 MB"

mkdir -p "${1:-wheelhouse}"
cp "$wheel" "$work"/dist/*.tar.gz "${1:-wheelhouse}"
echo "$(basename "$wheel"): $size bytes"
