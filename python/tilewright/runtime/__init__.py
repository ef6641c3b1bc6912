"""Compiles programs, checks their arguments and launches them on a GPU or in the simulator."""
