"""Compiles ahead of time: into this process, or into a file that needs no Tilewright."""
