"""The background service: lending and borrowing, behind the control API."""
