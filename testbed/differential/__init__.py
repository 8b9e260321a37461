"""Random programs, run natively and through a lease, which must give the same values and fail at the same lines."""
