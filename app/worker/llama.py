"""Confines itself, and becomes one of llama.cpp's programs."""

import os
import sys

import msgspec

from ..errors import LayerMissing
from ..protocol.worker_ipc import NO_LAYER, SOFTWARE, Launch
from ..system.restraints import die_with_parent_after_exec
from .sandbox import confine


def main() -> None:
    launch = msgspec.json.decode(sys.argv[1], type=Launch)
    die_with_parent_after_exec()
    try:
        confine(launch.confinement, launch.kind not in ("cpu", SOFTWARE), launch.kind != "cpu", launch.program)
    except LayerMissing as error:
        print(error)
        sys.exit(NO_LAYER)
    os.execv(launch.program.command[0], launch.program.command)


main()
