"""The lender's side of the node: shares, the network port, pairing, and the leases that it serves."""
