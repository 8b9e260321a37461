"""What runs inside a borrower's program."""
