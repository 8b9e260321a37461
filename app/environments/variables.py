"""What `neargpu run` tells a program through its environment."""

TARGET = "NEARGPU_TARGET"
GRACE = "NEARGPU_GRACE"
REPORT = "NEARGPU_REPORT"
DEBUG = "NEARGPU_DEBUG"
SYNC = "NEARGPU_SYNC"
DETERMINISTIC = "NEARGPU_DETERMINISTIC"
ACTIVE = "NEARGPU_ACTIVE"  # the targets that "cuda" stands for, one to a line; empty for all that are attached
MAIN = "NEARGPU_MAIN"  # startup/sitecustomize.py takes it away, so that child processes print no summary

NOTEBOOK = "A notebook runs in Jupyter. Put `%load_ext neargpu` in its first cell."
