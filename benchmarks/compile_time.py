"""Times cold compiles of a GEMM and of causal attention, beside Triton's.

Each measurement has a new process and empty caches. The process first imports PyTorch and makes its
inputs on the GPU, which is not timed. Then come three spans, by the wall clock:

- Import: of the compiler, and of the module that holds the kernel.
- First call: from source to a finished launch, on bfloat16.
- Next kernel: the same on float16, which compiles again but pays for nothing that is done once.

A compiler may put off its imports until the first call, so "cold" is the sum of the first two. One
process is timed at a time, each round starts with the next one in turn, and figures are medians.
Run it on a Hopper GPU, with PyTorch and Triton.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from rounds import relative_error
from torch import Tensor

Operator = Callable[..., Tensor]

BF16_ERROR = 5e-3


def type_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def triton_gemm() -> Operator:
    from triton_kernels import gemm

    return gemm


def plain_gemm() -> Operator:
    from gemm import plain_gemm

    from tilewright import compile

    return lambda a, b: compile(plain_gemm(len(a), *b.shape, type_name(a)), out_idx=-1)(a, b)


def library_matmul() -> Operator:
    from tilewright.ops import matmul

    return lambda a, b: matmul(a, b, transpose_b=True)


def triton_attention() -> Operator:
    from triton_kernels import causal_attention

    return causal_attention


def plain_attention() -> Operator:
    from plain_attention import plain_attention

    return lambda q, k, v: plain_attention(*q.shape, True, type_name(q))(q, k, v)


def library_attention() -> Operator:
    from tilewright.ops import attention

    return lambda q, k, v: attention(q, k, v, causal=True)


@dataclass(frozen=True)
class Work:
    shapes: list[tuple[int, ...]]
    expected: Operator
    rivals: dict[str, Callable[[], Operator]]
    """Each imports what it needs. Triton's is first."""


WORKS = {
    "GEMM": Work(
        [(4096, 4096)] * 2,
        lambda a, b: a @ b.T,
        {"Triton": triton_gemm, "plain source": plain_gemm, "tw.ops": library_matmul},
    ),
    "attention": Work(
        [(1, 16, 4096, 128)] * 3,
        lambda *inputs: torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True),
        {"Triton": triton_attention, "plain source": plain_attention, "tw.ops": library_attention},
    ),
}


def measure(work: Work, rival: str) -> None:
    """Says that it is ready, waits for a line, and prints the seconds of the three spans."""
    types = torch.bfloat16, torch.float16
    inputs = [[torch.randn(s, device="cuda", dtype=type) for s in work.shapes] for type in types]
    expected = [work.expected(*(x.double() for x in each)) for each in inputs]
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    assert not {"triton", "tilewright"} & sys.modules.keys(), "a compiler is imported already"
    print(flush=True)
    input()

    marks = [time.perf_counter()]
    operator, results = work.rivals[rival](), []
    marks.append(time.perf_counter())
    for each in inputs:
        results.append(operator(*each))
        torch.cuda.synchronize()
        marks.append(time.perf_counter())
    assert max(map(relative_error, results, expected)) < BF16_ERROR, f"{rival} is wrong"
    print(json.dumps([end - start for start, end in itertools.pairwise(marks)]))


def one_round(order: list[tuple[str, str]]) -> dict[tuple[str, str], list[float]]:
    """The processes get ready together, and each has ended before the next is timed."""
    with ExitStack() as stack:
        children = {}
        for entry in order:
            empty = stack.enter_context(tempfile.TemporaryDirectory())
            caches = dict.fromkeys(("TRITON_CACHE_DIR", "TILEWRIGHT_CACHE_DIR"), empty)
            child = subprocess.Popen(
                [sys.executable, __file__, "--measure", *entry],
                env=os.environ | caches,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            children[entry] = stack.enter_context(child)
        for child in children.values():
            child.stdout.readline()
        return {entry: json.loads(child.communicate(b"\n")[0]) for entry, child in children.items()}


def report(rounds: list[dict[tuple[str, str], list[float]]]) -> None:
    print("| Work | By | Import, s | First call, s | Cold, s | Range | Of Triton's ", end="")
    print("| Next kernel, s | Of Triton's |\n| --- | --- " + "| --: " * 7 + "|")
    medians = {}
    for work, rival in rounds[0]:
        imports, firsts, laters = zip(*(each[work, rival] for each in rounds), strict=True)
        colds = list(map(sum, zip(imports, firsts, strict=True)))
        *parts, cold, later = map(statistics.median, (imports, firsts, colds, laters))
        triton_cold, triton_later = medians.setdefault(work, (cold, later))
        cells = [f"{seconds:.2f}" for seconds in (*parts, cold)]
        cells.append(f"{min(colds):.2f} to {max(colds):.2f}")
        cells += [f"{each:.2f}" for each in (cold / triton_cold, later, later / triton_later)]
        print(f"| {work} | {rival} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        work, rival = options.measure
        return measure(WORKS[work], rival)
    print(torch.cuda.get_device_name())
    entries = [(work, rival) for work in options.only for rival in WORKS[work].rivals]
    firsts = (number % len(entries) for number in range(options.rounds))
    report([one_round(entries[first:] + entries[:first]) for first in firsts])


if __name__ == "__main__":
    main()
