"""`gpu.xp`: arrays that live on the lender and are used like NumPy's or CuPy's."""
