"""Passes on scalars, loops, branches and ranges of threads."""
