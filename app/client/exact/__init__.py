"""What a `Gpu` offers for results that can be checked: `gpu.exact`, `checked_matmul`, and the record of failures."""
