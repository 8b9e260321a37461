"""The node: its network routes, leases, pairing, the owner's choices, and the control API."""
