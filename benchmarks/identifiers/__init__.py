"""The learned identifiers beside the ways that they replace."""
