"""Lets `python -m neargpu` stand in for the `neargpu` command."""

from .cli.main import main

main()
