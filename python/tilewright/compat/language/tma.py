"""TileLang's spellings of single TMA instructions. Its lists start at the innermost dimension."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tilewright.language as T
from tilewright.language.buffers import Buffer, buffer_of, is_same_size, spell
from tilewright.language.exposure import exposed
from tilewright.language.places import refusal
from tilewright.language.ptx.inline import one_of
from tilewright.language.ptx.tma import TensorMap, map_along
from tilewright.language.scalars import static, static_int
from tilewright.language.trace import current
from tilewright_ir.targets import TMA_SHARED_ALIGNMENT_BYTES

__all__ = [
    "create_tma_descriptor",
    "tma_gather4",
    "tma_gather4_bytes",
    "tma_load",
    "tma_scatter4",
    "tma_store",
    "tma_store_arrive",
]

_SPANS = (0, 32, 64, 128)
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2)
"""Both by the driver's codes."""
_GATHERED_ROWS = 4


def create_tma_descriptor(data_type: Any, rank: Any, tensor: Any, *numbers: Any) -> TensorMap:
    """It must describe the tensor as it is, though in any order, and with more sizes of one."""
    buffer, rank = buffer_of(tensor, "what a descriptor describes"), static_int(rank, "a rank", 1)
    if len(numbers) != 4 * rank + 4:
        raise refusal(f"a descriptor of rank {rank} takes {4 * rank + 7} arguments")
    sizes, strides, box, steps = (numbers[n * rank : (n + 1) * rank] for n in range(4))
    interleave, swizzle, _, fill = (static_int(code, "a code") for code in numbers[-4:])
    code = one_of(static_int(data_type, "a code"), range(len(_ELEMENT_BYTES)), "the type's code")
    if _ELEMENT_BYTES[code] != buffer.dtype.bytes:
        raise refusal(f"the type {code} has {_ELEMENT_BYTES[code]} bytes", buffer.describe())
    if interleave or fill or any(static(step) != 1 for step in steps):
        raise refusal("a descriptor cannot interleave, skip elements or fill with NaN")
    span = _SPANS[one_of(swizzle, range(len(_SPANS)), "the swizzle's code")]
    dims = _dimensions(buffer, sizes, [buffer.dtype.bytes, *strides[1:]])
    return map_along(buffer, dims[::-1], box[::-1], span)


def _dimensions(tensor: Buffer, sizes: Sequence[Any], strides_bytes: Sequence[Any]) -> list[int]:
    """For each size and stride, the dimension that has them, or -1 for an added one."""
    dims: list[int] = []
    for size, stride in zip(sizes, strides_bytes, strict=True):
        found = [
            dim
            for dim in reversed(range(tensor.ndim))
            if dim not in dims and is_same_size(size, tensor.shape[dim])
            if static(size) == 1 or is_same_size(stride, tensor.strides[dim] * tensor.dtype.bytes)
        ]
        if not found and static(size) != 1:
            raise refusal(
                f"no dimension of `{tensor.name}` has size {size} and a stride of {stride} bytes",
                tensor.describe(),
                help="declare the tensor in the shape that the descriptor has",
            )
        dims.append(next(iter(found), -1))
    return dims


def _position(descriptor: Any, numbers: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """The position, and the numbers after it."""
    if not isinstance(descriptor, TensorMap):
        raise refusal(f"this needs a descriptor from `T.create_tma_descriptor`, not {descriptor!r}")
    rank = len(descriptor.box)
    return numbers[:rank][::-1], numbers[rank:]


def tma_load(descriptor: Any, mbarrier: Any, target: Any, *numbers: Any) -> None:
    """The number after the position is a hint for L2."""
    T.ptx.tma_load(exposed(target), descriptor, _position(descriptor, numbers)[0], mbarrier)


def tma_store(descriptor: Any, source: Any, *numbers: Any) -> None:
    """After the position come whether it adds, and a hint for L2."""
    position, rest = _position(descriptor, numbers)
    adds = bool(rest and static_int(rest[0], "whether a store adds"))
    T.ptx.tma_store(descriptor, position, exposed(source), adds=adds)


def tma_store_arrive() -> None:
    """`tma_copy` commits its own group, so this is for stores made by single instructions."""
    if current().launch.has_instructions:
        T.ptx.bulk_commit()


def tma_gather4_bytes(K_box: Any, dtype: object) -> Any:
    return _GATHERED_ROWS * K_box * T.dtype(dtype).bits // 8


def _row_map(tensor: Any, shared: Any, rows: Sequence[Any]) -> TensorMap:
    """Rows go one at a time, which any TMA can do."""
    tile = buffer_of(shared, "the rows")
    if not tile.is_whole or tile.ndim != 2 or (tile.shape[0], len(rows)) != (_GATHERED_ROWS,) * 2:
        raise refusal(f"this takes 4 row numbers and a buffer of 4 rows, not {spell(tile.shape)}")
    if tile.dtype is not buffer_of(tensor, "the tensor").dtype:
        raise refusal("TMA cannot change the type of elements", tile.describe())
    span, row_bytes = (
        getattr(tile.storage.layout, "span_bytes", 0),
        tile.shape[1] * tile.dtype.bytes,
    )
    if span or row_bytes % TMA_SHARED_ALIGNMENT_BYTES:
        raise refusal(
            f"the rows must be plain, and a multiple of {TMA_SHARED_ALIGNMENT_BYTES} bytes",
            tile.describe(),
            help="gather in a `T.Parallel` loop",
        )
    return T.ptx.tensor_map(tensor, (1, tile.static_shape("the rows")[1]))


def tma_gather4(
    src: Any, dst: Any, col: Any, rows: Any, *, barrier: Any, eviction_policy: Any = None
) -> None:
    tensor = _row_map(src, dst, rows := list(rows))
    for number, row in enumerate(rows):
        T.ptx.tma_load(dst[number, :], tensor, (row, col), barrier)


def tma_scatter4(src: Any, dst: Any, col: Any, rows: Any, *, eviction_policy: Any = None) -> None:
    tensor = _row_map(dst, src, rows := list(rows))
    for number, row in enumerate(rows):
        T.ptx.tma_store(tensor, (row, col), src[number, :])
