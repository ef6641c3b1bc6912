"""Runs a function's syntax tree: Python values are computed, and run-time values become ops."""
