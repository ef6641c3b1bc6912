"""Compares FlashAttention-4 with its own reference, as on a GPU. Its package has no tests."""

import argparse

import torch
from flash_attn.cute import flash_attn_func
from flash_attn.cute.testing import attention_ref

parser = argparse.ArgumentParser(description=__doc__)
for size in ("--heads", "--queries", "--keys"):
    parser.add_argument(size, type=int, required=True)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--causal", action="store_true")
parser.add_argument("--backward", action="store_true")
options = parser.parse_args()

torch.manual_seed(0)
q, k, v, slope = (
    torch.randn(1, length, options.heads, options.width, device="cuda", dtype=torch.bfloat16)
    for length in (options.queries, options.keys, options.keys, options.queries)
)
inputs = [each.requires_grad_(options.backward) for each in (q, k, v)]


def results(attention, **keywords):
    out = attention(*inputs, causal=options.causal, **keywords)[0]
    return [out, *(torch.autograd.grad(out, inputs, slope) if options.backward else ())]


exact = results(attention_ref)
rounded = results(attention_ref, upcast=False, reorder_ops=True)
for got, wanted, plain in zip(results(flash_attn_func), exact, rounded, strict=True):
    # The package's own measure: at most twice the error of plain attention in the same type.
    error, allowed = (got - wanted).abs().max().item(), 2 * (plain - wanted).abs().max().item()
    print(f"error {error:.2g}, allowed {allowed:.2g}")
    assert error <= allowed
