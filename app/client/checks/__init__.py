"""Finds out whether a lender computes rightly, and how fast: `neargpu.verify` and the test drive."""
