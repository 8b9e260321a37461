"""The folder that goes on PYTHONPATH when NearGPU starts another Python."""
