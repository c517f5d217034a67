# shellcheck shell=bash
# Sourced by each script: $root is the clone, and $work a folder that goes when the script ends.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONPATH

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# Copies the sources, without anything built, to $work/source.
copy_sources() {
    mkdir "$work/source"
    git -C "$root" ls-files -z --cached --others --exclude-standard |
        tar -C "$root" --null --ignore-failed-read -T - -cf - | tar -C "$work/source" -xf -
}

# new_environment PYTHON ARGUMENTS...: makes $work/env anew, and runs pip install there.
new_environment() {
    "$1" -m venv --clear "$work/env"
    "$work/env/bin/pip" install --quiet "${@:2}"
}
