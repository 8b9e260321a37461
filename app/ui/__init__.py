"""The window: Qt views of the node's control API."""
