"""Passes that put accumulators in Blackwell's tensor memory."""
