"""Fits the model by which `tw.ops.matmul` picks its tiles, and checks it on other shapes.

`time` runs the likeliest tiles of random shapes on a GPU, and adds them to a file. `fit` needs no
GPU. It prints the rates for `tilewright/ops/product_model.py`, and what their choices lose.
"""

import argparse
import json
import multiprocessing
import random
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
import tilewright.language as T
from tilewright.ops import product_model, product_tiling, tiling
from tilewright.ops.kernels.common import Tiles
from tilewright.ops.kernels.matmul import Form, matmul
from tilewright.ops.kernels.weights import Format
from tilewright.ops.product_model import Demands, Product

_POOL_BYTES, _ROTATED_BYTES, _MOST_SETS = 1 << 30, 100 << 20, 12
_HELD_OUT = 4
"""Every fourth shape is kept from the fit."""


def random_product(rng: random.Random, weight_bits: int) -> Product:
    def size(least: int, most: int) -> int:
        return round(least * (most / least) ** rng.random())

    rows = size(1, 8192) if rng.random() < 0.4 else size(64, 4096)
    return Product(rows, 128 * size(6, 160), 128 * size(6, 160), weight_bits=weight_bits)


@cache
def kernel_of(tiles: Tiles, weight_bits: int) -> tw.Kernel:
    half = T.Tensor((8, 8), "bfloat16")
    form = Form("bfloat16", transpose_b=True, format=Format("int4", 128) if weight_bits else None)
    arrays = half, half, None, None, half if weight_bits else None, None, None
    return matmul.compile(*arrays, ranks=(2, 2), tiles=tiles, form=form)


def precompile(job: tuple[Tiles, int]) -> None:
    kernel_of(*job)


def argument_sets(pool: Any, problem: Product) -> list[list[Any]]:
    """Views of the pool, enough to overflow L2."""
    import torch

    m, n, k = problem[:3]
    shapes = (
        [(m, k), (k // 128, n, 32), (k // 128, 1, 2 * n)]
        if problem.weight_bits
        else [(m, k), (n, k)]
    )
    sizes = [int(np.prod(shape)) for shape in shapes]
    count, sets = min(tw.cdiv(_ROTATED_BYTES, 2 * sum(sizes)), _MOST_SETS), []
    for part in pool[: count * sum(sizes)].chunk(count):
        sets.append([x.view(shape) for x, shape in zip(part.split(sizes), shapes, strict=True)])
        if problem.weight_bits:
            sets[-1][1] = sets[-1][1].view(torch.int32)
    return sets


def time_shapes(args: argparse.Namespace) -> None:
    import torch
    from rounds import graph_of, time_rounds

    chip, rng = tiling.chip(None), random.Random(args.seed)
    problems = [random_product(rng, args.weight_bits) for _ in range(args.shapes)]
    likely = {each: product_tiling.ranked(each, chip)[: args.tiles] for each in problems}
    jobs = {(tiles, args.weight_bits) for every in likely.values() for tiles in every}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as workers:
        list(workers.map(precompile, jobs))
    torch.cuda.set_stream(torch.cuda.Stream())
    pool = torch.randn(_POOL_BYTES // 2, device="cuda", dtype=torch.bfloat16)
    with args.file.open("a", encoding="utf-8") as file:
        for problem, every in likely.items():
            sets, rivals = argument_sets(pool, problem), {}
            for tiles in every:
                kernel = kernel_of(tiles, problem.weight_bits)
                rivals[tiles] = graph_of(partial(kernel, *each) for each in sets)
            for tiles, ms in time_rounds(rivals, rounds=3, calls=1).items():
                print(
                    json.dumps([problem, tiles, chip, 1e3 * ms / len(sets)]), file=file, flush=True
                )


class Timings:
    """For each shape a row of its tiles, padded by repeating the last."""

    def __init__(self, shapes: list[list[tuple[Demands, float]]]) -> None:
        width = max(map(len, shapes))
        rows = [each + each[-1:] * (width - len(each)) for each in shapes]
        self.asked = Demands(*np.array([[asked for asked, _ in row] for row in rows], float).T)
        self.times = np.array([[time for _, time in row] for row in rows]).T
        self.shares = self.times.min(0) / self.times

    def chosen(self, rates: Demands) -> np.ndarray:
        """The speed of each shape's choice, over that of its best tiles."""
        choices = product_model.duration(self.asked, rates).argmin(0)
        return self.shares[choices, np.arange(len(choices))]

    def loss(self, rates: Demands) -> float:
        """The error among each shape's good tiles, and what a nearly best choice would lose."""
        predicted, weights = np.log(product_model.duration(self.asked, rates)), self.shares**4
        errors = predicted - np.log(self.times)
        centred = errors - np.average(errors, 0, weights)
        odds = np.exp((predicted.min(0) - predicted) / 0.01)
        lost = np.average(1 - self.shares, 0, odds)
        misfit = np.average(centred**2, None, weights) + 0.05 * np.mean(errors**2)
        return float(misfit + 0.1 * np.mean(lost) + np.mean(lost**2))


def fitted(timings: Timings, start: Demands, steps: int) -> Demands:
    """By random steps that change a few rates by a factor."""
    rng, rates, least = np.random.default_rng(0), np.array(start), timings.loss(start)
    for _ in range(steps):
        changes = rng.normal(0, rng.choice([0.03, 0.3]), len(rates)) * (
            rng.random(len(rates)) < 0.15
        )
        if (loss := timings.loss(Demands(*(trial := rates * np.exp(changes))))) < least:
            rates, least = trial, loss
    return Demands(*(float(f"{rate:.3g}") for rate in rates))


def fit(args: argparse.Namespace) -> None:
    by_shape = defaultdict(list)
    for line in args.file.read_text(encoding="utf-8").splitlines():
        problem, tiles, chip, time = json.loads(line)
        problem = Product(*problem[:5], tuple(problem[5]), *problem[6:])
        if problem.weight_bits == args.weight_bits:
            asked = product_model.demands(problem, Tiles(*tiles), tiling.Chip(*chip))
            by_shape[problem].append((asked, time))
    shapes, start = list(by_shape.values()), product_model.rates_for(next(iter(by_shape)))
    seen = Timings([each for number, each in enumerate(shapes) if number % _HELD_OUT])
    rates = fitted(seen, start, args.steps)
    print(rates)
    for name, timings in (("fitted", seen), ("held-out", Timings(shapes[::_HELD_OUT]))):
        for label, each in (("present", start), ("new", rates)):
            shares = timings.chosen(each)
            figures = (
                f"{shares.mean():.3f} of the best tiles' speed, and at least {shares.min():.3f}"
            )
            print(f"On {len(shares)} {name} shapes, the {label} rates reach {figures}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("time", "fit"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--weight-bits", type=int, choices=(0, 4), default=0, help="0 for bfloat16")
    parser.add_argument("--shapes", type=int, default=200)
    parser.add_argument("--tiles", type=int, default=24, help="for each shape")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=20000)
    args = parser.parse_args()
    (time_shapes if args.action == "time" else fit)(args)


if __name__ == "__main__":
    main()
