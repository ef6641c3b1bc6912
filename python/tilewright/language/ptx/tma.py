"""Copies by the tensor memory accelerator. Each thread that runs one starts it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright_ir.shared_layout import SWIZZLE_SPANS_BYTES
from tilewright_ir.targets import TMA_MAX_BOX, TMA_MAX_RANK, VECTOR_BYTES

from ..buffers import Buffer, buffer_of, spell
from ..dtypes import int32, uint16, uint64
from ..places import refusal
from ..scalars import Scalar, static_int
from ..trace import current
from .inline import address_in, names, one_of, run, word
from .ordering import barrier_address

_TO_SHARED = "shared::cluster.global.mbarrier::complete_tx::bytes"


@dataclass(frozen=True, eq=False)
class TensorMap:
    address: Scalar
    box: tuple[int, ...]


def tensor_map(tensor: Any, box: Sequence[int], swizzle: int = 0) -> TensorMap:
    """A map of a whole tensor. `box` is ordered like its shape, and `swizzle` is in bytes."""
    buffer = buffer_of(tensor, "what a tensor map describes")
    return map_along(buffer, range(buffer.ndim), box, swizzle)


def map_along(buffer: Buffer, dims: Sequence[int], box: Sequence[int], swizzle: int) -> TensorMap:
    """One that has these dimensions of the tensor, where -1 adds one of size 1."""
    if buffer.space != "global" or not buffer.is_whole:
        raise refusal("a tensor map describes a whole tensor", buffer.describe())
    sides = [static_int(side, "the side of a box", 1) for side in box]
    if len(sides) != len(dims) or not sides or max(sides) > TMA_MAX_BOX:
        raise refusal(
            f"a box has a side of at most {TMA_MAX_BOX} for each dimension, not {spell(sides)}",
            buffer.describe(),
        )
    if len(dims) > TMA_MAX_RANK or dims[-1] != buffer.ndim - 1:
        raise refusal(
            f"a tensor map has at most {TMA_MAX_RANK} dimensions, and runs along the rows",
            buffer.describe(),
        )
    span, row = (
        one_of(swizzle, (0, *SWIZZLE_SPANS_BYTES), "a swizzle"),
        sides[-1] * buffer.dtype.bytes,
    )
    if row % VECTOR_BYTES or (span and row > span):
        raise refusal(
            f"the rows of a box are a multiple of {VECTOR_BYTES} bytes, and no longer than its "
            f"swizzle span, but these have {row}"
        )
    is_plain = list(dims) == list(range(buffer.ndim))
    attributes = {"box": sides, "swizzle": span, "dims": None if is_plain else list(dims)}
    value = current().value("tile.tensor_map", [buffer.value], uint64.mlir(), attributes)
    return TensorMap(Scalar(uint64, value), tuple(sides))


def _box_operands(tensor: Any, position: Sequence[Any]) -> list[Scalar]:
    if not isinstance(tensor, TensorMap):
        raise refusal(f"this needs a map from `T.ptx.tensor_map`, not {tensor!r}")
    if not isinstance(position, tuple | list) or len(position) != len(tensor.box):
        raise refusal(f"the position of this box is a tuple of {len(tensor.box)} indices")
    return [tensor.address, *(word(index, "an index", int32) for index in reversed(position))]


def tma_load(
    target: Any,
    tensor: TensorMap,
    position: Sequence[Any],
    barrier: Any,
    multicast: Any = None,
    cta_group: int = 1,
) -> None:
    """Starts the copy of one box, whose bytes the barrier must be told to expect.

    `multicast` is a mask of blocks. With `cta_group` 2, the barrier may be the peer's.
    """
    operands = [address_in("shared", target, "the target"), barrier_address(barrier)]
    operands += _box_operands(tensor, position)
    name, tail = f"cp.async.bulk.tensor.{len(position)}d.{_TO_SHARED}", ""
    if multicast is not None:
        name, tail = f"{name}.multicast::cluster", f", ${len(operands)}"
        operands.append(word(multicast, "a mask of blocks", uint16))
    is_pair = one_of(cta_group, (1, 2), "`cta_group`") == 2
    text = f"{name}{'.cta_group::2' * is_pair} [$0], [$2, {names(3, len(position))}], [$1]{tail};"
    run(text, operands, "tcgen05" if is_pair else "tma")


def tma_store(tensor: TensorMap, position: Sequence[Any], source: Any, adds: bool = False) -> None:
    """Starts to copy or add one box, as part of the thread's next bulk group."""
    operands = [address_in("shared", source, "the source"), *_box_operands(tensor, position)]
    kind, how = ("cp.reduce", ".add") if adds else ("cp", "")
    name = f"{kind}.async.bulk.tensor.{len(position)}d.global.shared::cta{how}.bulk_group"
    run(f"{name} [$1, {names(2, len(position))}], [$0];", operands, "tma")


def bulk_load(target: Any, source: Any, size_bytes: Any, barrier: Any) -> None:
    """Starts a copy of plain bytes. The size and both addresses are multiples of 16."""
    places = address_in("shared", target, "the target"), address_in("global", source, "the source")
    operands = [*places, word(size_bytes, "a number of bytes"), barrier_address(barrier)]
    run(f"cp.async.bulk.{_TO_SHARED} [$0], [$1], $2, [$3];", operands, "tma")


def bulk_store(target: Any, source: Any, size_bytes: Any) -> None:
    """As `bulk_load`, to global memory and as part of the thread's next bulk group."""
    places = address_in("global", target, "the target"), address_in("shared", source, "the source")
    operands = [*places, word(size_bytes, "a number of bytes")]
    run("cp.async.bulk.global.shared::cta.bulk_group [$0], [$1], $2;", operands, "tma")


def bulk_commit() -> None:
    run("cp.async.bulk.commit_group;", (), "tma")


def bulk_wait(pending: int = 0, read: bool = False) -> None:
    """Waits until at most `pending` groups have yet to finish, or with `read` to read."""
    count = static_int(pending, "the number of groups", 0)
    run(f"cp.async.bulk.wait_group{'.read' * bool(read)} {count};", (), "tma")
