"""Passes that refuse an ill-formed kernel and change nothing."""
