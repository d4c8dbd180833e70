"""Studies of fits: coverage of the intervals, and time beside other tools. docs/inverse.md lists the commands."""
