"""Brings loads into the forms that can run ahead, and lets them."""
