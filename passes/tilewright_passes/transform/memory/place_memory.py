"""Gives each shared buffer and barrier its bytes."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright_ir import tile
from tilewright_ir.diagnostics import KernelError, place, remark
from tilewright_ir.targets import MBARRIER_BYTES, TARGETS
from tilewright_ir.types import element_of, shape_of, space_of

from ...analysis.buffers import is_ring, label_of, shared_layout
from ...analysis.pool import plan_pool
from ...analysis.structure import attribute, origin, target_of, walk
from ...base import KernelPass
from ...edit import set_attribute

SHARED_BYTES = "tile.shared_bytes"


@dataclass(frozen=True)
class PlaceMemory(KernelPass):
    """Sets `offset` on shared buffers and barriers, and `tile.shared_bytes` on the kernel.

    Buffers that are never live together share bytes if that makes the kernel fit, or fits more
    blocks on an SM. A second run only appends the barriers that are new.
    """

    name = "tile-place-memory"

    def apply(self, kernel: tile.KernelOp) -> None:
        end = attribute(kernel, SHARED_BYTES)
        if end is None:
            pool = plan_pool(kernel)
            check_room(kernel, pool.size_bytes)
            for buffer, offset in pool.offsets.items():
                set_attribute(origin(buffer), "offset", offset)
            end = pool.buffer_bytes
            total = sum(shared_layout(buffer).size_bytes for buffer in pool.offsets)
            if total > end:
                remark(kernel, "memory", f"buffers of {total} bytes in all take turns in {end}")
        for op in walk(kernel, tile.AllocBarriersOp):
            if op.offset is None:
                set_attribute(op, "offset", end)
                end += len(op.arrivals) * MBARRIER_BYTES
        check_room(kernel, end)
        set_attribute(kernel, SHARED_BYTES, end)


class OutOfSharedMemory(KernelError):
    excess_bytes: int


def check_room(kernel: tile.KernelOp, needed_bytes: int) -> None:
    target = target_of(kernel)
    if needed_bytes <= target.shared_bytes:
        return
    allocs = (op.result for op in walk(kernel, tile.AllocOp))
    shared = [buffer for buffer in allocs if space_of(buffer) == "shared"]
    buffers = sorted(shared, key=lambda buffer: -shared_layout(buffer).size_bytes)
    notes = []
    for buffer in buffers:
        shape = [str(size) for size in shape_of(buffer)]
        stages = f"{shape.pop(0)} stages of " if is_ring(buffer) else ""
        notes.append(
            f"`{label_of(buffer)}` takes {shared_layout(buffer).size_bytes} bytes: "
            f"{stages}{'x'.join(shape)} {element_of(buffer)}, from {place(origin(buffer))}"
        )
    limit = f"{target.name} has {target.shared_bytes} for a block"
    if target.shared_bytes < TARGETS[target.name].shared_bytes:
        limit = f"a block on this card can have {target.shared_bytes}"
    error = OutOfSharedMemory(
        origin(buffers[0]).location if buffers else kernel.location,
        f"this kernel needs {needed_bytes} bytes of shared memory, but {limit}",
        notes,
        "use smaller tiles",
    )
    error.excess_bytes = needed_bytes - target.shared_bytes
    raise error
