"""One folder for each library that computes: NumPy or CuPy, PyTorch, and WebGPU."""
