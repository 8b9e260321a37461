"""What this machine has to lend, and its live load."""
