"""The PyTorch engine: one code path for every device that the lender's torch drives."""
