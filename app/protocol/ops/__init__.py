"""The allowlists of operations, and how their arguments are written."""
