"""Checked answers to differential equations."""
