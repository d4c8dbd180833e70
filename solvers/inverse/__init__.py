"""Unknown constants and functions, identified from measurements."""
