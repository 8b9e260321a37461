"""The command line: a thin view of the node's control API."""
