"""Solutions: their values, estimates, plots and files."""
