"""Analysis of a Statement, and its lowerings."""
