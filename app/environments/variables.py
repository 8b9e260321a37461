"""What `neargpu run` tells a program through its environment."""

TARGET = "NEARGPU_TARGET"
GRACE = "NEARGPU_GRACE"
WAIT = "NEARGPU_WAIT"
MEMORY = "NEARGPU_MEMORY"  # in bytes
TURN = "NEARGPU_TURN"  # one that `run` has taken: the lender's fingerprint, the ticket in hex, and the device
REPORT = "NEARGPU_REPORT"
QUIET = "NEARGPU_QUIET"  # no summary is printed
DEBUG = "NEARGPU_DEBUG"
CORES = "NEARGPU_CORES"  # the folder for their builds, or off
SYNC = "NEARGPU_SYNC"
DETERMINISTIC = "NEARGPU_DETERMINISTIC"
ACTIVE = "NEARGPU_ACTIVE"  # the targets that "cuda" stands for, one to a line; empty for all that are attached
MAIN = "NEARGPU_MAIN"  # startup/neargpu_startup.py takes it away, so that child processes print no summary
RUNS = "NEARGPU_RUNS"  # the folders where a process leaves its report
PYTHON = "NEARGPU_PYTHON"  # NearGPU's own, which supplies another with what it lacks
LIBRARIES = "NEARGPU_LIBRARIES"  # the suffix of one Python's compiled modules, then the folders supplied for it

# What NearGPU's own processes must not inherit.
BORROWING = (ACTIVE, TARGET, GRACE, WAIT, MEMORY, TURN, SYNC, DETERMINISTIC, REPORT, QUIET, RUNS)

NOTEBOOK = "A notebook runs in Jupyter. Put `%load_ext neargpu` in its first cell."
CONDA_CHANNEL = "NEARGPU_CONDA_CHANNEL"  # a mirror of conda-forge
