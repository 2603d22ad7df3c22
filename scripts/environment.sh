# Sourced by the other scripts: `environment DIR EXTRAS` makes a virtual environment and activates it.
# It is installed into again only when setup.cfg has changed.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

environment() {
    [ -x "$1/bin/python" ] || "${PYTHON:-python3}" -m venv "$1"
    export PATH="$PWD/$1/bin:$PATH"
    if ! cmp -s setup.cfg "$1/setup.cfg"; then
        echo "Installing into $1 ..." >&2
        python -m pip install --quiet --editable ".[$2]"
        cp setup.cfg "$1/setup.cfg"
    fi
}

# `beside DIR PACKAGE...` installs just those into DIR, for the processes that put it on their path.
beside() {
    if [ "$(cat "$1/packages" 2>/dev/null)" != "${*:2}" ]; then
        echo "Installing into $1 ..." >&2
        rm -rf "$1"
        python -m pip install --quiet --no-deps --target "$1" "${@:2}"
        echo "${*:2}" >"$1/packages"
    fi
}
