"""The lease process: it runs one borrower's allowlisted operations on one device."""
