"""The program that another Python asks for the libraries that it lacks. See startup/neargpu_needs.py."""

import json
import os
import sys

from ..errors import Error
from ..store.files import home
from .interpreters import environment_for
from .variables import LIBRARIES


def main(python: str) -> None:
    os.environ.pop(LIBRARIES, None)
    try:
        folders, problem = environment_for(python, home()).get(LIBRARIES, "").split(os.pathsep)[1:], None
    except Error as error:
        folders, problem = [], str(error)
    print(json.dumps({"folders": folders, "problem": problem}))


if __name__ == "__main__":
    main(sys.argv[1])
