"""A matrix times one vector, without tensor cores.

A block holds a few whole rows of the matrix in shared memory. It has no pipeline: the many blocks
of an SM keep the memory busy, and those of the next kernel start to load as these end.
"""

import tilewright as tw
import tilewright.language as T

from .activations import finish
from .common import FAST_MATH, declared

_VECTOR = 8


@tw.jit(pass_configs=FAST_MATH)
def matvec(a, b, bias, norm, residual, out, eps, *, tiles, form, is_b_constant):
    """`activation(rms_norm(a, norm) @ b.T + bias) + residual`, of which `a` has one row.

    If `b` is constant, it is read while the kernels before this one still run.
    """
    N, K = T.dynamic("N, K")
    parts, rows = form.parts, tiles.n // form.parts
    a, b = declared(a, "a", (1, K)), declared(b, "b", (N * parts, K))
    bias, norm = declared(bias, "bias", (N * parts,)), declared(norm, "norm", (K,))
    residual = declared(residual, "residual", (1, N))
    eps: T.float32
    is_new = out is None
    out = T.empty((1, N), form.out_dtype) if is_new else declared(out, "out", (1, N))

    def place(i, j):
        lap, thread = divmod(j // _VECTOR, tiles.threads)
        return thread, (lap * tiles.n + i) * _VECTOR + j % _VECTOR

    with T.Kernel(T.ceildiv(N, rows), threads=tiles.threads) as block:
        T.pdl_trigger()
        if not is_b_constant:
            T.pdl_sync()
        first = block * rows
        weights = T.alloc_shared((tiles.n, tiles.k), b.dtype)
        for part in range(parts):
            own = weights[part * rows : (part + 1) * rows, :]
            T.copy(
                b[first + part * N, 0],
                own,
                eviction_policy="evict_first" if tiles.streams_b else None,
            )
        if is_b_constant:
            T.pdl_sync()

        height = tiles.n + (norm is not None)
        terms = T.alloc_fragment((tiles.n, tiles.k), "float32")
        # Each thread has the same columns of all rows, so it reads few entries of `a`.
        T.annotate_layout({terms: T.Fragment(terms.shape, place)})
        squares = T.alloc_fragment((1, tiles.k), "float32")
        sums = T.alloc_shared((height,), "float32")
        for i, j in T.Parallel(tiles.n, tiles.k):
            x = T.float32(a[0, j])
            terms[i, j] = weights[i, j] * (x if norm is None else x * norm[j])
        T.reduce_sum(terms, sums[: tiles.n], dim=1)
        if norm is not None:
            for i, j in T.Parallel(1, tiles.k):
                squares[i, j] = T.float32(a[0, j]) ** 2
            T.reduce_sum(squares, sums[tiles.n :], dim=1)
        for i in T.Parallel(rows):
            values = [sums[part * rows + i] for part in range(parts)]
            if norm is not None:
                values = [value * T.rsqrt(sums[tiles.n] / K + eps) for value in values]
            if bias is not None:
                values = [value + bias[first + i + part * N] for part, value in enumerate(values)]
            result = finish(values, form.activation, out.dtype)
            for addend in (residual, out if form.accumulate else None):
                if addend is not None:
                    result += addend[0, first + i]
            out[0, first + i] = result
    return out if is_new else None
