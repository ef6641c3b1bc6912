"""Passes that decide which warps run each op and when, and build that schedule."""
