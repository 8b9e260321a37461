"""Makes PyTorch's Python layer, and the libraries on it, take a borrowed device for CUDA."""
