#!/bin/sh
# Installs, upgrades or removes NearGPU on Linux and macOS: finds a Python, and hands over to install.py.
set -eu

suits() {
    "$1" -I -c "$2; import sys; sys.exit(sys.version_info < (3, 11) or sys.maxsize < 2**32)" 2>/dev/null
}

if [ -n "${PYTHON:-}" ]; then
    set -- "$PYTHON" "$(dirname "$0")/install.py" "$@"
    suits "$1" pass && exec "$@"
    echo "PYTHON is $1, which is not a 64-bit Python 3.11 or later. Correct it, or unset it." >&2
    exit 1
fi

# One that brings pip comes first. For one that does not, install.py looks further, or says what to do.
# CuPy has no build for 3.15 yet, so the others come before it.
for needed in "import ensurepip" pass; do
    for python in python3.14 python3.13 python3.12 python3.11 python3 python3.15 /opt/homebrew/bin/python3 /usr/local/bin/python3; do
        if suits "$python" "$needed"; then
            exec "$python" "$(dirname "$0")/install.py" "$@"
        fi
    done
done

cat >&2 <<'TEXT'
NearGPU needs a 64-bit Python 3.11 or later, and none was found. Install one, and run this again:
  Debian 12, Ubuntu 24.04 or later:  sudo apt install python3-venv
  Ubuntu 22.04:                      sudo apt install python3.11-venv
  Fedora, RHEL:                      sudo dnf install python3.12
  macOS:                             brew install python, or the installer from python.org
To name one that is not on the PATH, set PYTHON.
TEXT
exit 1
