#!/bin/bash
# Runs a wheel on an emulated x86-64 CPU without AVX. Needs qemu-user.
# Usage: tools/check_old_cpu.sh WHEEL
# shellcheck source=tools/common.sh
source "$(dirname "$0")/common.sh"

(($# == 1)) || fail "usage: $0 WHEEL"
new_environment python3 --only-binary :all: "$1" pytest hypothesis
cd "$work"
export PYTHONDONTWRITEBYTECODE=1
# OpenBLAS must choose its code by the emulated CPU, not by a setting meant for the real one.
unset OPENBLAS_CORETYPE
nehalem() { qemu-x86_64 -cpu Nehalem env/bin/python "$@"; }

nehalem "$root/tools/sample_results.py" emulated.npz
env/bin/python "$root/tools/sample_results.py" native.npz --compare emulated.npz
nehalem -m pytest --quiet -p no:cacheprovider "$root/tests/test_parity.py" \
    -k "rnn_ or lod_recurrent or tagging_ or train_optimizers"
