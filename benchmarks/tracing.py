"""Measures what `kernel.trace` costs, and compares what it reports with outside measurements.

It needs a Hopper GPU and PyTorch. Kernel times are CUPTI's, from a cold L2, with traced and
untraced launches in turn. It fails if tracing costs 10% or more, or changes a result. The last
columns give the trace's own time, and its counts over those that follow from the shapes.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from contests import normal
from plain_attention import plain_attention

import tilewright as tw
from tilewright.runtime.kernel import observing
from tilewright.timeline.recording import Settings
from tilewright.timeline.twins import twin_for

LIMIT = 0.10
_FLUSH_BYTES = 256 << 20


@dataclass(frozen=True)
class Case:
    kernel: tw.Kernel
    args: tuple[Any, ...]
    flops: float = 0
    moved_bytes: float = 0


def kernel_of(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> tw.Kernel:
    """The kernel that an operator compiles for a call."""
    with observing((kernels := []).append):
        operator(*args, **kwargs)
    return kernels[-1]


def product(m: int, n: int, k: int) -> Case:
    a, b = normal(m, k), normal(k, n)
    return Case(kernel_of(tw.ops.matmul, a, b), (a, b), 2 * m * n * k, 2 * (m * k + k * n + m * n))


def attention(length: int, size: int, causal: bool, is_plain: bool = False) -> Case:
    shape = 16384 // length, 16, length, size
    arrays = [normal(*shape) for _ in range(3)]
    work = 4 * math.prod(shape) * length / (1 + causal), 8 * math.prod(shape)
    if is_plain:
        return Case(plain_attention(*shape, causal, "bfloat16"), tuple(arrays), *work)
    return Case(kernel_of(tw.ops.attention, *arrays, causal), (*arrays, size**-0.5), *work)


def rms_norm(rows: int, columns: int) -> Case:
    x, weight = normal(rows, columns), normal(columns)
    return Case(kernel_of(tw.ops.rms_norm, x, weight), (x, weight, 1e-6), 0, 2 * x.nbytes)


def softmax(rows: int, columns: int) -> Case:
    x = normal(rows, columns)
    return Case(kernel_of(tw.ops.softmax, x), (x,), 0, 2 * x.nbytes)


CASES: dict[str, Callable[[], Case]] = {
    "matmul 8192 x 8192 x 8192": lambda: product(8192, 8192, 8192),
    "matmul 2048 x 2048 x 2048": lambda: product(2048, 2048, 2048),
    "matmul 16 x 28672 x 8192": lambda: product(16, 28672, 8192),
    "attention 4096 x 128": lambda: attention(4096, 128, False),
    "attention 4096 x 128, causal": lambda: attention(4096, 128, True),
    "attention 4096 x 64": lambda: attention(4096, 64, False),
    "plain attention 4096 x 128, causal": lambda: attention(4096, 128, True, is_plain=True),
    "rms_norm 32768 x 4096": lambda: rms_norm(32768, 4096),
    "softmax 32768 x 4096": lambda: softmax(32768, 4096),
    "softmax 1024 x 131072": lambda: softmax(1024, 131072),
}


def kernel_times_us(kernels: list[tw.Kernel], args: tuple[Any, ...], calls: int) -> list[float]:
    """The median of each, from its first launch to its last. Only their order tells them apart."""
    flush = torch.zeros(_FLUSH_BYTES // 4, device="cuda")
    kinds = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=kinds, acc_events=True) as profile:
        for kernel in kernels * calls:
            flush.sum()
            kernel(*args)
        torch.cuda.synchronize()
    symbols = [call.symbol for call in kernels[0].program.calls]
    spans = sorted(
        (e.time_range.start, e.time_range.end) for e in profile.events() if e.name in symbols
    )
    if len(spans) != (launches := len(symbols) * len(kernels) * calls):
        raise SystemExit(f"CUPTI saw {len(spans)} of {launches} launches")
    pairs = zip(spans[:: len(symbols)], spans[len(symbols) - 1 :: len(symbols)], strict=True)
    times = [end - start for (start, _), (_, end) in pairs]
    return [statistics.median(times[number :: len(kernels)]) for number in range(len(kernels))]


def measure(name: str, calls: int, out: Path | None) -> tuple[float, str]:
    case, usual = CASES[name](), Settings()
    kernel, args = case.kernel, case.args
    timeline = kernel.trace(*args, warmups=3)
    if not torch.equal(timeline.result, kernel(*args)):
        raise SystemExit(f"{name}: tracing changed the result")
    traced = twin_for(kernel, "auto", args, usual.blocks, usual.marks)
    plain_us, traced_us = kernel_times_us([kernel, traced], args, calls)
    print(f"{name}: {plain_us:.1f} µs, traced {traced_us:.1f}\n{timeline}\n", flush=True)
    if out:
        timeline.save(out / f"{name.replace(',', '').replace(' ', '_')}.html")
    own, cost = timeline.kernels[0], traced_us / plain_us - 1
    cells = [name, f"{plain_us:.1f}", f"{traced_us:.1f}", f"{cost:+.1%}", f"{own.duration:.1f}"]
    cells.append(f"{own.flops / case.flops:.2f}" if case.flops else "")
    cells.append(f"{own.moved_bytes / case.moved_bytes:.2f}")
    return cost, f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--calls", type=int, default=30)
    parser.add_argument("--out", type=Path, help="a folder for the page of each timeline")
    args = parser.parse_args()
    if args.calls < 1:
        parser.error("--calls must be at least 1")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    costs, rows = zip(*(measure(name, args.calls, args.out) for name in args.only), strict=True)
    print(torch.cuda.get_device_name())
    print("| Kernel | Untraced, µs | Traced, µs | Cost | Its own µs | Operations | Bytes |")
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")
    if max(costs) >= LIMIT:
        raise SystemExit(f"tracing costs up to {max(costs):.1%}")


if __name__ == "__main__":
    main()
