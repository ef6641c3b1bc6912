"""TileLang's classes that write a product's instructions, on buffers that each thread holds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilewright.language as T
from tilewright.compat.language.instructions import ptx_mma
from tilewright.language.copies import matrix
from tilewright.language.places import refusal
from tilewright.layout import make_swizzled_layout

_SIDE = 16
"""Of the square of results that two instructions make."""


def make_mma_swizzle_layout(shared_buf: Any, is_smooth: bool = False) -> T.Layout:
    return make_swizzled_layout(shared_buf)


def get_swizzle_layout(
    row_idx: Any, col_idx: Any, row_size: Any, dtype: Any, swizzle_bytes: Any = None
) -> Any:
    """The panel, row and column where the hardware's swizzle puts an element."""
    chunk = 128 // T.dtype(dtype).bits
    chunks = (swizzle_bytes or min(row_size * 16 // chunk, 128)) // 16
    panel, column = divmod(col_idx // chunk, chunks)
    return panel, row_idx, (column ^ row_idx % 8 // (8 // chunks)) * chunk + col_idx % chunk


@dataclass
class TensorCoreIntrinEmitter:
    """All threads of the range call each method together."""

    a_dtype: Any = "float16"
    b_dtype: Any = "float16"
    accum_dtype: Any = "float16"
    a_transposed: bool = False
    b_transposed: bool = False
    block_row_warps: int = 2
    block_col_warps: int = 2
    warp_row_tiles: int = _SIDE
    warp_col_tiles: int = _SIDE
    chunk: int = _SIDE
    reduce_k: int = 1
    num_elems_per_byte: int = 1
    is_m_first: bool | None = False

    def __post_init__(self) -> None:
        self.warp_rows, self.warp_cols = self.warp_row_tiles // _SIDE, self.warp_col_tiles // _SIDE
        self.threads = 32 * self.block_row_warps * self.block_col_warps
        self.micro_size_x = self.micro_size_y = _SIDE
        self._per_word = 32 // T.dtype(self.a_dtype).bits
        self.local_size_a = self.local_size_b = 4 * self._per_word
        self.micro_size_k, self.local_size_out = 8 * self._per_word, 8
        if (self.reduce_k, self.num_elems_per_byte) != (1, 1):
            raise refusal("this emitter splits no K, and takes no packed operand")

    def _first_thread(self, warp_m: Any, warp_n: Any) -> Any:
        if self.is_m_first:
            return (warp_m * self.block_col_warps + warp_n) * 32
        return (warp_n * self.block_row_warps + warp_m) * 32

    def _result_place(self, i: Any, j: Any) -> tuple[Any, Any]:
        (warp_m, i), (warp_n, j) = divmod(i, self.warp_row_tiles), divmod(j, self.warp_col_tiles)
        first = (i // _SIDE * self.warp_col_tiles // 8 + j // 8) * 4
        lane = i % 8 * 4 + j % 8 // 2
        return self._first_thread(warp_m, warp_n) + lane, first + i % _SIDE // 8 * 2 + j % 2

    @property
    def _result_shape(self) -> tuple[int, int]:
        return (
            self.block_row_warps * self.warp_row_tiles,
            self.block_col_warps * self.warp_col_tiles,
        )

    def make_mma_store_layout(self, local_buf: Any) -> T.Fragment:
        return T.Fragment(self._result_shape, self._result_place)

    def _load(self, local: Any, shared: Any, step: Any, is_a: bool) -> None:
        """Through a fragment, so that the compiler picks `ldmatrix`, and orders and fetches."""
        side, depth, each = self._result_shape[not is_a], self.micro_size_k, self._per_word
        is_k_last = not self.a_transposed if is_a else self.b_transposed

        def place(*position: Any) -> tuple[Any, Any]:
            (row, k), copy = position[:2][:: 1 if is_k_last else -1], (*position, 0)[2]
            warp, row = divmod(row, self.warp_row_tiles if is_a else self.warp_col_tiles)
            halves = row % _SIDE // 8, k // (4 * each)
            word = row // _SIDE * 4 + halves[not is_a] + 2 * halves[is_a]
            first = self._first_thread(warp, copy) if is_a else self._first_thread(copy, warp)
            return first + row % 8 * 4 + k % (4 * each) // each, word * each + k % each

        along, source = slice(step * depth, (step + 1) * depth), matrix(shared, "the operand")
        window = source[:side, along] if is_k_last else source[along, :side]
        copies = self.block_col_warps if is_a else self.block_row_warps
        layout, held = (
            T.Fragment(window.shape, place, replicate=copies),
            T.alloc_fragment(window.shape, window.dtype),
        )
        T.annotate_layout({held: layout})
        T.copy(window, held)
        with T.Parallel(*window.shape, loop_layout=layout) as position:
            local[place(*position)[1]] = held[position]

    def ldmatrix_a(self, A_local_buf: Any, A_shared_buf: Any, ki: Any) -> None:
        self._load(A_local_buf, A_shared_buf, ki, is_a=True)

    def ldmatrix_b(self, B_local_buf: Any, B_shared_buf: Any, ki: Any) -> None:
        self._load(B_local_buf, B_shared_buf, ki, is_a=False)

    def mma(self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any) -> None:
        kind = (
            f"m16n8k{self.micro_size_k}",
            "row",
            "col",
            self.a_dtype,
            self.b_dtype,
            self.accum_dtype,
        )
        columns = self.warp_col_tiles // 8
        with T.unroll(self.warp_rows) as i, T.unroll(columns) as j:
            a, b = (A_local_buf, i * self.local_size_a), (B_local_buf, j * self.local_size_b // 2)
            ptx_mma(None, *kind, *a, *b, C_local_buf, (i * columns + j) * 4)

    def stmatrix(self, C_local_buf: Any, C_buf: Any, pid_m: Any = None, pid_n: Any = None) -> None:
        """`C_buf` is a matrix, or one of 16x16 squares. `pid_m` and `pid_n` pick a tile of it."""
        rows, columns = self._result_shape
        with T.Parallel(rows, columns, loop_layout=self.make_mma_store_layout(C_buf)) as (i, j):
            value = C_local_buf[self._result_place(i, j)[1]]
            if pid_m is not None:
                i, j = pid_m * rows + i, pid_n * columns + j
            C_buf[(i, j) if C_buf.ndim == 2 else (i // _SIDE, j // _SIDE, i % _SIDE, j % _SIDE)] = (
                value
            )


class WgmmaEmitter(TensorCoreIntrinEmitter):
    """That for wgmma. It gives the layout of the sums, and leaves the product to `T.wgmma_gemm`."""

    def _result_place(self, i: Any, j: Any) -> tuple[Any, Any]:
        group, i = divmod(i, 4 * self.warp_row_tiles)
        # The four warps of a group take turns at 16 rows.
        warp, own = group * 4 + i // _SIDE % 4, i // (4 * _SIDE) * _SIDE + i % _SIDE
        return super()._result_place(warp * self.warp_row_tiles + own, j)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        raise AttributeError(f"Tilewright's wgmma emitter has no `{name}`: use `T.wgmma_gemm`")
