"""Times what harmless edits to a plain GEMM and to plain attention cost. See `edits.py`.

Each row is the edited kernel's speed as a share of the unedited one's, so 1 means that the edit is
free. Run it on a Hopper GPU, with PyTorch.
"""

import argparse
import functools
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch
from edits import EDITS, NOTES, Gemm, unedited
from rounds import relative_error, time_rounds

import tilewright as tw

SIZE, HEADS = 4096, 32
FLOAT16_ERROR = 2e-3
OPTIONS = {tw.PassConfigKey.TL_ENABLE_FAST_MATH: True}


@dataclass(frozen=True)
class Row:
    name: str
    plain: Callable[[], object] | None
    edited: Callable[[], object] | None
    fault: str | None


def gemm_case():
    """The inputs and the right result. bfloat16 holds them too, for the edit that converts."""
    a, b = torch.randn(2, SIZE, SIZE, device="cuda").bfloat16().half()
    return (a, b), a @ b.T


def attention_case():
    inputs = torch.randn(3, 1, HEADS, SIZE, 128, device="cuda").half()
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    return inputs[:, 0], expected[0]


def compiled(name: str) -> tw.Kernel:
    edit = EDITS[name]
    sms = torch.cuda.get_device_properties().multi_processor_count
    sizes = (SIZE, SIZE, SIZE, sms) if isinstance(edit, Gemm) else (HEADS, SIZE)
    return tw.compile(edit.build(*sizes), pass_configs=OPTIONS)


def fill_cache(name: str) -> str | None:
    """Gives the error, if any."""
    try:
        compiled(name).resources  # noqa: B018
    except tw.Error as error:
        return str(error).rpartition("error: ")[2].partition("\n")[0]
    return None


def prepare(wanted: Sequence[str]) -> list[Row]:
    """Compiles and checks the edits whose names contain any of `wanted`, or all of them."""
    names = [name for name in EDITS if any(part in name for part in wanted or [""])]
    names = list(dict.fromkeys([*map(unedited, names), *names]))
    # The workers fork before this process first uses the GPU.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        faults = dict(zip(names, pool.map(fill_cache, names), strict=True))
    ids = torch.arange(SIZE, dtype=torch.int32, device="cuda")
    notes, calls = torch.zeros(NOTES, dtype=torch.int32, device="cuda"), {}
    cases = {"gemm": gemm_case(), "attention": attention_case()}
    outputs = {family: torch.empty_like(expected) for family, (_, expected) in cases.items()}
    for name in [name for name in names if not faults[name]]:
        ((first, *others), expected), out = cases[unedited(name)], outputs[unedited(name)]
        first = first.to(getattr(torch, getattr(EDITS[name], "a_type", "float16")))
        calls[name] = functools.partial(compiled(name), first, *others, ids, notes, out)
        out.fill_(torch.nan)
        calls[name]()
        if not (error := relative_error(out, expected.float())) < FLOAT16_ERROR:
            faults[name] = f"wrong by {error:.2g}"
    return [
        Row(name, calls.get(plain), calls.get(name), faults[name] or faults[plain])
        for name in names
        if name != (plain := unedited(name))
    ]


def report(rows: Sequence[Row]) -> bool:
    """Prints the table, and says whether every edit gave the right result."""
    print(f"{torch.cuda.get_device_name()}\n")
    print("| Edit | Unedited, µs | Edited, µs | Share |\n|---|--:|--:|--:|")
    shares = []
    for row in rows:
        if row.fault:
            print(f"| {row.name} | | | {row.fault} |")
            continue
        times = time_rounds({"plain": row.plain, "edited": row.edited}, rounds=8, calls=4)
        shares.append(times["plain"] / times["edited"])
        plain_us, edited_us = (1000 * each for each in times.values())
        print(f"| {row.name} | {plain_us:.0f} | {edited_us:.0f} | {shares[-1]:.2f} |", flush=True)
    if shares:
        print(f"| Geometric mean of {len(shares)} | | | {statistics.geometric_mean(shares):.3f} |")
    return len(shares) == len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of edits, such as `gather`")
    if not (rows := prepare(parser.parse_args().names)):
        parser.error("no edit has such a name")
    sys.exit(not report(rows))


if __name__ == "__main__":
    main()
