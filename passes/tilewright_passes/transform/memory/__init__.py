"""Passes that place buffers and order the accesses to them."""
