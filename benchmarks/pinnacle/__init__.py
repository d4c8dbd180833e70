"""Eleven problems of the PINNacle benchmark (Hao et al., 2024), restated."""
