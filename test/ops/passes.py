"""Attention's backward pass on arrays that have no autograd."""

from tilewright.ops.attention_plans import Arrays, Options, run_attention, run_attention_backward


def both_passes(q, k, v, d_out, causal, scale=None):
    """The output, and the gradients of q, k and v."""
    arrays = Arrays(q, k, v)
    options = Options("attention", after=0 if causal else None, scale=scale, keeps_sums=True)
    out, _, log_sums = run_attention(arrays, options)
    rest = out, log_sums, d_out, None, None
    return out, *run_attention_backward(arrays, options, rest, False)[:3]
