#!/bin/sh
# Installs, upgrades or removes NearGPU on Linux and macOS: finds or fetches a Python, and hands over to install.py.
set -eu

installer="$(dirname "$0")/install.py"
root="$HOME/.local/lib/neargpu"
own="$root/python"

fail() {
    echo "$*" >&2
    exit 1
}

# Whether a Python can run the installer, and passes one more test.
suits() {
    # Without Apple's developer tools, this one only offers to install them. With them it is too old.
    [ "$(uname -s) $(command -v "$1")" != "Darwin /usr/bin/python3" ] &&
        "$1" -I -c "import sys; assert sys.version_info >= (3, 11) and sys.maxsize > 2**32; $2" 2>/dev/null
}

# A shell under Rosetta takes Apple's processor for Intel's.
processor() {
    if [ "$(sysctl -n hw.optional.arm64 2>/dev/null)" = 1 ]; then echo arm64; else uname -m; fi
}

download() {
    if command -v curl >/dev/null; then curl -fL --progress-bar -o "$2" "$1"; else wget -O "$2" "$1"; fi
}

checksum() {
    if command -v sha256sum >/dev/null; then sha256sum; else shasum -a 256; fi | cut -d ' ' -f 1
}

# conda-forge's Python, by way of micromamba, which holds each package to the checksum in conda-forge's index.
fetch_python() {
    case "$(uname -s) $(processor)" in
        "Linux x86_64") kind=linux-64 sum=4ae6e5cdff233616c94d4bb69cf77a572d67b0b227073de12c3aa0ff23795ded ;;
        "Linux aarch64") kind=linux-aarch64 sum=cbe498d65b4173d68875634985cad1b7f2561d4bee58126d084899d3ba3d9cd8 ;;
        "Darwin arm64") kind=osx-arm64 sum=1fb6b0c237ac6fa07b3d33baa56c08f51316564cd5cfa536d5ff5ecf114efadb ;;
        "Darwin x86_64") kind=osx-64 sum=a3b4390290481d5ea22fe8014cb99c857117013beea05ad95fd9268239e04a26 ;;
        *) fail "NearGPU has no Python for $(uname -sm). Install a 64-bit Python 3.11 or later, and set PYTHON to it." ;;
    esac
    channel="${NEARGPU_CONDA_CHANNEL:-https://conda.anaconda.org/conda-forge}"
    advice="Check the internet connection and run this again, or install Python 3.11 to 3.14 yourself."
    echo "No suitable Python was found, so NearGPU gets its own, in $own."
    mkdir -p "$root"
    scratch=$(mktemp -d "$root/download.XXXXXX")
    trap 'rm -rf "$scratch"' EXIT
    trap 'exit 1' INT TERM HUP
    archive="$scratch/micromamba.tar.bz2"
    download "$channel/$kind/micromamba-2.5.0-1.tar.bz2" "$archive" || fail "Downloading with curl or wget failed. $advice"
    [ "$(checksum <"$archive")" = "$sum" ] || fail "The download has the wrong checksum, and was not used. $advice"
    tar -xjf "$archive" -C "$scratch" bin/micromamba || fail "Unpacking failed. Install bzip2, and run this again."
    rm -rf "$own"
    # With a home of its own, it leaves nothing in the user's.
    HOME="$scratch" XDG_CACHE_HOME="$scratch" "$scratch/bin/micromamba" create --yes --no-rc --root-prefix "$scratch/mamba" \
        --prefix "$own" --override-channels --channel "$channel" "python=3.14.*=*_cp314" ||
        fail "Fetching Python failed. $advice"
    # micromamba has written the folder's path into quoted strings, which a name such as O'Brien would end.
    "$own/bin/python" -I -S - "$own" "$own"/lib/python3.14/_sysconfigdata_*.py <<'PYTHON'
import pathlib, sys
folder, *files = sys.argv[1:]
for file in map(pathlib.Path, files):
    file.write_text(file.read_text("utf-8").replace(folder, folder.replace("'", r"\x27")), "utf-8")
PYTHON
    touch "$own/complete"
    echo "Python is ready. There is no need to activate it."
    rm -rf "$scratch"
}

if [ -n "${PYTHON:-}" ]; then
    suits "$PYTHON" pass || fail "PYTHON is $PYTHON, which is not a 64-bit Python 3.11 or later. Correct it, or unset it."
    exec "$PYTHON" "$installer" "$@"
fi

if [ -e "$own/complete" ] && suits "$own/bin/python" pass; then
    exec "$own/bin/python" "$installer" "$@"
fi

# CuPy has no build for 3.15, and several libraries have none for a Python without the GIL.
needed="import ensurepip, platform, ssl; assert sys.version_info < (3, 15) and 't' not in sys.abiflags"
needed="$needed and platform.machine() == '$(processor)'"
# Any will do if no environment has to be made.
case " $* " in *" --uninstall "* | *" --help "* | *" -h "*) needed=pass ;; esac
if suits "$root/env/bin/python" "import pip"; then needed=pass; fi
for python in python3.14 python3.13 python3.12 python3.11 python3 python3.15 /opt/homebrew/bin/python3 /usr/local/bin/python3; do
    if suits "$python" "$needed"; then
        exec "$python" "$installer" "$@"
    fi
done

fetch_python
exec "$own/bin/python" "$installer" "$@"
