"""Refuses work of a whole range that depends on which thread does it."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.diagnostics import KernelError, place
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import is_scalar, space_of

from ..analysis.buffers import label_of, root_of
from ..analysis.collisions import Collisions
from ..analysis.effects import Access, accesses, is_collective, is_effect_free, orders_memory
from ..analysis.expressions import sources
from ..analysis.fragments import is_reducer, is_used_by_element
from ..analysis.slices import backward_slice
from ..analysis.structure import (
    Op,
    body,
    definer,
    enclosing,
    is_defined_in,
    is_within,
    origin,
    threads_of,
    walk,
)
from ..analysis.tables import Tables
from ..analysis.uniformity import Uniformity, warps_of
from ..base import KernelPass


@dataclass(frozen=True)
class CheckUniformity(KernelPass):
    """Checks that threads agree on all that they do together. It needs roles, and changes nothing.

    All threads of a range must reach each collective op, with the same operands. No iteration of a
    parallel loop may depend on which thread runs it, unless its layout says which. Threads that are
    certain to update one element with their own values would lose all but one.
    """

    name = "tile-check-uniformity"

    def apply(self, kernel: tile.KernelOp) -> None:
        uniformity = Uniformity(kernel)
        by_root: dict[ir.Value, list[Access]] = {}
        for access in accesses(kernel):
            by_root.setdefault(access.root, []).append(access)
        for op in walk(kernel):
            if is_collective(op):
                _check_reached(op, uniformity)
            if is_collective(op) or isinstance(op, tile.SplatOp):
                _check_operands(op, uniformity)
            if isinstance(op, tile.ParallelOp) and op.layout is None and threads_of(op).count > 1:
                _check_captured(op, by_root, uniformity)
                _check_locals(op, by_root)
        for root, found in by_root.items():
            is_own = space_of(root) == "fragment" and is_used_by_element(found)
            if space_of(root) != "local" and not is_own:
                for access in found:
                    if isinstance(access.op, tile.StoreOp) and not enclosing(
                        access.op, tile.ParallelOp
                    ):
                        _check_store(access.op, uniformity)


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


def _check_captured(
    loop: tile.ParallelOp, by_root: dict[ir.Value, list[Access]], uniformity: Uniformity
) -> None:
    threads = threads_of(loop)
    own: dict[ir.Value, Op] = {}
    """The values that differ by thread, and where that starts."""

    def cause(value: ir.Value) -> Op | None:
        if value in own or is_defined_in(value, loop) or not uniformity.varies(value, threads):
            return own.get(value)
        if space_of(value) != "local":
            return origin(value)
        # A buffer that parallel loops write is their scratch, or a thread's partial result.
        stores = [access.op for access in by_root.get(root_of(value), ()) if access.writes]
        return None if any(enclosing(op, tile.ParallelOp) for op in stores) else stores[-1]

    for op in walk(loop)[1:]:
        causes = (found for found in map(cause, op.operands) if found is not None)
        source = op if isinstance(op, tile.ThreadIdOp) else next(causes, None)
        if source is None:
            continue
        if op.regions or not op.results or not is_effect_free(op):
            raise KernelError(
                op.location,
                f"{threads} share out this work, but it uses a value that differs between them",
                [f"the value comes from {place(source)}"],
                "a `T.serial` loop over the elements gives each thread all of the work",
            )
        own.update((result, source) for result in op.results if uniformity.varies(result, threads))


def _check_locals(loop: tile.ParallelOp, by_root: dict[ir.Value, list[Access]]) -> None:
    """What a parallel loop leaves in a local buffer depends on the iterations that a thread got."""
    inside = accesses(loop)
    stores = [a for a in inside if a.writes and not is_defined_in(a.root, loop)]
    serves_others = any(
        space_of(a.buffer) == "fragment" or (a.writes and space_of(a.buffer) != "local")
        for a in inside
    ) or any(not op.regions and orders_memory(op) for op in walk(loop))
    for store in (access for access in stores if space_of(access.buffer) == "local"):
        if all(a.writes or is_within(a.op, loop) for a in by_root[store.root]):
            continue
        positions = sources(
            store.op.indices, loop, lambda value: isinstance(value.owner, tile.LoadOp)
        )
        if not serves_others or any(value in positions for value in body(loop).arguments):
            raise KernelError(
                store.op.location,
                f"each thread has its own `{label_of(store.root)}`, "
                "but runs only some iterations of a parallel loop",
                help="use `T.serial` to fill it in every thread, or a fragment to share it out",
            )


def _check_store(store: tile.StoreOp, uniformity: Uniformity) -> None:
    threads, root = threads_of(store), root_of(store.buffer)
    control = uniformity.divergent_control(store, threads)
    brings_own = uniformity.varies(store.value, threads)
    if threads.count == 1 or not (brings_own or (is_reducer(root) and control)):
        return
    region = store if control is None else control
    tables = Tables(threads, lambda value: _is_fixed(value, region, uniformity), region)
    collisions = Collisions(tables, region)
    if is_reducer(root):
        collides = collisions.may_meet([store], [store])
    elif collisions.witness([store], [store]) is None:
        return
    else:
        warps = tables.axes[0] // WARP_THREADS
        collides = (space_of(root) == "fragment" or _reads_its_element(store, collisions)) and (
            collisions.witness([store], [store], warps) is not None
            or any(uniformity.varies(store.value, warp) for warp in warps_of(threads))
        )
    if collides:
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
