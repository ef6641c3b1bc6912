"""Random well-formed kernels, compared with NumPy. `PYTHONPATH=test python -m fuzz --help`."""
