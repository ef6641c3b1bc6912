"""Checks other people's programs, unmodified, with one `tilewright check` command each."""
