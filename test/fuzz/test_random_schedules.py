"""Random nests of products and of other uses of their accumulators, in persistent blocks.

They try rings, products in flight and the hand-over to Blackwell's issuing warp far more densely
than whole random kernels do.
Set TILEWRIGHT_TEST_SEEDS to FIRST:END to try others.
"""

import os
import random

import numpy as np
import pytest

import tilewright.language as T

BLOCKS, SUMS, STEPS, DEPTH = 6, 3, 3, 32
SEEDS = range(*map(int, os.environ.get("TILEWRIGHT_TEST_SEEDS", "0:12").split(":")))
RARE = ("fill", "negate", "move", "chain", "edit", "show")


def statements(rng, kinds, depth):
    """Each is a kind, two accumulators, a number for the inputs that it uses, and a body."""
    made = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(kinds + ["loop", "loop", "branch"] * (depth > 0))
        inner = statements(rng, kinds, depth - 1) if kind in ("loop", "branch") else []
        made.append((kind, rng.randrange(SUMS), rng.randrange(SUMS), rng.randrange(8), inner))
    return made


def build(program, rows, columns, threads, stages, varies):
    with T.Builder() as builder:
        a = builder.tensor("a", (BLOCKS, STEPS, rows, DEPTH), "float16")
        b = builder.tensor("b", (8, DEPTH, columns), "float16")
        counts = builder.tensor("counts", (BLOCKS, 8), "int32")
        out = builder.tensor("out", (BLOCKS, 2, SUMS, rows, columns), "float32")
        with T.Kernel(BLOCKS, threads=threads) as x:
            T.annotate_min_blocks_per_sm(1)
            left = T.alloc_shared((rows, DEPTH), "float16")
            right = T.alloc_shared((DEPTH, columns), "float16")
            weights = T.alloc_fragment((rows, DEPTH), "float16")
            sums = [T.alloc_fragment((rows, columns), "float32") for _ in range(SUMS)]

            def emit(kind, own, other, number, inner, k):
                acc, count = sums[own], counts[x if varies else 0, number]
                if kind == "loop":
                    with T.Pipelined(count, num_stages=stages) as step:
                        for statement in inner:
                            emit(*statement, step)
                elif kind == "branch":
                    with builder.if_(count != k).then():
                        for statement in inner:
                            emit(*statement, k)
                elif kind in ("clear", "fill"):
                    T.fill(acc, int(kind == "fill"))
                elif kind == "negate":
                    with T.Parallel(rows, columns) as (i, j):
                        acc[i, j] = -acc[i, j]
                elif kind == "move":
                    T.copy(sums[other], acc)
                elif kind == "show":
                    T.atomic_add(out[x, 1, own], acc)
                else:
                    T.copy(a[x, k], left)
                    T.copy(b[number], right)
                    if kind == "edit":
                        with T.Parallel(DEPTH, columns) as (i, j):
                            right[i, j] = -right[i, j]
                    if kind == "chain":
                        with T.Parallel(rows, DEPTH) as (i, j):
                            weights[i, j] = -left[i, j]
                    clears = kind == "restart" and (number % 2 == 0 or k == 1)
                    T.gemm(weights if kind == "chain" else left, right, acc, clear_accum=clears)

            for acc in sums:
                T.clear(acc)
            for statement in program:
                emit(*statement, 0)
            for own in range(SUMS - 1):
                T.copy(sums[own], out[x, 0, own])
    return builder.finish()


def evaluate(program, a, b, counts):
    sums, shown = np.zeros((2, SUMS, a.shape[1], b.shape[2]))

    def run(kind, own, other, number, inner, k):
        if kind in ("loop", "branch"):
            for step in range(counts[number]) if kind == "loop" else [k] * int(counts[number] != k):
                for statement in inner:
                    run(*statement, step)
        elif kind in ("clear", "fill", "negate", "move"):
            sums[own] = {"clear": 0, "fill": 1, "negate": -sums[own], "move": sums[other]}[kind]
        elif kind == "show":
            shown[own] += sums[own]
        else:
            sums[own] *= not (kind == "restart" and (number % 2 == 0 or k == 1))
            sums[own] += np.float64(a[k]) @ b[number] * (-1 if kind in ("edit", "chain") else 1)

    for statement in program:
        run(*statement, 0)
    sums[-1] = 0
    return sums, shown


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow(after=8)
def test_agrees_with_numpy(launch, monkeypatch, seed, target):
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "2")
    rng, data = random.Random(seed), np.random.default_rng(seed)
    kinds = ["add", "add", "restart", "clear", *rng.sample(RARE, rng.randrange(4))]
    program = [("loop", 0, 0, 0, statements(rng, kinds, 1)), *statements(rng, kinds, 2)]
    program = rng.sample(program, rng.randint(1, len(program)))
    rows, columns, threads = rng.choice(
        [(64, 16, 128), (128, 64, 128), (128, 128, 256), (64, 128, 256)]
    )
    varies = rng.random() < 0.3
    a = data.integers(-1, 2, (BLOCKS, STEPS, rows, DEPTH)).astype(np.float16)
    b = data.integers(-1, 2, (8, DEPTH, columns)).astype(np.float16)
    counts = data.integers(0, STEPS + 1, (BLOCKS, 8), np.int32)
    out = np.zeros((BLOCKS, 2, SUMS, rows, columns), np.float32)
    function = build(program, rows, columns, threads, rng.choice((1, 2, 3, 3)), varies)
    launch(function, a, b, counts, out, target=target)
    for x in range(BLOCKS):
        np.testing.assert_array_equal(out[x], evaluate(program, a[x], b, counts[x * varies]))
