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
