"""The array engine: one code path for CuPy and NumPy."""
