"""The path of each call, from PyTorch's dispatcher to the lease."""
