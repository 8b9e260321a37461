"""A node's local API, as records, and their figures in words. No I/O."""
