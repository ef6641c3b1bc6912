"""One module for each source of programs, with a list named `PROGRAMS`."""
