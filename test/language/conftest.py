import numpy as np
import pytest

import tilewright.language as T


@pytest.fixture(scope="session")
def apply(launch):
    """Runs a scalar function on each position of some arrays, and gives its results as arrays."""

    def apply(function, *arrays, **options):
        size = len(arrays[0])
        with T.Builder("apply") as builder:
            inputs = [builder.tensor(f"x{n}", size, a.dtype) for n, a in enumerate(arrays)]
            outputs = []
            with T.Kernel(T.ceildiv(size, 1024), threads=256) as block, T.Parallel(1024) as i:
                at = block * 1024 + i
                results = function(*(x[at] for x in inputs))
                for result in results if isinstance(results, tuple) else [results]:
                    outputs.append(T.alloc_global(size, result.dtype))
                    outputs[-1][at] = result
            builder.returns(*outputs)
        return launch(builder.finish(), *arrays, **options)

    return apply


@pytest.fixture(scope="session")
def ints():
    """Small integers, whose sums and products are exact in every type."""
    random = np.random.default_rng(0)
    return lambda shape, dtype=np.float32: random.integers(-3, 4, shape).astype(dtype)
