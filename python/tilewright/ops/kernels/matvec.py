"""A matrix times one vector, without tensor cores.

A block holds a few whole rows of the matrix in shared memory. It has no pipeline: the many blocks
of an SM keep the memory busy, and those of the next kernel start to load as these end.
"""

import tilewright as tw
import tilewright.language as T

from .activations import finish
from .common import FAST_MATH, declared, fragments, named

_VECTOR = 8
_SM_THREADS = 1024
"""Enough to fill shared memory. For more, `ptxas` would save registers by loading one at a time."""


@tw.jit(pass_configs=FAST_MATH)
def matvec(a, b, bias, norm, residual, out, eps, *, tiles, form, is_b_constant):
    """`activation(rms_norm(a, norm) @ b.T + bias) + residual`, of which `a` has one row.

    `b` has a matrix for each part of a gate. If it is constant, it is read while the kernels
    before this one still run.
    """
    named("matmul", tiles.m, tiles.n, tiles.k)
    N, K = T.dynamic("N, K")
    parts, rows = form.parts, tiles.n // form.parts
    a, b = declared(a, "a", (1, K)), declared(b, "b", (parts, N, K))
    bias, norm = declared(bias, "bias", (N * parts,)), declared(norm, "norm", (K,))
    residual = declared(residual, "residual", (1, N))
    eps: T.float32
    is_new = out is None
    out = T.empty((1, N), form.out_dtype) if is_new else declared(out, "out", (1, N))

    height = tiles.n + (norm is not None)

    def place(i, j):
        lap, thread = divmod(j // _VECTOR, tiles.threads)
        return thread, (lap * height + i) * _VECTOR + j % _VECTOR

    with T.Kernel(T.ceildiv(N, rows), threads=tiles.threads) as block:
        T.annotate_min_blocks_per_sm(_SM_THREADS // max(tiles.threads, tiles.n * tiles.k // 64))
        T.pdl_trigger()
        if not is_b_constant:
            T.pdl_sync()
        first, policy = block * rows, "evict_first" if tiles.streams_b else None
        weights = T.alloc_shared((parts, rows, tiles.k), b.dtype)
        T.copy(b[:, first : first + rows, 0 : tiles.k], weights, eviction_policy=policy)
        if is_b_constant:
            T.pdl_sync()

        # A block's time is mostly that of its loads, so it starts them all at once.
        entries, factors = fragments(2, (tiles.k,))
        addends = T.alloc_fragment((rows,), "float32")
        T.copy(a[0, 0 : tiles.k], entries)
        for j in T.Parallel(tiles.k):
            factors[j] = entries[j] if norm is None else entries[j] * norm[j]
        others = [x for x in (residual, out if form.accumulate else None) if x is not None]
        for i in T.Parallel(rows):
            addends[i] = sum((T.float32(x[0, first + i]) for x in others), -0.0)

        terms = T.alloc_fragment((height, tiles.k), "float32")
        # Each thread has the same columns of all rows, so it reads few entries of `a`.
        T.annotate_layout({terms: T.Fragment(terms.shape, place)})
        sums = T.alloc_shared((height,), "float32")
        for i, j in T.Parallel(height, tiles.k):
            product = weights[i // rows % parts, i % rows, j] * factors[j]
            terms[i, j] = T.Select(i < tiles.n, product, entries[j] ** 2)
        T.reduce_sum(terms, sums, dim=1)
        for i in T.Parallel(rows):
            values = [sums[part * rows + i] for part in range(parts)]
            if norm is not None:
                values = [value * T.rsqrt(sums[tiles.n] / K + eps) for value in values]
            if bias is not None:
                values = [value + bias[first + i + part * N] for part, value in enumerate(values)]
            out[0, first + i] = finish(values, form.activation, out.dtype) + addends[i]
    return out if is_new else None
