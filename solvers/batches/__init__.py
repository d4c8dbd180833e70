"""Many runs of one problem at once, on any discretisation: `solve_batch` and `simulate`."""
