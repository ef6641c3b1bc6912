"""Passes that map the logical grid to the blocks that are launched."""
