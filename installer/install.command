#!/bin/sh
# For a double click in macOS's Finder, which opens it in Terminal.
exec sh "$(dirname "$0")/install.sh" "$@"
