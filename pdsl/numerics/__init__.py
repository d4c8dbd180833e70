"""Numerical algorithms that know nothing of a Statement."""
