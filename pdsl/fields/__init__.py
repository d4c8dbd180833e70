"""Functions of the coordinates that can be evaluated, differentiated and stored."""
