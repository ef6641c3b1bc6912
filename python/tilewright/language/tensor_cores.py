"""Blackwell by hand: buffers in tensor memory, and products that complete later."""

from __future__ import annotations

from typing import Any

from tilewright_ir.attributes import CLUSTER_BARRIER
from tilewright_ir.tensor_layout import CELL_BYTES, LANES, QUARTER_LANES

from .allocation import allocate
from .arithmetic import logical_not
from .buffers import Buffer, buffer_of, spell
from .casts import cast
from .copies import copy, matrix
from .dtypes import boolean, float32, int32, uint8
from .parallel import each
from .places import refusal
from .products import GemmWarpPolicy, accumulator_type, check_product, staged
from .scalars import integer, plain, static, static_int
from .schedules import Barriers, alloc_barrier, barrier_operands
from .trace import attribute, collective, current, segments

_CHUNK_COLUMNS = LANES // QUARTER_LANES
"""The scales of 128 rows take this many columns."""
_MAX_SCALED_COLUMNS = 256
_FP8_BLOCK, _FP4_BLOCKS, _FP4_STEP = 32, (16, 32), 64


def alloc_tmem(shape: Any, dtype: object) -> Buffer:
    """An uninitialised buffer in tensor memory. `T.copy` and products are all that can use it."""
    return Buffer(allocate("tmem", shape, dtype))


def deallocate_tmem(tmem: Any) -> None:
    """Does nothing: columns are shared by lifetime, and freed when the kernel ends."""
    _in_tensor_memory(tmem, "what is freed")


def alloc_cluster_barrier(arrive_count: Any) -> Barriers:
    """As `alloc_barrier`. In a kernel with pair products, TMA signals the even block's."""
    barriers = alloc_barrier(arrive_count)
    barriers.value.owner.attributes[CLUSTER_BARRIER] = attribute(True)
    return barriers


def _in_tensor_memory(value: Any, what: str) -> Buffer:
    buffer = buffer_of(value, what)
    if buffer.space != "tmem":
        raise refusal(
            f"{what} must be in tensor memory, but `{buffer.name}` is a {buffer.space} buffer",
            help="allocate it with `T.alloc_tmem`",
        )
    return buffer


def tcgen05_mma_arrive(mbar: Any, arrive_2cta: bool = False) -> None:
    """Arrives once when this range's products so far are done, in one block or both of a pair."""
    flags = {"everywhere": bool(arrive_2cta), "pair": bool(arrive_2cta)}
    trace = collective("`T.tcgen05_mma_arrive`")
    trace.effect("tile.tensor_commit", barrier_operands(mbar), attributes=flags)


def tcgen05_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    *,
    mbar: Any,
    use_2cta: bool = False,
    annotations: Any = None,
) -> None:
    """Starts `C += A @ B` in tensor memory. It arrives once on `mbar`, if not None, when done."""
    product = TensorProduct(A, B, C, transpose_A, transpose_B, use_2cta)
    product.check_types()
    product.issue(clear_accum, mbar)


def gemm_in_tensor_memory(
    A: Any, B: Any, C: Any, transpose_a: Any, transpose_b: Any, clear: Any, wg_wait: int, mbar: Any
) -> None:
    """`T.gemm`, which waits for its result unless `wg_wait` is -1."""
    product = TensorProduct(A, B, C, transpose_a, transpose_b)
    product.check_types()
    if product.a.dtype is float32 and product.b.dtype is float32:
        raise refusal(
            "a product in tensor memory truncates float32 operands",
            help="allow that with `T.tfloat32` operands, or accumulate in a fragment",
        )
    product.issue(clear, mbar, blocking=wg_wait != -1)


def tcgen05_gemm_blockscaled(
    A: Any,
    B: Any,
    C: Any,
    SFA_tmem: Any,
    SFB_tmem: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    clear_accum: Any = False,
    wg_wait: int = 0,
    mbar: Any = None,
    *,
    k_start: Any,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    use_2cta: bool = False,
) -> None:
    """As `tcgen05_gemm`, with a scale for each block of `granularity` elements along K.

    Operands are fp8, or `uint8` with two e2m1 numbers each. Scales are powers of two (ue8m0),
    except that those of e2m1 blocks of 16 are e4m3. `k_start` is the position of this tile along K.
    """
    product = TensorProduct(A, B, C, transpose_A, transpose_B, use_2cta)
    blocks = [static_int(n, "a granularity", 1) for n in (sf_a_granularity_k, sf_b_granularity_k)]
    start = integer(k_start, "`k_start`")
    if (static(start) or 0) % (step := _check_scaled(product, blocks)):
        raise refusal(f"`k_start` must be a multiple of {step}, not {start}")
    pairs = zip((SFA_tmem, SFB_tmem), product.c.static_shape("a gemm"), strict=True)
    scales = [_scales(buffer, rows).value for buffer, rows in pairs]
    product.issue(clear_accum, mbar, [*scales, cast(start, int32).value], scale_blocks=blocks)


class TensorProduct:
    """A product into tensor memory whose shapes have been checked."""

    def __init__(
        self, A: Any, B: Any, C: Any, transpose_a: Any, transpose_b: Any, pair: Any = False
    ) -> None:
        collective("a gemm")
        self.a, self.b = matrix(A, "the first operand"), matrix(B, "the second operand")
        self.c = matrix(_in_tensor_memory(C, "the result"), "the result")
        self.flags = {"transpose_a": bool(transpose_a), "transpose_b": bool(transpose_b)}
        self.pair = bool(pair)
        both = list(self.b.shape)
        both[0 if transpose_b else 1] *= 1 + self.pair
        whole_b = Buffer(self.b.storage, self.b.start, self.b.dims, both)
        check_product(self.a, whole_b, self.c, *self.flags.values())

    def check_types(self) -> None:
        if (sums := accumulator_type(self.a, self.b, self.c)) is not self.c.dtype.stored:
            raise refusal(f"this product accumulates in {sums}", self.c.describe())

    def issue(self, clear: Any, mbar: Any, scaling: Any = (), **attributes: Any) -> None:
        a = self.a if self.a.space == "tmem" else _in_shared(self.a, attributes)
        b = _in_shared(self.b, attributes)
        operands = [a.value, b.value, self.c.value, cast(logical_not(plain(clear)), boolean).value]
        attributes |= self.flags | segments(*([v] for v in operands), scaling[:2], scaling[2:])
        if not scaling:
            attributes |= {"unsigned_a": a.dtype is uint8, "unsigned_b": b.dtype is uint8}
        attributes["pair"] = self.pair
        current().effect("tile.tensor_mma", [*operands, *scaling], attributes=attributes)
        if mbar is not None:
            tcgen05_mma_arrive(mbar, self.pair)


def _in_shared(operand: Buffer, attributes: dict[str, Any]) -> Buffer:
    if operand.space == "shared":
        return operand
    if not attributes.get("blocking"):
        raise refusal(
            f"tcgen05 cannot read `{operand.name}`, which is a {operand.space} buffer",
            help="copy it to shared memory; the first operand may also be in tensor memory",
        )
    return staged(operand)


def _check_scaled(product: TensorProduct, blocks: list[int]) -> int:
    """Returns how many numbers along K one instruction takes."""
    a, b, (m, n) = product.a, product.b, product.c.static_shape("a gemm")
    if product.c.dtype.stored is not float32:
        raise refusal("a block-scaled product accumulates in float32", product.c.describe())
    if m % LANES or n > _MAX_SCALED_COLUMNS or "tmem" in (a.space, b.space):
        raise refusal(
            f"a block-scaled product has a multiple of {LANES} rows, at most "
            f"{_MAX_SCALED_COLUMNS} columns, and both operands in shared memory"
        )
    if a.dtype.is_fp8 and b.dtype.is_fp8:
        if any(size % _FP8_BLOCK for size in blocks):
            raise refusal(f"an fp8 scale covers a multiple of {_FP8_BLOCK} numbers, not {blocks}")
        return _FP8_BLOCK
    if a.dtype is not uint8 or b.dtype is not uint8:
        raise refusal(
            f"a block-scaled product cannot multiply {a.dtype} by {b.dtype}",
            help="use fp8 for both, or uint8 with two e2m1 numbers in each byte",
        )
    if blocks[0] != blocks[1] or blocks[0] not in _FP4_BLOCKS:
        raise refusal(f"the e2m1 scales of A and B both cover 16 numbers, or both 32, not {blocks}")
    if product.flags != {"transpose_a": False, "transpose_b": True}:
        raise refusal("e2m1 operands must be M x K and N x K", help="pass transpose_B=True")
    return _FP4_STEP


def _scales(value: Any, rows: int) -> Buffer:
    buffer = matrix(_in_tensor_memory(value, "a buffer of scales"), "a buffer of scales")
    (height, width), group = buffer.static_shape("a gemm"), -(-rows // LANES) * _CHUNK_COLUMNS
    if buffer.dtype.bytes != CELL_BYTES or height != LANES or width % group:
        raise refusal(
            f"the scales of {rows} rows are {LANES} x {group} words, or a multiple of that width",
            buffer.describe(),
        )
    return buffer


def _scale_words(value: Any) -> Buffer:
    buffer = buffer_of(value, "the scales").squeezed()
    shape = buffer.static_shape("a copy of scales")
    is_words = buffer.space == "shared" and buffer.dtype.bytes == CELL_BYTES
    if not is_words or len(shape) != 1 or shape[0] % LANES:
        raise refusal(
            f"this takes a row of 32-bit words in shared memory, a multiple of {LANES} long, "
            f"not {spell(shape)} of `{buffer.name}`",
            buffer.describe(),
        )
    return buffer


def tcgen05_cp_warpx4(
    smem_src: Any, tmem_dst: Any, tmem_col_offset: Any = 0, *, use_2cta: bool = False
) -> None:
    """Starts a copy of scales, 4 columns for each 128 words, which later products will see."""
    trace, source = collective("`T.tcgen05_cp_warpx4`"), _scale_words(smem_src)
    whole = _scales(tmem_dst, 1)
    target = whole[:, tmem_col_offset : tmem_col_offset + len(source) // QUARTER_LANES]
    flags = {"pair": bool(use_2cta)}
    trace.effect("tile.tensor_copy", [source.value, target.value], attributes=flags)


def tcgen05_sf_warp_transpose(smem_src: Any) -> None:
    """Reorders each 128 words of scales from one a row to what `tcgen05_cp_warpx4` takes."""
    collective("`T.tcgen05_sf_warp_transpose`")
    words = _scale_words(smem_src)
    held = Buffer(allocate("fragment", words.shape, words.dtype, "scales"))
    copy(words, held)
    with each(words.shape) as (n,):
        row = n % LANES
        moved = n - row + row % QUARTER_LANES * _CHUNK_COLUMNS + row // QUARTER_LANES
        words.at([moved]).write(held.at([n]).read())
