"""The settings of a solve where none are given. Every front door takes them from here."""

METHOD = "auto"
TOL = 1e-4
SEED = 0
MAX_SECONDS = 600.0
DEVICE = "cpu"
