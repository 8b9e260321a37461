"""Stand-ins for `pynvml` and `nvidia-smi`, which answer for the attached devices from their lenders' figures."""
