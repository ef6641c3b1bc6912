"""Matrix products."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from tilewright_ir.types import tile_type

from . import exposure
from .allocation import scratch
from .arithmetic import logical_not
from .buffers import Buffer, buffer_of, cell_of
from .casts import cast
from .copies import copy, matrix, read_tile, write_tile
from .dtypes import DType, at_least_float32, float8_e4m3fn, int8, int32, tfloat32, uint8
from .places import refusal
from .scalars import Scalar, plain, static_int
from .tiles import Tile
from .trace import collective, segments


class GemmWarpPolicy(IntEnum):
    """How warps share the result of a product. It changes speed, never meaning."""

    Square = 0
    FullRow = 1
    FullCol = 2


_POLICIES = {0: "square", 1: "rows", 2: "columns"}


def gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    mbar: Any = None,
    annotations: Any = None,
    *,
    k_pack: int = 1,
    wg_wait: int = 0,
) -> None:
    """`C += A @ B`, or `C = A @ B` if `clear_accum`, which may be a run-time condition."""
    if buffer_of(C, "the result").space == "tmem":
        from .tensor_cores import gemm_in_tensor_memory

        gemm_in_tensor_memory(A, B, C, transpose_A, transpose_B, clear_accum, wg_wait, mbar)
        return
    if mbar is not None:
        raise refusal("`mbar` is for a result in tensor memory", help="drop it")
    _product(A, B, C, bool(transpose_A), bool(transpose_B), policy, clear_accum, wg_wait != 0)
    if wg_wait > 0:
        wait_wgmma(wg_wait)


def wgmma_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    annotations: Any = None,
) -> None:
    """Starts a `gemm` as one wgmma group. `wait_wgmma` must retire it before `C` is used."""
    _product(A, B, C, bool(transpose_A), bool(transpose_B), policy, clear_accum, True)


def wait_wgmma(id: int = 0) -> None:
    """Waits until at most `id` of this warpgroup's products are unfinished."""
    pending = static_int(id, "the number of products left in flight", 0)
    collective("`T.wait_wgmma`").effect("tile.mma_wait", attributes={"pending": pending})


def _product(
    left: Any,
    right: Any,
    result: Any,
    transpose_a: bool,
    transpose_b: bool,
    policy: Any,
    clear: Any,
    in_flight: bool,
) -> None:
    trace = collective("a gemm")
    a, b = matrix(left, "the first operand"), matrix(right, "the second operand")
    c = matrix(result, "the result")
    check_product(a, b, c, transpose_a, transpose_b)
    if not in_flight:
        a, b = _widened(a, b.dtype), _widened(b, a.dtype)
    if policy not in _POLICIES:
        raise refusal(
            f"the policy is Square, FullRow or FullCol of `T.GemmWarpPolicy`, not {policy!r}"
        )
    sums = accumulator_type(a, b, c)
    if in_flight and (c.space != "fragment" or not c.is_whole or c.dtype.stored is not sums):
        raise refusal(
            f"a product in flight needs a whole {sums} fragment for its result", c.describe()
        )
    c.storage.takes_wgmma |= in_flight
    trace.launch.has_wgmma_gemm |= in_flight
    exposure.multiply(a.storage)
    exposure.multiply(b.storage)
    keep = logical_not(plain(clear))
    operands = [_operand(a), _operand(b)]
    old = [] if keep is False else [read_tile(c).converted(sums).value]
    condition = [keep.value] if isinstance(keep, Scalar) else []
    attributes = {
        "transpose_a": transpose_a,
        "transpose_b": transpose_b,
        "unsigned_a": a.dtype is uint8,
        "unsigned_b": b.dtype is uint8,
        "tf32": tfloat32 in (a.dtype, b.dtype),
        "in_flight": in_flight,
        "policy": _POLICIES[policy] if policy else None,
        **segments([a], [b], old, condition),
    }
    shape = c.static_shape("a gemm")
    kind = tile_type(shape, sums.mlir())
    op = trace.effect("tile.gemm", operands + old + condition, [kind], attributes=attributes)
    write_tile(Tile(op.result, shape, sums), c)


def staged(operand: Buffer) -> Buffer:
    """A copy in shared memory, which the compiler orders."""
    tile = scratch("shared", operand.shape, operand.dtype, f"{operand.name}_tile")
    copy(operand, tile)
    return tile


def _widened(operand: Buffer, other: DType) -> Buffer:
    """A 4-bit operand in a type that holds it exactly, and that the other can be multiplied by."""
    if operand.dtype.bits != 4 or operand.dtype.lanes > 1:
        return operand
    own = float8_e4m3fn if operand.dtype.is_float else operand.dtype.decoded
    dtype = other if other.is_float and other.bits >= 16 else own
    tile = scratch("shared", operand.shape, dtype, f"{operand.name}_widened")
    copy(operand, tile)
    return tile


def _operand(buffer: Buffer) -> Any:
    if buffer.space == "global":
        return staged(buffer).value
    return Tile.read(buffer).value if buffer.space == "fragment" else buffer.value


def check_product(a: Buffer, b: Buffer, c: Buffer, transpose_a: bool, transpose_b: bool) -> None:
    for buffer in (a, b, c):
        if buffer.space == "local":
            raise refusal(
                f"a gemm is done by all threads together, but each has its own `{buffer.name}`",
                help="allocate it with `T.alloc_fragment`",
            )
    m, k = a.shape[::-1] if transpose_a else a.shape
    depth, n = b.shape[::-1] if transpose_b else b.shape
    if k != depth:
        flag = "drop transpose_B=True if it is stored as K x N"
        raise refusal(
            f"this gemm contracts {k} {'rows' if transpose_a else 'columns'} of `{a.name}` "
            f"with {depth} {'columns' if transpose_b else 'rows'} of `{b.name}`",
            b.describe(),
            help=flag if transpose_b else "pass transpose_B=True if it is stored as N x K",
        )
    if (m, n) != c.shape:
        raise refusal(
            f"this gemm gives {m}x{n}, but `{c.name}` here is {c.shape[0]}x{c.shape[1]}",
            a.describe(),
            b.describe(),
        )


def accumulator_type(a: Buffer, b: Buffer, c: Buffer) -> DType:
    left, right = a.dtype.stored, b.dtype.stored
    are_bytes = left in (int8, uint8) and right in (int8, uint8)
    is_plain_float = left.is_float and not left.is_coded and left.lanes == 1
    if not (are_bytes or (left.is_fp8 and right.is_fp8) or (left is right and is_plain_float)):
        raise refusal(
            f"a gemm cannot multiply {left} by {right}",
            a.describe(),
            b.describe(),
            help="copy both to one float type, to fp8 types, or to 8-bit integers",
        )
    sums = int32 if are_bytes else at_least_float32(left)
    if c.dtype.is_float == are_bytes:
        raise refusal(
            f"a gemm of {left} cannot accumulate in {c.dtype}",
            c.describe(),
            help=f"make it {sums}",
        )
    return sums


def dp4a(A: Any, B: Any, C: Any) -> None:
    """Adds to the element `C` the products of the four elements from `A` and from `B` on."""
    a, b = (cell_of(x, "an operand").window([4]) for x in (A, B))
    total = cell_of(C, "the result")
    total.write(total.read() + sum(cast(a[i], int32) * cast(b[i], int32) for i in range(4)))
