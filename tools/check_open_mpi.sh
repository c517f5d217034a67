#!/bin/bash
# Runs the tests of real ranks under Open MPI. It needs an environment of its own, since its
# launcher has the same name as MPICH's; all other packages come from PYTHON's.
# Usage: tools/check_open_mpi.sh PYTHON [PYTEST ARGUMENTS]
# shellcheck source=tools/common.sh
source "$(dirname "$0")/common.sh"

(($# >= 1)) || fail "usage: $0 PYTHON [PYTEST ARGUMENTS]"
packages_of() { "$1" -c "import sysconfig; print(sysconfig.get_path('platlib'))"; }

new_environment "$1" openmpi mpi4py
python=$work/env/bin/python
PYTHONPATH=$root:$(packages_of "$python"):$(packages_of "$1")
export PYTHONPATH

library=$("$python" -c "
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(MPI.get_vendor()[0])")
[[ $library == "Open MPI" ]] || fail "mpi4py loads $library"

# Open MPI's launcher listens on every interface, so where possible it gets only a loopback.
isolated=(unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh)
"${isolated[@]}" true 2> /dev/null || isolated=()

"${isolated[@]}" "$python" -m pytest "$root/tests/distributed/test_ranks.py" "${@:2}"
