"""What a peer can send, and what must hold whatever it sends. The tests and `python -m testbed.fuzz` share these."""
