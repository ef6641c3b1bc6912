"""Passes that turn fragments from buffers into values."""
