"""A plain GEMM and plain causal attention, and edits that change neither result nor work.

`cliffs.py` times the edits, and the tests assert their schedules. The kernels take a table `ids`
that holds 0, 1, 2 and so on, so every gather reads the rows in order and every condition holds. The
compiler cannot know that.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import tilewright.language as T

CLOCK = "mov.u32 $0, %clock;", "int32"
TIMER = "mov.u32 $0, %globaltimer_lo;", "int32"
NOTES = 1 << 16
"""The size of `notes`, where edits leave what is no part of the result."""


# Each load fills `tile` with the `number`th run of rows of `source[*outer]`, from `column` on.


@T.macro
def whole(source, outer, number, column, tile, ids):
    T.copy(source[(*outer, number * tile.shape[0], column)], tile)


def in_parts(count):
    @T.macro
    def load(source, outer, number, column, tile, ids):
        rows = tile.shape[0] // count
        for part in T.unroll(count):
            window = tile[part * rows : (part + 1) * rows, :]
            T.copy(source[(*outer, (number * count + part) * rows, column)], window)

    return load


def in_pages(rows, loop=T.unroll):
    @T.macro
    def load(source, outer, number, column, tile, ids):
        count = tile.shape[0] // rows
        for page in loop(count):
            window = tile[page * rows : (page + 1) * rows, :]
            T.copy(source[(*outer, ids[number * count + page] * rows, column)], window)

    return load


@T.macro
def listed(source, outer, number, column, tile, ids):
    whole(source, outer, ids[number], column, tile, ids)


@T.macro
def by_element(source, outer, number, column, tile, ids):
    for i, j in T.Parallel(*tile.shape):
        tile[i, j] = source[(*outer, number * tile.shape[0] + i, column + j)]


@T.macro
def gathered(source, outer, number, column, tile, ids):
    for i, j in T.Parallel(*tile.shape):
        tile[i, j] = source[(*outer, ids[number * tile.shape[0] + i], column + j)]


@T.macro
def masked(source, outer, number, column, tile, ids):
    for i, j in T.Parallel(*tile.shape):
        row = ids[number * tile.shape[0] + i]
        tile[i, j] = T.if_then_else(row >= 0, source[(*outer, row, column + j)], 0)


@T.macro
def note_time(register, notes, place):
    if T.get_thread_binding() == 0:
        notes[place] = T.ptx.asm(register[0], results=register[1])


@T.macro
def store(acc, target, through_shared):
    if through_shared:
        passing = T.alloc_shared(acc.shape, "float16")
        T.copy(acc, passing)
        T.copy(passing, target)
    else:
        T.copy(acc, target)


@dataclass(frozen=True)
class Gemm:
    """C = A @ B.T in tiles of 128 x 256. The defaults are the unedited kernel."""

    load_a: Callable = whole
    load_b: Callable = whole
    a_type: str = "float16"
    ids_in: Callable | None = None
    """Allocates a buffer for the row numbers of A, which the block copies once."""
    a_in_registers: bool = False
    sums_a_row: bool = False
    condition: str | None = None
    """Around the "mma", "both" loads and MMA, the same with an "else", a "break" or the "count"."""
    signal: str | None = None
    """A "clock" read before the loop, a "timer" read in it, or a "ticket" or "flag" after it."""
    walk: str | None = None
    """By "T.Persistent", the same "by hand" or by "while", "two tiles" a block, or a "ticket"."""
    loops: int = 1
    stages: int = 4
    through_shared: bool = False

    def build(self, m, n, k, workers=132):
        edit, steps, rows, columns = self, k // 64, m // 128, n // 256

        @T.macro
        def accumulate(a, b, ids, notes, x, y, first, last, acc):
            left, right = T.alloc_shared((128, 64), "float16"), T.alloc_shared((256, 64), "float16")
            if edit.ids_in:
                held_ids = edit.ids_in((128,), "int32")
                T.copy(ids[x * 128], held_ids)
            if edit.sums_a_row:
                row, sums = T.alloc_shared((1, 256), "int32"), T.alloc_fragment((1, 256), "int32")
                T.clear(sums)
            for step in T.Pipelined(first, last, num_stages=edit.stages):
                if edit.condition == "break" and ids[step] < 0:
                    break
                if edit.condition not in ("both", "else") or ids[step] >= 0:
                    if edit.ids_in:
                        edit.load_a(a, (), 0, step * 64, left, held_ids)
                    else:
                        edit.load_a(a, (), x, step * 64, left, ids)
                    edit.load_b(b, (), y, step * 64, right, ids)
                    if edit.sums_a_row:
                        T.copy(ids[step * 16 : step * 16 + 256], row)
                        for i, j in T.Parallel(1, 256):
                            sums[i, j] += row[i, j]
                    operand = left
                    if edit.a_in_registers:
                        operand = T.alloc_fragment((128, 64), "float16")
                        T.copy(left, operand)
                    if edit.condition != "mma" or ids[step] >= 0:
                        T.gemm(operand, right, acc, transpose_B=True)
                elif edit.condition == "else" and T.get_thread_binding() == 0:
                    notes[y * rows + x] = step
                if edit.signal == "timer":
                    note_time(TIMER, notes, (y * rows + x) * steps + step)
            if edit.sums_a_row:
                T.copy(sums[0, :], notes[(y * rows + x) * 256])

        @T.macro
        def tile(a, b, ids, notes, c, x, y):
            acc = T.alloc_fragment((128, 256), "float32")
            if edit.signal == "clock":
                note_time(CLOCK, notes, y * rows + x)
            T.clear(acc)
            count = ids[steps] if edit.condition == "count" else steps
            for part in list(range(edit.loops)):
                first, last = (count * each // edit.loops for each in (part, part + 1))
                accumulate(a, b, ids, notes, x, y, first if part else 0, last, acc)
            store(acc, c[x * 128 : (x + 1) * 128, y * 256 : (y + 1) * 256], edit.through_shared)
            if edit.signal == "ticket" and T.get_thread_binding() == 0:
                notes[1 + y * rows + x] = T.atomic_add(notes[0], 1)
            if edit.signal == "flag":
                T.sync_threads()
                if T.get_thread_binding() == 0:
                    T.atomic_store(notes[y * rows + x], 1, memory_order="release")

        @T.prim_func
        def main(
            a: T.Tensor((m, k), edit.a_type),
            b: T.Tensor((n, k), "float16"),
            ids: T.Tensor((max(m, n, k),), "int32"),
            notes: T.Tensor((NOTES,), "int32"),
            c: T.Tensor((m, n), "float16"),
        ):
            if edit.walk == "T.Persistent":
                with T.Kernel(workers, threads=256) as worker:
                    for x, y in T.Persistent([rows, columns], workers, worker):
                        tile(a, b, ids, notes, c, x, y)
            elif edit.walk == "by hand":
                with T.Kernel(workers, threads=256) as worker:
                    for number in T.serial(worker, rows * columns, workers):
                        tile(a, b, ids, notes, c, number % rows, number // rows)
            elif edit.walk == "while":
                with T.Kernel(workers, threads=256) as worker:
                    number = T.alloc_var("int32", worker)
                    while number < rows * columns:
                        tile(a, b, ids, notes, c, number % rows, number // rows)
                        number += workers
            elif edit.walk == "ticket":
                with T.Kernel(rows * columns, threads=256):
                    drawn = T.alloc_shared((1,), "int32")
                    if T.get_thread_binding() == 0:
                        drawn[0] = T.atomic_add(notes[0], 1) % (rows * columns)
                    tile(a, b, ids, notes, c, drawn[0] % rows, drawn[0] // rows)
            elif edit.walk == "two tiles":
                with T.Kernel(rows // 2, columns, threads=256) as (x, y):
                    tile(a, b, ids, notes, c, 2 * x, y)
                    tile(a, b, ids, notes, c, 2 * x + 1, y)
            else:
                with T.Kernel(rows, columns, threads=256) as (x, y):
                    tile(a, b, ids, notes, c, x, y)

        return main


@dataclass(frozen=True)
class Attention:
    """Causal, with heads of 128 in tiles of 128 x 128. The defaults are the unedited kernel."""

    load: Callable = whole
    v_first: bool = False
    q_in_registers: bool = False
    weights_in: Callable = T.alloc_fragment
    masks_first: bool = False
    scales_apart: bool = False
    sums_in_place: bool = False
    rescales_after: bool = False
    condition: str | None = None
    """Around "all" of a step, the "softmax" or the last "mma", or that of a "break"."""
    reads_timer: bool = False
    through_shared: bool = False

    def build(self, heads, length):
        edit, shape, lowest = self, (heads, length, 128), -1e30
        scale = math.log2(math.e) / math.sqrt(128)
        late_scale = 1 if edit.scales_apart else scale

        @T.macro
        def softmax(scores, top, shrink, total):
            if edit.scales_apart:
                for i, j in T.Parallel(128, 128):
                    scores[i, j] *= scale
            T.copy(top, shrink)
            T.reduce_max(scores, top, dim=1, clear=False)
            for i in T.Parallel(128):
                shrink[i] = T.exp2((shrink[i] - top[i]) * late_scale)
            for i, j in T.Parallel(128, 128):
                scores[i, j] = T.exp2(scores[i, j] * late_scale - top[i] * late_scale)
            if edit.sums_in_place:
                for i in T.Parallel(128):
                    total[i] *= shrink[i]
                T.reduce_sum(scores, total, dim=1, clear=False)
            else:
                sums = T.alloc_fragment((128,), "float32")
                T.reduce_sum(scores, sums, dim=1)
                for i in T.Parallel(128):
                    total[i] = total[i] * shrink[i] + sums[i]

        @T.prim_func
        def main(
            q: T.Tensor(shape, "float16"),
            k: T.Tensor(shape, "float16"),
            v: T.Tensor(shape, "float16"),
            ids: T.Tensor((length,), "int32"),
            notes: T.Tensor((NOTES,), "int32"),
            out: T.Tensor(shape, "float16"),
        ):
            with T.Kernel(length // 128, heads, threads=256) as (x, h):
                allocate = T.alloc_fragment if edit.q_in_registers else T.alloc_shared
                queries = allocate((128, 128), "float16")
                keys, values = [T.alloc_shared((128, 128), "float16") for _ in range(2)]
                weights = edit.weights_in((128, 128), "float16")
                scores, acc = [T.alloc_fragment((128, 128), "float32") for _ in range(2)]
                top, shrink, total = [T.alloc_fragment((128,), "float32") for _ in range(3)]

                T.copy(q[h, x * 128, 0], queries)
                T.fill(top, lowest)
                T.clear(total)
                T.clear(acc)
                for step in T.Pipelined(x + 1, num_stages=2):
                    if edit.condition == "break" and ids[step] < 0:
                        break
                    if edit.condition != "all" or ids[step] >= 0:
                        edit.load(k, (h,), step, 0, keys, ids)
                        if edit.v_first:
                            edit.load(v, (h,), step, 0, values, ids)
                        if not edit.masks_first:
                            T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True)
                        for i, j in T.Parallel(128, 128):
                            seen = 0 if edit.masks_first else scores[i, j]
                            is_seen = step * 128 + j <= x * 128 + i
                            scores[i, j] = T.if_then_else(is_seen, seen, lowest)
                        if edit.masks_first:
                            T.gemm(queries, keys, scores, transpose_B=True)
                        if edit.condition == "softmax":
                            T.fill(shrink, 1)
                        if edit.condition != "softmax" or ids[step] >= 0:
                            softmax(scores, top, shrink, total)
                        T.copy(scores, weights)
                        if not edit.v_first:
                            edit.load(v, (h,), step, 0, values, ids)
                        if edit.rescales_after:
                            T.gemm(weights, values, scores, clear_accum=True)
                            for i, j in T.Parallel(128, 128):
                                acc[i, j] = acc[i, j] * shrink[i] + scores[i, j]
                        else:
                            for i, j in T.Parallel(128, 128):
                                acc[i, j] *= shrink[i]
                            if edit.condition != "mma" or ids[step] >= 0:
                                T.gemm(weights, values, acc)
                    if edit.reads_timer:
                        note_time(TIMER, notes, h * (length // 128) + x)
                for i, j in T.Parallel(128, 128):
                    acc[i, j] /= total[i]
                store(acc, out[h, x * 128 : (x + 1) * 128, :], edit.through_shared)

        return main


EDITS = {
    "gemm": Gemm(),
    "gemm: A in two halves": Gemm(load_a=in_parts(2)),
    "gemm: B in four parts": Gemm(load_b=in_parts(4)),
    "gemm: A by T.Parallel": Gemm(load_a=by_element),
    "gemm: A gathered": Gemm(load_a=gathered),
    "gemm: B gathered": Gemm(load_b=gathered),
    "gemm: A gathered under a mask": Gemm(load_a=masked),
    "gemm: A gathered, ids in shared memory": Gemm(load_a=gathered, ids_in=T.alloc_shared),
    "gemm: A converted": Gemm(a_type="bfloat16"),
    "gemm: a (1, N) tile beside": Gemm(sums_a_row=True),
    "gemm: A from registers": Gemm(a_in_registers=True),
    "gemm: MMA under an if": Gemm(condition="mma"),
    "gemm: loads and MMA under an if": Gemm(condition="both"),
    "gemm: an if with an else": Gemm(condition="else"),
    "gemm: a break": Gemm(condition="break"),
    "gemm: a loaded trip count": Gemm(condition="count"),
    "gemm: a clock read": Gemm(signal="clock"),
    "gemm: a timer in the loop": Gemm(signal="timer"),
    "gemm: a ticket": Gemm(signal="ticket"),
    "gemm: a flag after the store": Gemm(signal="flag"),
    "gemm: T.Persistent": Gemm(walk="T.Persistent"),
    "gemm: persistent by hand": Gemm(walk="by hand"),
    "gemm: persistent by a while loop": Gemm(walk="while"),
    "gemm: a ticket picks the tile": Gemm(walk="ticket"),
    "gemm: two loops in turn": Gemm(walk="two tiles", stages=3),
    "gemm: K in three loops": Gemm(loops=3),
    "gemm: output through shared memory": Gemm(through_shared=True),
    "attention": Attention(),
    "attention: pages of 8": Attention(load=in_pages(8)),
    "attention: pages of 16": Attention(load=in_pages(16)),
    "attention: pages of 32, serial loop": Attention(load=in_pages(32, T.serial)),
    "attention: K and V gathered": Attention(load=gathered),
    "attention: a list of blocks": Attention(load=listed),
    "attention: V loaded at the top": Attention(v_first=True),
    "attention: Q in registers": Attention(q_in_registers=True),
    "attention: weights in shared memory": Attention(weights_in=T.alloc_shared),
    "attention: mask before the MMA": Attention(masks_first=True),
    "attention: scale in its own loop": Attention(scales_apart=True),
    "attention: sum in place": Attention(sums_in_place=True),
    "attention: rescaled after the MMA": Attention(rescales_after=True),
    "attention: block-sparse": Attention(condition="all"),
    "attention: softmax under an if": Attention(condition="softmax"),
    "attention: last MMA under an if": Attention(condition="mma"),
    "attention: a break": Attention(condition="break"),
    "attention: a timer in the loop": Attention(reads_timer=True),
    "attention: output through shared memory": Attention(through_shared=True),
}


def unedited(name):
    """The name of the kernel that an edit starts from."""
    return name.partition(":")[0]
