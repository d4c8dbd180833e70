"""Round-off in the user's formulas: how many digits they lose, and how those are recovered."""
