"""Small kernels on which the simulator must agree with a GPU."""
