"""Which named barriers a kernel uses by id, and which that leaves for its ranges of threads."""

from __future__ import annotations

import re
from collections.abc import Iterator

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.targets import NAMED_BARRIERS, WARP_THREADS

from .affine import Bounds
from .instructions import summarise
from .structure import Op, Threads, threads_of, walk

_ALL = range(NAMED_BARRIERS)


def whole_block(kernel: tile.KernelOp) -> Threads:
    return Threads(0, kernel.threads.value)


def range_syncs(kernel: tile.KernelOp) -> list[Op]:
    """The ops at which all threads of a range meet, other than those of one warp."""

    def meets(op: Op) -> bool:
        if isinstance(op, tile.TensorFreeOp):
            return not op.pair
        threads = threads_of(op)
        in_warp = threads.first // WARP_THREADS == (threads.last - 1) // WARP_THREADS
        return op.id is None and (not in_warp or threads == whole_block(kernel))

    return list(filter(meets, walk(kernel, tile.SyncOp | tile.TensorFreeOp)))


def barrier_ids(kernel: tile.KernelOp) -> dict[Threads, int]:
    """An id for each range that meets, as far as they last. None is one that an op may name.

    The block has 0 if it can. Low ids come first: a block takes all up to its highest, and an SM
    has only two for each block that it could hold.
    """
    taken, block = set(explicit_ids(kernel)), whole_block(kernel)
    ids = {} if 0 in taken else {block: 0}
    free = [number for number in _ALL[1:] if number not in taken]
    ranges = dict.fromkeys(map(threads_of, range_syncs(kernel)))
    return ids | dict(zip((each for each in ranges if each not in ids), free, strict=False))


def free_ids(kernel: tile.KernelOp, count: int) -> range | None:
    """The first run of that many ids that no op names, if there is one."""
    taken = set(explicit_ids(kernel))
    runs = (_ALL[first : first + count] for first in range(1, NAMED_BARRIERS - count + 1))
    return next((run for run in runs if taken.isdisjoint(run)), None)


def explicit_ids(kernel: tile.KernelOp) -> Iterator[int]:
    bounds = Bounds()

    def possible(value: ir.Value) -> list[int]:
        form = bounds.form(value)
        least, most = bounds.minimum(form), bounds.maximum(form)
        return [number for number in _ALL if least <= number <= most]

    for op in walk(kernel, tile.SyncOp):
        if op.id is not None:
            yield from possible(op.id)
    for op in walk(kernel, tile.PtxOp):
        operands = {f"${n}": value for n, value in enumerate(op.operands, len(op.results))}
        for text in summarise(op.text.value).barrier_ids:
            if re.fullmatch(r"0|[1-9]\d?", text):
                yield int(text)
            else:
                yield from possible(operands[text]) if text in operands else _ALL
