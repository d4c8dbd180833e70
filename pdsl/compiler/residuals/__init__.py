"""The lowering of a statement to torch residuals at collocation points, and what prepares a statement for it."""
