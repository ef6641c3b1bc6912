"""Quantised weights: their packed form, and how a product decodes them.

K is cut into chunks of 128. `words` is (chunks, N, words of a row), in an order that gives each
thread its own left operand of an MMA in one load, with the two numbers of a register 16 bits apart.
`table` is (chunks, groups of a chunk, N, entries): a scale, and for int4 a zero point.
"""

from typing import NamedTuple

import tilewright as tw
import tilewright.language as T

from .common import any_array, declared, named, sizes_of
from .factors import Factors

CHUNK = 128
_AWQ_NIBBLES = 0x73625140
"""Which nibble of a word has each of its eight columns."""


class Format(NamedTuple):
    kind: str
    """"int4", "int8" or "mxfp4"."""
    group: int
    """How many entries of a chunk share a scale."""

    @property
    def bits(self):
        return 8 if self.kind == "int8" else 4

    @property
    def words(self):
        return CHUNK * self.bits // 32

    @property
    def entries(self):
        return 2 if self.kind == "int4" else 1

    def place(self, j):
        """The word of a chunk's entry, the shift that brings its pair down, and its half."""
        pairs = 16 // self.bits
        return j % 8 // 2 * (self.words // 4) + j // (8 * pairs), j // 8 % pairs * self.bits, j % 2

    def entry(self, word, pair, half):
        """The inverse of `place`, with the pair's number in its word."""
        quad, rank = divmod(word, self.words // 4)
        return (rank * (16 // self.bits) + pair) * 8 + quad * 2 + half

    def decoded(self, word, shift, half, table_entry, dtype):
        if self.kind == "int8":
            number = T.int8(word >> shift + 16 * half)
            return T.cast(number, dtype) * T.cast(table_entry(0), dtype)
        code = word >> shift + 16 * half & 15
        if self.kind == "mxfp4":
            scale = T.cast(T.reinterpret(table_entry(0), "float8_e8m0fnu"), dtype)
            return T.cast(T.reinterpret(T.uint8(code), "float4_e2m1fn"), dtype) * scale
        # In the last places of this power of two, the code needs no conversion.
        bits, power = (0x4300, 128) if dtype == T.bfloat16 else (0x6400, 1024)
        raised = T.reinterpret(T.uint16(code | bits), dtype)
        return (raised - T.cast(table_entry(1) + power, dtype)) * T.cast(table_entry(0), dtype)


def declared_weights(words, table, format, chunks, columns):
    return (
        T.match_buffer(words, (chunks, columns, format.words), "int32"),
        T.match_buffer(
            table, (chunks, CHUNK // format.group, T.dynamic("table_width")), table.dtype
        ),
    )


class QuantizedFactors(Factors):
    """The weights are the left operand, since only that can come from registers."""

    def __init__(self, a, weights, format, tiles, row, columns):
        self.format, self.entries, (words, self.table) = format, format.entries, weights
        super().__init__(a, words, False, True, tiles, 0, row, columns)
        self.is_swapped = True

    def new_b_tile(self):
        chunks, groups = self.tiles.k // CHUNK, CHUNK // self.format.group
        return (
            T.alloc_shared((chunks, self.width, self.format.words), "int32"),
            T.alloc_shared((chunks, groups, self.width * self.entries), self.table.dtype),
        )

    def load_b(self, k, column, tile, policy):
        T.copy(self.b[k // CHUNK, column, 0], tile[0], eviction_policy=policy)
        T.copy(self.table[k // CHUNK, 0, column * self.entries], tile[1], eviction_policy=policy)

    def multiply(self, acc, part):
        for chunk in range(self.tiles.k // CHUNK):
            weights = _decoded(self, *self.b_tiles[part], chunk)
            left = self.a_tile[:, chunk * CHUNK : (chunk + 1) * CHUNK]
            T.gemm(weights, left, acc, transpose_B=True)


@T.macro
def _decoded(factors, words, table, chunk):
    format, dtype = factors.format, factors.a.dtype
    weights = T.alloc_fragment((factors.width, CHUNK), dtype)
    for i, j in T.Parallel(factors.width, CHUNK):
        word, shift, half = format.place(j)
        weights[i, j] = format.decoded(
            words[chunk, i, word],
            shift,
            half,
            lambda entry: table[chunk, j // format.group, i * format.entries + entry],
            dtype,
        )
    return weights


@tw.jit
def repack(codes, scales, zeros, order, n, k, group, zero_offset, *, source, format):
    """`source` is a checkpoint's layout. With `order`, entry `j` is the source's `order[j]`."""
    named("repack")
    codes, scales, zeros = (
        any_array(x, name) for x, name in ((codes, "codes"), (scales, "scales"), (zeros, "zeros"))
    )
    order = declared(order, "order", sizes_of("order", 1))
    n: T.int32
    k: T.int32
    group: T.int32
    zero_offset: T.int32
    chunks, entries = T.ceildiv(k, CHUNK), format.entries
    words = T.empty((chunks, n, format.words), dtype="int32")
    shape = chunks, CHUNK // format.group, T.align_up(n * entries, 16)
    table = T.zeros(shape, dtype=scales.dtype)

    def nibble_of_column(tensor, row, column):
        place = _AWQ_NIBBLES >> column % 8 * 4 & 7 if source == "awq" else column % 8
        return tensor[row, column // 8] >> place * 4 & 15

    def code(column, j):
        j = j if order is None else order[j]
        if source == "gptq":
            return codes[j // 8, column] >> j % 8 * 4 & 15
        if source == "awq":
            return nibble_of_column(codes, j, column)
        if source == "mxfp4":
            return T.int32(codes[column, j // 2]) >> j % 2 * 4 & 15
        return T.int32(codes[column, j]) & 255

    with T.Kernel(T.ceildiv(n, 32), chunks, threads=256) as (x, chunk):
        for i, word in T.Parallel(32, format.words):
            total = 0
            for pair in T.unroll(16 // format.bits):
                for half in T.unroll(2):
                    j = chunk * CHUNK + format.entry(word, pair, half)
                    total |= code(x * 32 + i, j) << pair * format.bits + 16 * half
            words[chunk, x * 32 + i, word] = total
        for g, i in T.Parallel(CHUNK // format.group, 32):
            column, first = x * 32 + i, chunk * CHUNK + g * format.group
            if column < n and first < k:
                row = first // group
                if entries == 1:
                    table[chunk, g, column] = scales[column, row]
                else:
                    zero = (
                        8 if zeros is None else nibble_of_column(zeros, row, column) + zero_offset
                    )
                    table[chunk, g, 2 * column] = scales[row, column]
                    table[chunk, g, 2 * column + 1] = zero & 15
    return words, table


@tw.jit
def dequantize(words, table, order, k, *, format, dtype):
    """The weights as (N, K)."""
    named("dequantize")
    chunks, n = T.dynamic("chunks, n")
    (words, table), entries = declared_weights(words, table, format, chunks, n), format.entries
    order = declared(order, "order", sizes_of("order", 1))
    k: T.int32
    out = T.empty((n, k), dtype=dtype)
    with T.Kernel(T.ceildiv(n, 32), chunks, threads=256) as (x, chunk):
        for i, j in T.Parallel(32, CHUNK):
            (word, shift, half), row, entry = format.place(j), x * 32 + i, chunk * CHUNK + j
            if entry < k:
                out[row, entry if order is None else order[entry]] = format.decoded(
                    words[chunk, row, word],
                    shift,
                    half,
                    lambda number: table[chunk, j // format.group, row * entries + number],
                    out.dtype,
                )
    return out


@tw.jit
def reorder(a, order):
    """The columns of `a` in the order of the weights."""
    named("matmul_reorder")
    m, k = T.dynamic("m, k")
    a, order = declared(a, "a", (m, k)), declared(order, "order", (k,))
    out = T.empty((m, k), dtype=a.dtype)
    with T.Kernel(m, T.ceildiv(k, 1024)) as (row, x):
        for j in T.Parallel(1024):
            out[row, x * 1024 + j] = a[row, order[x * 1024 + j]]
    return out
