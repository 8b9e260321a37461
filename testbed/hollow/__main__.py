"""Runs a command on a hollow GPU, which is built for this Python's CUDA libraries if it has not been.

    python -m testbed.hollow [--memory GB] [--blank] [--card FOLDER] COMMAND...

Every Python beneath the command sees the card, a lender and its confined workers included. Give such a lender a
NEARGPU_HOME of its own, since its share would be of no use without the card.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from . import Card, unsupported


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m testbed.hollow", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--memory", type=float, default=12, metavar="GB", help="the card's; default: 12")
    parser.add_argument("--blank", action="store_true", help="PyTorch's results are all zeros, and nothing is compiled")
    parser.add_argument("--card", type=Path, metavar="FOLDER", help="keep the card here, for other commands to share")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("name a command")
    if lacking := unsupported():
        sys.exit(f"A hollow GPU {lacking}.")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    if not shutil.which(options.command[0], path=path):
        sys.exit(f"There is no command {options.command[0]}.")
    with tempfile.TemporaryDirectory(prefix="hollow-") as temporary:
        folder = (options.card or Path(temporary, "card")).absolute()
        try:
            total = int(options.memory * 2**30)
            card = Card(folder) if folder.exists() else Card.make(folder, sys.executable, total, options.blank)
        except (RuntimeError, OSError) as error:
            sys.exit(str(error))
        with subprocess.Popen(options.command, env=os.environ | card.variables | {"PATH": path}) as command:
            signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends it to the command too
            signal.signal(signal.SIGTERM, lambda *_: command.terminate())
    sys.exit(command.returncode if command.returncode >= 0 else 128 - command.returncode)


main()
