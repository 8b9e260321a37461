"""Language models as a borrower has them: the list, their leases, and the endpoint that apps talk to."""
