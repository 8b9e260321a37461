"""A program's end of a lease. It knows nothing of NumPy or PyTorch."""
