"""The lowering of a statement that is first order in time to residuals of networks of space alone."""
