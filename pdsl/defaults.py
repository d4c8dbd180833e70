"""The settings of a solve where none are given. Every front door takes them from here."""


class _Unset(float):
    """A default that can be told from the same number given by the user, since a method may have its own."""


METHOD = "auto"
TOL: float = _Unset(1e-4)
TOL_AT_FRONTS = (1e-3, 1e-2)  # of finite volumes: along one axis, and along more
SEED = 0
MAX_SECONDS = 600.0
DEVICE = "cpu"
