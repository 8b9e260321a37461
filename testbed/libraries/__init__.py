"""Popular libraries, tried beside PyPI's own PyTorch. docs/libraries.md has the outcome."""
