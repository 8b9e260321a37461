"""The broker's side of a worker: its Python, its process and the probe of its sandbox."""
