"""Measurements of NearGPU beside their floors. Run `python -m benchmarks.link`."""
