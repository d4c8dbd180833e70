"""Small length scales that a coarse discretisation would miss: narrow features, thin layers and small parts."""
