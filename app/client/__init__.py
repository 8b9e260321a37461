"""What runs inside a borrower's program, and how that program and the views reach their node."""
