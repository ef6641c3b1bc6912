"""Where MLIR's bindings look for the op classes of the `tile` dialect."""
