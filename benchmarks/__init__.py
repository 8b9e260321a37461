"""Measurements of NearGPU beside their floors. README.md, beside this, has the commands."""
