"""Sends accumulators to global memory with `stmatrix` and TMA."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import MAY_ALIAS
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.shared_layout import SWIZZLE_SPANS_BYTES, SharedLayout
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import (
    buffer_type,
    element_bytes,
    element_of,
    layout_of,
    shape_of,
)

from ...analysis.affine import Bounds
from ...analysis.buffers import label_of, window_of
from ...analysis.by_hand import asynchronous_use
from ...analysis.dependences import may_precede
from ...analysis.effects import ELEMENT_OPS, accesses
from ...analysis.mma import ACCUMULATOR_LANES, WARP_ROWS
from ...analysis.pool import has_room
from ...analysis.signals import Signals
from ...analysis.structure import (
    Op,
    Threads,
    ancestors,
    attribute,
    body,
    enclosing,
    identity,
    in_authors_loop,
    is_disabled,
    is_within,
    statement_in,
    target_of,
    threads_of,
)
from ...analysis.tma import broken_global_rules
from ...analysis.work import cost_of, share_of_time
from ...base import KernelPass
from ...edit import after, at_start, before, rebuilt, scratch
from ...records import record

_SLOTS = (2, 1)


@record
class _Kind:
    """Writes of one kind share a buffer, since each warp uses its part in order."""

    threads: Threads
    element: ir.Type
    warp_columns: int


class StageWrites(KernelPass):
    """Gives a staging buffer to each write of an accumulator's layout to global memory.

    In that layout a thread has only two neighbouring elements, which makes poor stores. Staged, a
    warp works alone and does not wait for its stores. It takes the largest buffer that costs no
    block its place on an SM. A later tile operation on the same tensor waits for the stores, and
    one that a release may publish is awaited at once. Any other access keeps the write as it is.

    Before:

        #mma = #tile.layout<registers = [2: d1*1, 2: d0*8, 8: d1*8],
                            threads = [4: d1*2, 8: d0*1, 4: d0*16]>
        tile.kernel @k(%y: !tile.global<64x64xf16> {tile.aligned}) threads(128) grid(1) {
          %d = tile.undef : tensor<64x64xf16, #mma>
          tile.write %d to %y : tensor<64x64xf16, #mma>, !tile.global<64x64xf16>
        }

    After:

        %staging = tile.alloc ... : !tile.shared<4x2x16x64xf16>
        tile.write %d to %y through(%staging
    """

    name = "tile-stage-writes"

    def apply(self, kernel: tile.KernelOp) -> None:
        if not target_of(kernel).has_tma or is_disabled(kernel, "tma"):
            return
        by_root: dict[ir.Value, list[Op]] = {}
        for access in accesses(kernel, "global"):
            by_root.setdefault(access.root, []).append(access.op)
        bounds = Bounds()
        kinds: dict[_Kind, list[tuple[Op, list[Op]]]] = {}
        for tensor, uses in by_root.items():
            suited = [(op, kind) for op in uses if (kind := _kind_of(op)) is not None]
            if not suited:
                continue
            uses = [op for op in uses if not all(_excludes(op, write) for write, _ in suited)]
            reasons = (_why_direct(write, bounds) for write, _ in suited)
            obstacle = _why_none_can(kernel, tensor)
            reason = obstacle or _why_not_together(uses) or next(filter(None, reasons), None)
            for write, kind in suited:
                if reason:
                    _decline(write, reason)
                else:
                    kinds.setdefault(kind, []).append((write, [op for op in uses if op != write]))
        for kind, writes in kinds.items():
            _stage(kernel, kind, writes)


def _decline(write: Op, reason: str) -> None:
    way_out = "write each aligned output from one place, and leave some shared memory free"
    text, cost = f"threads store this tile, because {reason}", share_of_time(cost_of(write), write)
    remark(write, "copy", text, taken=False, help=way_out, cost=cost)


def _kind_of(write: Op) -> _Kind | None:
    """None unless each warp holds whole groups of rows, with its lanes as in an accumulator."""
    if not isinstance(write, tile.WriteOp) or write.staging is not None:
        return None
    layout, shape = layout_of(write.value), shape_of(write.value)
    if len(shape) != 2 or layout.threads * layout.registers != shape[0] * shape[1]:
        return None
    if layout.thread_digits[:2] != ACCUMULATOR_LANES or attribute(write, "via") == "threads":
        return None
    warp = layout.thread_offsets(2)[:WARP_THREADS, None] + layout.register_offsets(2)
    rows, columns = set(warp[..., 0].flat), int(warp[..., 1].max()) + 1
    if len(rows) * columns != WARP_THREADS * layout.registers or not rows >= set(range(WARP_ROWS)):
        return None
    return _Kind(threads_of(write), element_of(write.value), columns)


def _why_none_can(kernel: tile.KernelOp, tensor: ir.Value) -> str | None:
    if (op := asynchronous_use(tensor)) is not None:
        return f"the tensor is also accessed by hand at {place(op)}"
    return "the arguments may overlap" if MAY_ALIAS in kernel.attributes else None


def _excludes(first: Op, second: Op) -> bool:
    """Whether they stand on the two sides of a branch that a block takes once."""
    common = next((op for op in ancestors(first) if is_within(second, op)), None)
    if not isinstance(common, scf.IfOp) or in_authors_loop(common):
        return False
    return len({statement_in(body(common), op) is None for op in (first, second)}) == 2


def _why_not_together(uses: list[Op]) -> str | None:
    """Staged writes to one tensor are of one kind, and its other accesses can wait for them."""
    if all(isinstance(op, tile.WriteOp) and op.accumulate for op in uses):
        return None
    staged = [op for op in uses if _kind_of(op) is not None]
    if len(set(map(_kind_of, staged))) == 1 and not any(op.accumulate for op in staged):
        threads = threads_of(staged[0])
        if all(op is not None and threads_of(op) == threads for op in _unstaged(uses)):
            return None
    return "another statement may need the tensor before TMA has written it"


def _unstaged(uses: list[Op]) -> list[Op | None]:
    """For each access that cannot be staged, the statement of all threads that makes it, if any."""
    return [_tile_statement(op) for op in uses if _kind_of(op) is None]


def _tile_statement(access: Op) -> Op | None:
    if isinstance(access, tile.ReadOp | tile.WriteOp):
        return access
    return enclosing(access, tile.ParallelOp) if isinstance(access, ELEMENT_OPS) else None


def _why_direct(write: Op, bounds: Bounds) -> str | None:
    far, element, threads = window_of(write.target), element_of(write.value), threads_of(write)
    if not threads.in_units_of(WARP_THREADS):
        return f"{threads} are not whole warps"
    if broken := broken_global_rules(far, bounds, stores=True):
        return broken[0]
    widths = (16, 32) if isinstance(element, ir.FloatType) else (32,)
    if write.accumulate and element.width not in widths:
        return f"TMA does not add {element} here"
    return None


def _stage(kernel: tile.KernelOp, kind: _Kind, writes: list[tuple[Op, list[Op]]]) -> None:
    """Each write comes with the other accesses to its tensor."""
    first = writes[0][0]
    later = {
        identity(statement): statement
        for write, others in writes
        for statement in _unstaged(others)
        if statement is not None and may_precede(write, statement)
    }
    rivals = [any(map(_kind_of, others)) for _, others in writes]
    size = element_bytes(first.value)
    spans = [span for span in SWIZZLE_SPANS_BYTES if kind.warp_columns * size % span == 0]
    for span, slots in ((span, slots) for span in spans for slots in _SLOTS):
        shape = (kind.threads.count // WARP_THREADS, slots, WARP_ROWS, span // size)
        if not has_room(kernel, SharedLayout(shape, size, span), [op for op, _ in writes]):
            continue
        with at_start(kernel), first.location:
            label = f"{label_of(first.target)} staging"
            staging = scratch(buffer_type("shared", shape, kind.element), label, span)
        staged = [rebuilt(op, [op.value, op.target, staging], []) for op, _ in writes]
        signals = Signals(kernel)
        for statement in later.values():
            with before(statement):
                tile.store_wait(0)
        for new, (old, _), has_rival in zip(staged, writes, rivals, strict=True):
            old.erase()
            remark(new, "copy", f"each warp stages {WARP_ROWS} x {span // size} pieces for TMA")
            if not new.accumulate and (has_rival or in_authors_loop(new)):
                # TMA stores are unordered, and an earlier one may have the same elements.
                with before(new):
                    tile.store_wait(0)
            if signals.release_after(new) is not None:
                with after(new):
                    tile.store_wait(0)
        return
    for write, _ in writes:
        _decline(write, "no staging buffer suits its rows and the free shared memory")
