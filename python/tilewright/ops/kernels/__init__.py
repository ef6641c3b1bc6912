"""The kernels of `tw.ops`, in the public language. They check nothing: the operators do."""
