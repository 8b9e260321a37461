"""The borrower's end of a lease's connection, for a program or for the node. It knows nothing of what it carries."""
