"""An effect on the side costs a GEMM only what it must, and signals between blocks stay right."""

import re

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T
from tilewright.runtime import driver

TILE, DEPTH, THREADS, NOTES = 64, 192, 128, 512


@pytest.fixture(autouse=True)
def two_sms(monkeypatch):
    """So that a persistent block takes several tiles."""
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "2")


@T.macro
def nothing(*_):
    pass


@T.macro
def store(acc, c, bias, notes, x, y):
    T.copy(acc, c[x * TILE, y * TILE])


def gemm(rows=2, columns=2, first=nothing, each=nothing, last=store, target="sm_90a"):
    m, n = rows * TILE, columns * TILE

    @T.prim_func
    def main(
        a: T.Tensor((m, DEPTH), "float16"),
        b: T.Tensor((n, DEPTH), "float16"),
        bias: T.Tensor((n,), "float32"),
        notes: T.Tensor((NOTES,), "int32"),
        c: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(rows, columns, threads=THREADS) as (x, y):
            T.annotate_min_blocks_per_sm(1)
            left, right = (T.alloc_shared((TILE, 64), "float16") for _ in range(2))
            acc = T.alloc_fragment((TILE, TILE), "float32")
            first(a, notes, y * rows + x)
            T.clear(acc)
            for k in T.Pipelined(DEPTH // 64, num_stages=3):
                T.copy(a[x * TILE, k * 64], left)
                T.copy(b[y * TILE, k * 64], right)
                each(a, notes, y * rows + x)
                T.gemm(left, right, acc, transpose_B=True)
            last(acc, c, bias, notes, x, y)

    return tw.compile(main, out_idx=[-1], target=target)


def run(launch, kernel, rows=2, columns=2, adds_bias=False, notes=None):
    """Checks the product, and returns what the kernel leaves in `notes`."""
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, (n * TILE, DEPTH)).astype(np.float16) for n in (rows, columns))
    bias = random.integers(-9, 9, columns * TILE).astype(np.float32)
    notes = np.zeros(NOTES, np.int32) if notes is None else notes
    c = launch(kernel, a, b, bias, notes)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.T + bias * adds_bias)
    return notes


SIGNS = {
    "producer": rf"\.maxntid (?!{THREADS}\b)",
    "persistence": r"%nctaid",
    "multicast": r"multicast::cluster",
    "MMAs in flight": r"wgmma\.wait_group\.sync\.aligned\s+[1-9]",
    "TMA epilogue": r"cp\.async\.bulk\.tensor\.2d\.global",
}


def lost(kernel):
    """What its schedule lacks of the plain GEMM's."""
    ptx = kernel.get_kernel_source()
    return {name for name, sign in SIGNS.items() if not re.search(sign, ptx)}


def in_one_thread(statement):
    @T.macro
    def side(a, notes, block):
        if T.get_thread_binding() == 0:
            statement(a, notes, block)

    return side


def after_store(side):
    @T.macro
    def last(acc, c, bias, notes, x, y):
        store(acc, c, bias, notes, x, y)
        side(c, notes, y * (c.shape[0] // TILE) + x)

    return last


@T.macro
def clock(a, notes, block):
    notes[block] = T.ptx.asm("mov.u32 $0, %clock;", results="int32")


@T.macro
def timer(a, notes, block):
    notes[block] = T.ptx.asm("mov.u32 $0, %globaltimer_lo;", results="int32")


@T.macro
def ticket(a, notes, block):
    notes[block + 1] = T.atomic_add(notes[0], 1, return_prev=True)


@T.macro
def prefetch(a, notes, block):
    T.ptx.asm("prefetch.global.L2 [$0];", T.ptx.address(a[block, 0]))


@T.macro
def assertion(a, notes, block):
    T.device_assert(notes[63] == 0, "the last note is free")


@T.macro
def trap(a, notes, block):
    if notes[63] != 0:
        T.ptx.asm("trap;")


@T.macro
def printing(a, notes, block):
    if notes[63] != 0:
        T.print(block)


@T.macro
def named_barrier(a, notes, block):
    T.sync_threads(1, THREADS)


@T.macro
def launch_wait(a, notes, block):
    T.pdl_sync()


@T.macro
def flag(c, notes, block):
    T.ptx.asm("membar.gl;")
    T.sync_threads()
    if T.get_thread_binding() == 0:
        T.atomic_store(notes[block], 1, "relaxed")


@T.macro
def add_row(acc, row, c, x, y):
    for i, j in T.Parallel(TILE, TILE):
        acc[i, j] += row[j]
    T.copy(acc, c[x * TILE, y * TILE])


@T.macro
def bias_by_tma(acc, c, bias, notes, x, y):
    row, landed = T.alloc_shared((TILE,), "float32"), T.alloc_barrier(THREADS)
    T.tma_copy(bias[y * TILE], row, barrier=landed)
    T.barrier_arrive(landed)
    T.barrier_wait(landed, 0)
    add_row(acc, row, c, x, y)


@T.macro
def bias_by_instructions(acc, c, bias, notes, x, y):
    row, landed = T.alloc_shared((TILE,), "float32"), T.alloc_barrier(1)
    if T.get_thread_binding() == 0:
        T.ptx.mbarrier_arrive(landed, expect_bytes=TILE * 4)
        T.ptx.bulk_load(row, bias[y * TILE], TILE * 4, landed)
    T.ptx.mbarrier_wait(landed, 0)
    add_row(acc, row, c, x, y)


@T.macro
def bias_by_cp_async(acc, c, bias, notes, x, y):
    row = T.alloc_shared((TILE,), "float32")
    T.async_copy(bias[y * TILE], row)
    T.ptx_wait_group(0)
    T.sync_threads()
    add_row(acc, row, c, x, y)


@T.macro
def store_by_tma(acc, c, bias, notes, x, y):
    out = T.alloc_shared((TILE, TILE), "float32")
    T.copy(acc, out)
    T.tma_copy(out, c[x * TILE, y * TILE])
    T.tma_store_wait()


EDITS = {
    "none": {},
    "a clock read": {"first": in_one_thread(clock)},
    "a timer read in the loop": {"each": in_one_thread(timer)},
    "a ticket": {"last": after_store(in_one_thread(ticket))},
    "a prefetch": {"each": prefetch},
    "a trap": {"each": trap},
    "a named barrier in the loop": {"each": named_barrier},
    "one thread waits for the kernel before": {"first": in_one_thread(launch_wait)},
    "a fence and a flag": {"last": after_store(flag)},
    "a bias by TMA": {"last": bias_by_tma},
    "a bias by instructions": {"last": bias_by_instructions},
    "a bias by cp.async": {"last": bias_by_cp_async},
    "a store by TMA": {"last": store_by_tma},
}


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.slow(after=5)
def test_an_effect_on_the_side_keeps_the_schedule(launch, name):
    kernel = gemm(**EDITS[name])
    assert lost(kernel) == set()
    run(launch, kernel, adds_bias="bias" in name)


@pytest.mark.parametrize("target", ["sm_80", "sm_100a"])
@pytest.mark.parametrize("name", ["a ticket", "a timer read in the loop", "a bias by cp.async"])
def test_other_targets(launch, name, target):
    kernel = gemm(**EDITS[name], target=target)
    assert "producer" not in lost(kernel)
    run(launch, kernel, adds_bias="bias" in name)


@pytest.mark.parametrize("side", [assertion, in_one_thread(printing)])
def test_a_call_keeps_the_schedule_but_ptxas_serialises_wgmma(launch, side):
    kernel = gemm(each=side)
    assert lost(kernel) == set()
    assert "because this calls a function" in str(kernel.explain())
    run(launch, gemm(each=side, target="sm_100a"))


def test_the_producer_also_waits_for_the_kernel_before():
    kernel = gemm(**EDITS["one thread waits for the kernel before"])
    assert kernel.get_kernel_source().count("griddepcontrol.wait") >= 2


@T.macro
def ticket_by_instruction(a, notes, block):
    counter = T.ptx.address(notes)
    notes[block + 1] = T.ptx.asm("atom.global.add.u32 $0, [$1], 1;", counter, results="int32")


@pytest.mark.parametrize("draw", [ticket, ticket_by_instruction])
def test_the_spare_block_of_an_odd_grid_takes_no_ticket(launch, draw):
    # Blocks pair only if there are more of them than SMs, and the spare one is a small share.
    rows = max([51, *(2 * device.sm_count + 1 for device in driver.devices())])
    kernel = gemm(rows, 1, last=after_store(in_one_thread(draw)))
    assert lost(kernel) == set()
    notes = run(launch, kernel, rows, 1)
    assert notes[0] == rows
    assert sorted(notes[1 : rows + 1]) == list(range(rows))


@T.macro
def whole_block_barrier(a, notes, block):
    T.ptx.asm("bar.sync 0;")


@T.macro
def own_index(a, notes, block):
    notes[block] = T.ptx.asm("mov.u32 $0, %ctaid.x;", results="int32")


def test_a_barrier_that_counts_the_block_rules_out_a_producer(launch):
    kernel = gemm(each=whole_block_barrier)
    assert "producer" in lost(kernel)
    assert "counts on the block's number of threads" in str(kernel.explain())
    run(launch, kernel)


def test_a_block_that_reads_its_index_in_the_launch_keeps_it(launch):
    kernel = gemm(first=in_one_thread(own_index))
    assert lost(kernel) == {"persistence", "multicast"}
    assert list(run(launch, kernel)[:4]) == [0, 1, 0, 1]


def split_k(finish, parts=3):
    @T.prim_func
    def main(
        a: T.Tensor((2 * TILE, parts * DEPTH), "float16"),
        b: T.Tensor((TILE, parts * DEPTH), "float16"),
        partial: T.Tensor((parts, 2 * TILE, TILE), "float32"),
        counts: T.Tensor((2,), "int32"),
        c: T.Tensor((2 * TILE, TILE), "float32"),
    ):
        with T.Kernel(2, parts, threads=THREADS) as (x, part):
            T.annotate_min_blocks_per_sm(1)
            left, right = (T.alloc_shared((TILE, 64), "float16") for _ in range(2))
            acc = T.alloc_fragment((TILE, TILE), "float32")
            T.clear(acc)
            for k in T.Pipelined(DEPTH // 64, num_stages=3):
                T.copy(a[x * TILE, part * DEPTH + k * 64], left)
                T.copy(b[0, part * DEPTH + k * 64], right)
                T.gemm(left, right, acc, transpose_B=True)
            finish(acc, partial, counts, c, x, part, parts)

    return tw.compile(main, target="sm_90a")


@T.macro
def last_block_reduces(acc, partial, counts, c, x, part, parts):
    drawn = T.alloc_shared((1,), "int32")
    T.copy(acc, partial[part, x * TILE, 0])
    if T.get_thread_binding() == 0:
        drawn[0] = T.atomic_add(counts[x], 1, memory_order="acq_rel", return_prev=True)
    if drawn[0] == parts - 1:
        for i, j in T.Parallel(TILE, TILE):
            c[x * TILE + i, j] = sum(partial[p, x * TILE + i, j] for p in range(parts))


@T.macro
def in_turn(acc, partial, counts, c, x, part, parts):
    if T.get_thread_binding() == 0:
        while T.atomic_load(counts[x], "acquire") != part:
            pass
    T.sync_threads()
    for i, j in T.Parallel(TILE, TILE):
        acc[i, j] += c[x * TILE + i, j]
    T.copy(acc, c[x * TILE, 0])
    if T.get_thread_binding() == 0:
        T.atomic_store(counts[x], part + 1, "release")


@pytest.mark.parametrize(("finish", "persists"), [(last_block_reduces, True), (in_turn, False)])
def test_split_k(launch, finish, persists):
    kernel, random = split_k(finish), np.random.default_rng(1)
    assert "producer" not in lost(kernel)
    assert ("persistence" not in lost(kernel)) == persists
    a, b = (random.integers(-2, 3, (n * TILE, 3 * DEPTH)).astype(np.float16) for n in (2, 1))
    partial, c = np.zeros((3, 2 * TILE, TILE), np.float32), np.zeros((2 * TILE, TILE), np.float32)
    launch(kernel, a, b, partial, np.zeros(2, np.int32), c)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.T)


@T.macro
def until_published(a, notes, block):
    while T.atomic_load(notes[63], "acquire") == 0:
        pass


def test_no_load_runs_ahead_of_a_wait_for_another_kernel(launch):
    kernel = gemm(first=until_published)
    assert "producer" in lost(kernel)
    assert "ld.global.nc" not in kernel.get_kernel_source()
    run(launch, kernel, notes=np.ones(NOTES, np.int32))
