"""What is read off a solution: the errors of values, extremes and crossings."""
