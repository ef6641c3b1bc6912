"""Row operators and fused layers, beside a copy and PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from contests import Contest, Suite, normal
from torch import Tensor
from torch.nn import functional

import tilewright as tw


def by_rows(name: str, columns: int) -> Contest:
    x = normal((128 << 20) // columns, columns)
    inputs, expected = {
        "softmax": ([x], partial(torch.softmax, dim=-1)),
        "rms_norm": ([x, normal(columns)], lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6)),
    }[name]
    ours = getattr(tw.ops, name)
    return Contest(ours, lambda x, *_: x.clone(), [inputs] * 2, expected, moved_bytes=2 * x.nbytes)


def experts(tokens: int, count: int, top_k: int, size: int, inner: int) -> Contest:
    def unfused(x: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        best, ids = logits.topk(top_k)
        owners, order = ids.flatten().sort()
        ends = torch.searchsorted(owners, torch.arange(count, device="cuda"), right=True).int()

        def product(rows: Tensor, weights: Tensor) -> Tensor:
            if rows.dtype == torch.bfloat16:
                return torch._grouped_mm(rows, weights.mT, ends)
            runs = rows.tensor_split(ends[:-1].tolist())
            return torch.cat([run @ weight.T for run, weight in zip(runs, weights, strict=True)])

        gate, other = product(x[order // top_k], gate_up).chunk(2, -1)
        results = product(functional.silu(gate) * other, down)[order.argsort()]
        return (results.view(tokens, top_k, size) * best.softmax(-1)[..., None].to(x.dtype)).sum(1)

    weights = normal(count, 2 * inner, size) * size**-0.5, normal(count, size, inner) * inner**-0.5
    return Contest(
        partial(tw.ops.moe, top_k=top_k),
        torch.compile(unfused, dynamic=False),
        [(normal(tokens, size), torch.randn(tokens, count, device="cuda"), *weights)],
        unfused,
        6 * tokens * top_k * size * inner,
        tolerance=5e-3,
        is_capturable=False,
    )


def cross_entropy(tokens: int, classes: int, size: int) -> Contest:
    targets = torch.randint(classes, (tokens,), device="cuda")

    def unfused(x: Tensor, weight: Tensor) -> Tensor:
        logits = x @ weight.T
        return functional.cross_entropy(
            logits.to(torch.promote_types(x.dtype, torch.float32)), targets
        )

    def gradients(loss: Callable[..., Tensor], *inputs: Tensor) -> Any:
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(loss(*leaves), leaves)

    return Contest(
        partial(gradients, partial(tw.ops.linear_cross_entropy, targets=targets)),
        partial(gradients, torch.compile(unfused)),
        [(normal(tokens, size), normal(classes, size) * size**-0.5)],
        partial(gradients, unfused),
        6 * tokens * classes * size,
        tolerance=4e-3,
        is_capturable=False,
    )


SUITES = {
    **{
        name: Suite(
            name,
            "a device copy",
            {f"rows of {k}k": partial(by_rows, name, k * 1024) for k in (1, 4, 16, 32)},
        )
        for name in ("softmax", "rms_norm")
    },
    "moe": Suite(
        "MoE layer, 8 of 128 experts of 2048 x 768",
        "torch.compile",
        {f"{n} tokens": partial(experts, n, 128, 8, 2048, 768) for n in (64, 8192)},
    ),
    "loss": Suite(
        "Linear cross-entropy with its gradients",
        "torch.compile",
        {"4096 x 128256 x 2048": partial(cross_entropy, 4096, 128256, 2048)},
    ),
}
