"""Refuses work of a whole range that depends on which thread does it."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.diagnostics import KernelError, place
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import is_scalar, space_of

from ...analysis.buffers import label_of, root_of
from ...analysis.collisions import Collisions
from ...analysis.effects import Access, is_collective
from ...analysis.exchanges import is_ordered_by_hand
from ...analysis.slices import backward_slice
from ...analysis.structure import (
    Op,
    attribute,
    definer,
    enclosing,
    is_defined_in,
    threads_of,
    walk,
)
from ...analysis.tables import Tables
from ...analysis.uniformity import Uniformity, warps_of
from ...base import KernelPass


class CheckUniformity(KernelPass):
    """Checks that threads agree on all that they do together. It needs roles, and changes nothing.

    All threads of a range must reach each collective op, with the same operands. Threads that
    update one element with their own values would lose all but one.

    Before:

        tile.kernel @k(%n: i32) threads(128) grid(1) {
          %t = tile.thread_id
          %some = arith.cmpi slt, %t, %n : i32
          scf.if %some { tile.sync }
        }

    After:

        error: ... needs all of threads 0 to 127 to run it together, but only some may reach it
    """

    name = "tile-check-uniformity"

    def apply(self, kernel: tile.KernelOp) -> None:
        uniformity = Uniformity(kernel)
        for op in walk(kernel):
            if is_collective(op):
                _check_reached(op, uniformity)
            if is_collective(op) or isinstance(op, tile.SplatOp):
                _check_operands(op, uniformity)
            is_store = isinstance(op, tile.StoreOp) and space_of(op.buffer) != "local"
            if is_store and not enclosing(op, tile.ParallelOp):
                _check_store(op, uniformity)


def _rule(op: Op) -> str:
    return f"this operation needs all of {threads_of(op)} to run it together"


def _check_reached(op: Op, uniformity: Uniformity) -> None:
    if enclosing(op, tile.ParallelOp | tile.ReduceOp):
        raise KernelError(op.location, f"{_rule(op)}, so it cannot stand inside a parallel loop")
    if (control := uniformity.divergent_control(op, threads_of(op))) is not None:
        raise KernelError(
            op.location,
            f"{_rule(op)}, but only some may reach it",
            [f"the condition or loop bound at {place(control)} can differ between threads"],
            "branch on one range of thread ids, or on a value that the whole block shares",
        )


def _check_operands(op: Op, uniformity: Uniformity) -> None:
    for operand in op.operands:
        is_window = isinstance(definer(operand), tile.SliceOp) and space_of(operand) != "local"
        if (is_window or is_scalar(operand)) and uniformity.varies(operand, threads_of(op)):
            what = "the position of its slice" if is_window else "a value that it takes"
            raise KernelError(
                op.location,
                f"{_rule(op)}, but {what} can differ between threads",
                help="index the elements in a `T.serial` loop instead",
            )


def _check_store(store: tile.StoreOp, uniformity: Uniformity) -> None:
    threads, root = threads_of(store), root_of(store.buffer)
    control = uniformity.divergent_control(store, threads)
    brings_own = uniformity.varies(store.value, threads)
    contribution = attribute(store, "contribution")
    if threads.count == 1 or not (
        brings_own or contribution == "counted" or (contribution and control)
    ):
        return
    region = store if control is None else control
    tables = Tables(threads, lambda value: _is_fixed(value, region, uniformity), region)
    collisions = Collisions(tables, region)
    if contribution:
        collides = collisions.may_meet([store], [store])
    elif collisions.witness([store], [store]) is None:
        # Data may pick one thread to store to a fragment, but seldom one to update it.
        is_common = not any(uniformity.varies(index, threads) for index in store.indices)
        collides = (
            space_of(root) == "fragment" and is_common and collisions.may_meet([store], [store])
        )
        collides = collides and _reads_its_element(store, collisions)
    else:
        warps = tables.axes[0] // WARP_THREADS
        collides = (space_of(root) == "fragment" or _reads_its_element(store, collisions)) and (
            collisions.witness([store], [store], warps) is not None
            or any(uniformity.varies(store.value, warp) for warp in warps_of(threads))
        )
    if collides and not is_ordered_by_hand(region):
        raise KernelError(
            store.location,
            f"several threads write their own values to one element of `{label_of(root)}`, "
            "and only one would take effect",
            help="do this in a `T.Parallel` loop, or with an atomic, or in a local buffer",
        )


def _is_fixed(value: ir.Value, region: Op, uniformity: Uniformity) -> bool:
    is_outer = is_scalar(value) and not is_defined_in(value, region)
    return is_outer and not uniformity.varies(value, threads_of(region))


def _reads_its_element(store: tile.StoreOp, collisions: Collisions) -> bool:
    loads = backward_slice([store.value]).of_kind(tile.LoadOp)
    found = [Access(op, op.buffer, False) for op in loads]
    return collisions.sites([Access(store, store.buffer, True), *found])[0].is_update
