"""A softmax whose weights are relative to the greatest score of the first tile that a row sees.

Later tiles then need no maximum, and nothing is rescaled. Weights of bfloat16 have the range for a
later score that is about 100 greater, after scaling. A row that leaves the range says so.
"""

import tilewright.language as T

from .common import LOWEST, STEEP
from .online_softmax import HEADROOM

PARTS = 8
"""A row's weights are summed in so many parts, none of which the threads of an MMA share."""
_GREATEST_TOTAL = 2.0**120
"""Its inverse is still a normal number."""


@T.macro
def fixed_step(scores, scale, top, totals, may_be_first):
    """Turns a tile of scores into weights, and adds them to the `totals` of their rows.

    Unless it `may_be_first`, every row has seen an earlier tile, or sees nothing of this one.
    """
    rows, columns = scores.shape
    if may_be_first:
        highest = T.alloc_fragment((rows,), "float32")
        T.reduce_max(scores, highest, dim=1)
        for i in T.Parallel(rows):
            top[i] = T.if_then_else(top[i] > LOWEST, top[i], T.max(highest[i], LOWEST))
    for i, j in T.Parallel(rows, columns):
        scores[i, j] = T.exp2(T.fma(scores[i, j], scale, -_offset(top[i], scale)))
    T.reduce_sum(T.reshape(scores, (rows, columns // PARTS, PARTS)), totals, dim=1, clear=False)


def _offset(top, scale):
    return T.max(T.fma(top, scale, HEADROOM), LOWEST)


@T.macro
def fixed_end(scale, top, totals, total, inverse, acc, has_failed):
    """Leaves all as `softmax_end` does, but with a `top` whose weight is the whole `total`."""
    sums = T.alloc_fragment(top.shape, "float32")
    T.reduce_sum(totals, total, dim=1)
    T.reduce_sum(acc, sums, dim=1)
    for i in T.Parallel(top.shape[0]):
        is_empty = (top[i] == LOWEST) & (total[i] == 0)
        is_in_range = (T.abs(top[i] * scale) < STEEP) & (total[i] < _GREATEST_TOTAL)
        inverse[i] = T.if_then_else(is_empty, 0.0, 1 / total[i])
        if not is_empty:
            offset, log_total = _offset(top[i], scale), T.log2(total[i])
            top[i] = (offset + log_total) / scale
            total[i] = T.exp2(log_total - T.fma(top[i], scale, -offset))
        # The total is now 1 but for rounding, unless `top` has overflowed.
        is_in_range &= (T.abs(total[i] - 1) < 0.5) & T.isfinite(sums[i] * inverse[i])
        has_failed[i] = ~(is_empty | is_in_range)
