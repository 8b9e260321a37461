"""Popular libraries, tried beside PyPI's own PyTorch. testbed/README.md has the outcome."""
