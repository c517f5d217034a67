#!/bin/bash
# Installs a wheel where no compiler can be found, and trains with it in another folder: on each
# Python with the newest dependencies, and on the first also with the oldest that it declares.
# Usage: tools/check_wheel.sh WHEEL PYTHON...
# shellcheck source=tools/common.sh
source "$(dirname "$0")/common.sh"

(($# >= 2)) || fail "usage: $0 WHEEL PYTHON..."
wheel=$(realpath "$1")

# check PYTHON PINS...
check() (
    new_environment "$1" --only-binary :all: "$wheel" pytest hypothesis "${@:2}"
    cd "$work"
    env/bin/python --version
    env/bin/pip list --format freeze | grep -E '^(numpy|scipy|protobuf|threadpoolctl|tqdm)='
    export PATH=$work/env/bin PYTHONDONTWRITEBYTECODE=1
    fluidc info
    fluidc train lm --epochs 1 --output env/model
    pytest --quiet -p no:cacheprovider "$root"/tests/{kernels,test_parity.py}
)

mapfile -t oldest < <("$2" - "$root/pyproject.toml" <<'PYTHON'
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    print("\n".join(tomllib.load(file)["project"]["dependencies"]).replace(">=", "=="))
PYTHON
)
check "$2" "${oldest[@]}"
for python in "${@:2}"; do
    check "$python"
done
"$work/env/bin/pip" install --quiet torch
"$work/env/bin/python" "$root/tools/check_shared_threads.py"
