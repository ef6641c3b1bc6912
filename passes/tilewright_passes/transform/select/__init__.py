"""Passes that choose instructions and layouts."""
