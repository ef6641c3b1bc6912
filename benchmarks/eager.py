"""What `tw.ops` costs where the host sets the pace: warming up, unseen sizes, small attention with
its gradient, and generation in `transformers`. Each is beside PyTorch's own."""

import argparse
import copy
import os
import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw
import tilewright.language as T

MOST_ROWS, SIDE = 8192, 4096
ROUNDS = 150
"""Many short ones, since the time that waking autograd's thread takes drifts."""


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def seconds(rivals: Mapping[str, Callable[[], object]], rounds: int, calls: int) -> list[float]:
    """Of a call, until the GPU has finished it. The median over interleaved rounds."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, call in rivals.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / calls)
    return [statistics.median(each) for each in times.values()]


def products() -> None:
    a, weight = normal(MOST_ROWS, SIDE), normal(SIDE, SIDE)
    rows, start = T.Tensor((T.dynamic("M"), SIDE), "bfloat16"), time.perf_counter()
    sizes = range(1, MOST_ROWS + 1)
    count = tw.warm_up(tw.ops.matmul, rows, weight, transpose_b=True, ranges={"M": sizes})
    took, cores = time.perf_counter() - start, len(os.sched_getaffinity(0))
    print(f"Warming up M = 1 to {MOST_ROWS}: {count} kernels in {took:.1f} s on {cores} cores")

    turned = weight.T
    rivals = {
        "tw.ops.matmul": lambda x: tw.ops.matmul(x, weight, transpose_b=True),
        "torch.mm": lambda x: torch.mm(x, turned),
    }
    times, worst = {name: list[float]() for name in rivals}, 0.0
    torch.mm(a, turned)
    with tw.forbid_compiling():
        for m in random.Random(0).sample(sizes, len(sizes)):
            x, results = a[:m], []
            for name, call in rivals.items():
                start = time.perf_counter()
                results.append(call(x))
                times[name].append(1e6 * (time.perf_counter() - start))
            worst = max(
                worst, ((results[0] - results[1]).abs().max() / results[1].abs().max()).item()
            )
    assert worst < 0.01, worst
    print(f"Every M ran with compiling forbidden, within {worst:.1e} of torch.mm's largest entry")
    for name, each in times.items():
        figures = (
            statistics.median(each),
            statistics.mean(each),
            sorted(each)[len(each) * 99 // 100],
        )
        print(
            f"  {name:<16}at an unseen M: "
            + "median {:.1f}, mean {:.1f}, 99th percentile {:.1f} µs".format(*figures)
        )


def attention() -> None:
    print("Attention with its gradient: batch, heads, tokens, size; our time, cuDNN's, their ratio")
    for (batch, heads, size), tokens, causal in (
        (shape, tokens, causal)
        for shape in ((1, 16, 64), (4, 16, 128))
        for tokens in (256, 512, 1024)
        for causal in (False, True)
    ):
        q, k, v, slope = (normal(batch, heads, tokens, size) for _ in range(4))
        inputs = [x.requires_grad_() for x in (q, k, v)]

        def step(attend: Callable[..., torch.Tensor], inputs=inputs, slope=slope):
            return lambda: torch.autograd.grad(attend(*inputs), inputs, slope)

        rivals = {
            "ours": step(lambda *x, c=causal: tw.ops.attention(*x, c)),
            "cuDNN": step(
                lambda *x, c=causal: functional.scaled_dot_product_attention(*x, is_causal=c)
            ),
        }
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            for ours, theirs in zip(rivals["ours"](), rivals["cuDNN"](), strict=True):
                assert (ours - theirs).norm() < 0.01 * theirs.norm()
            ours, theirs = seconds(rivals, ROUNDS, 10)
        kind = "causal" if causal else "full"
        print(
            f"  {batch:2}{heads:4}{tokens:6}{size:5}  {kind:<7}",
            f"{1e6 * ours:6.0f} µs{1e6 * theirs:6.0f} µs{theirs / ours:6.2f}",
        )


def on_our_operators(model: torch.nn.Module, norms: bool) -> torch.nn.Module:
    """A copy whose linear layers, and perhaps its norms, call `tw.ops`."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = lambda x, w=module.weight: tw.ops.matmul(x, w, transpose_b=True)
        elif norms and type(module).__name__.endswith("RMSNorm"):
            module.forward = lambda x, w=module.weight, eps=module.variance_epsilon: (
                tw.ops.rms_norm(x, w, eps=eps)
            )
    return model


def generation() -> None:
    """The model has the sizes of SmolLM2-135M, and random weights."""
    import transformers

    from tilewright.transformers import NAME

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    config = transformers.LlamaConfig(
        vocab_size=49152, num_attention_heads=9, num_key_value_heads=3, **sizes
    )
    with torch.device("cuda"):
        theirs = transformers.LlamaForCausalLM(config).bfloat16().eval()
    models = {
        "PyTorch's operators": theirs,
        "our attention": copy.deepcopy(theirs),
        "and our products": on_our_operators(theirs, norms=False),
        "and our norms": on_our_operators(theirs, norms=True),
    }
    for model in list(models.values())[1:]:
        model.set_attn_implementation(NAME)
    tokens = 24
    print("Greedy generation in transformers, with a growing cache; PyTorch's time over ours")
    for batch in (1, 8):
        prompt = torch.randint(config.vocab_size, (batch, 100), device="cuda")
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 2}
        options["attention_mask"] = torch.ones_like(prompt)
        rivals = {
            name: lambda m=model, p=prompt, o=options: m.generate(p, **o)
            for name, model in models.items()
        }
        seconds(rivals, 1, 1)
        times = seconds(rivals, 5, 1)
        for name, each in zip(rivals, times, strict=True):
            print(
                f"  batch {batch}, {name:<22}",
                f"{1e3 * each / tokens:6.1f} ms a token{times[0] / each:6.2f}",
            )


def main() -> None:
    parts = {each.__name__: each for each in (products, attention, generation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    chosen = parser.parse_args().only or parts
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    tw.disable_cache()
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
