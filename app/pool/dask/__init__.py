"""The pool's use of Dask, and the plugin for Dask's own clusters."""
