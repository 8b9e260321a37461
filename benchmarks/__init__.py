"""Measurements of NearGPU beside their floors. docs/performance.md has the commands."""
