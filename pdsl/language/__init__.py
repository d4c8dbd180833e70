"""Parsing, the Statement, its checks, and errors."""
