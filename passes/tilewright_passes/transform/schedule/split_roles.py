"""Warp specialisation: splits a kernel into the author's threads, a producer and an MMA warp."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith, nvvm

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import space_of

from ...analysis.channels import MMA, PRODUCER, ROLE
from ...analysis.effects import accesses, own_effects, ptx_of
from ...analysis.fetches import inputs_of
from ...analysis.instructions import Effect
from ...analysis.mma_warp import fetched_operands, thread_uses
from ...analysis.pool import blocks_per_sm, placed_pool
from ...analysis.registers import peak_registers
from ...analysis.resources import Resources, moved_ops, plan_resources
from ...analysis.slices import Slice, backward_slice
from ...analysis.structure import (
    Op,
    Threads,
    attribute,
    block_of,
    blocks,
    body,
    holders_of,
    identity,
    ops,
    origin,
    walk,
)
from ...base import KernelPass
from ...edit import (
    at_end,
    at_start,
    before,
    drop,
    in_role,
    move_to_end,
    set_attribute,
    when,
)
from .channels import OpenRing, commit, in_role_of, new_channel, open_ring

Rings = dict[ir.Value, OpenRing]


@dataclass(frozen=True)
class SplitRoles(KernelPass):
    """Moves the ops that have a `tile.role` to warps of their own, after the author's threads.

    Each role gets the control flow and the scalars that its ops need. A fetch becomes a channel
    from the producer to the roles that use its slot. Registers move to the author's threads where
    those need them. In a pair of blocks, the MMA warp of the even one works for both.

        scf.for {                                   tile.role 0 to 128 { scf.for {
          %a = tile.fetch %ring {fill}                %n = tile.await %a
               {tile.role = "producer"}    ->         tile.gemm %ring[%n], ...
          tile.gemm %a, ...                           tile.release %a } }
          tile.release %ring                        tile.role 128 to 160 { scf.for {
        }                                             %n = tile.acquire %a
                                                      fill; tile.commit %a[%n] } }
    """

    name = "tile-split-roles"

    def apply(self, kernel: tile.KernelOp) -> None:
        fetches = walk(kernel, tile.FetchOp)
        produced = dict.fromkeys(op.ring for op in fetches if ROLE in op.attributes)
        in_place = [op for op in fetches if op.ring not in produced]
        rings = {ring: open_ring(ring) for ring in dict.fromkeys(op.ring for op in in_place)}
        for fetch in in_place:
            with before(fetch):
                rings[fetch.ring].start(fetch)
            _await(fetch, rings)
        if produced:
            _split(kernel, list(produced))


def _split(kernel: tile.KernelOp, produced: list[ir.Value]) -> None:
    moved, sharers = moved_ops(kernel), max(blocks_per_sm(kernel, placed_pool(kernel)), 1)
    plan = plan_resources(kernel, moved, peak_registers(kernel), sharers)
    _explain(kernel, plan, sharers)
    mmas = [op for op in moved if isinstance(op, tile.TensorMmaOp)]
    multiplied = {ring for op in mmas for ring in fetched_operands(op)}
    unused = multiplied - thread_uses(kernel).keys() if mmas else set()
    paired = any(op.pair for op in mmas)
    rings = {ring: open_ring(ring, paired and ring in multiplied) for ring in produced}

    authors = _enclose(kernel)
    set_attribute(kernel, "threads", plan.helpers.last)
    set_attribute(kernel, "tile.blocks_per_sm", sharers)
    with at_end(kernel), in_role(plan.helpers.first, plan.helpers.last) as helpers:
        if plan.helper_registers is not None:
            tile.set_registers(plan.helper_registers)
        _produce(_copy(authors, plan.producer, PRODUCER), rings)
        if plan.mma is not None:
            own = {ring: opened for ring, opened in rings.items() if ring in multiplied}
            _multiply(kernel, _copy(authors, plan.mma, MMA), own, paired)
    in_role_of(PRODUCER, helpers.owner)
    _consume(authors, {ring: opened for ring, opened in rings.items() if ring not in unused}, rings)
    if plan.helper_registers is not None:
        with at_start(authors):
            tile.set_registers(plan.registers, increase=True)


def _explain(kernel: tile.KernelOp, plan: Resources, sharers: int) -> None:
    remark(kernel, "roles", f"{plan.producer} only copy")
    if plan.mma is not None:
        remark(kernel, "roles", f"{plan.mma} issue the products")
    kept = plan.helper_registers
    moved = "" if kept is None else f", as the producer keeps {kept}"
    count = f"{sharers} blocks" if sharers > 1 else "one block"
    text = f"with {count} on an SM, each thread can have {plan.registers} registers{moved}"
    remark(kernel, "registers", text)


def _enclose(kernel: tile.KernelOp) -> Op:
    """Puts all into a role, but for what the whole block shares."""
    statements = ops(body(kernel))
    with at_end(kernel), in_role(0, kernel.threads.value) as block:
        move_to_end(statements, block)
    for op in walk(block.owner, tile.AllocOp | tile.AllocBarriersOp | tile.ChannelOp):
        if space_of(op.result) != "local" and attribute(op, "scope") != "turns":
            op.move_before(block.owner)
    return block.owner


def _copy(authors: Op, threads: Threads, name: str) -> Op:
    role = authors.clone()
    set_attribute(role, "first", threads.first)
    set_attribute(role, "last", threads.last)
    return in_role_of(name, role)


def _uses(op: Op, rings: Rings) -> bool:
    """Whether it takes or gives back a slot of one of the rings."""
    if isinstance(op, tile.FetchOp):
        return op.ring in rings
    return isinstance(op, tile.ReleaseOp) and any(op.ring == r.channel for r in rings.values())


def _keep_own(role: Op, rings: Rings) -> list[Op]:
    """Leaves in a role its ops, those that use `rings`, and what these need. Returns the two."""
    name = attribute(role, ROLE)
    inner = walk(role)[1:]
    own = [op for op in inner if attribute(op, ROLE) == name or _uses(op, rings)]
    # Only the producer looks inside a fetch.
    starts = (op for op in own if name == PRODUCER or not isinstance(op, tile.FetchOp))
    needed = backward_slice(inputs_of(*starts), own)
    assembly = (op for op in inner if isinstance(op, nvvm.GriddepcontrolOp) or ptx_of(op))
    launches = holders_of([op for op in assembly if Effect.LAUNCH in own_effects(op)])
    _prune(role, needed, set(map(identity, own)), launches)
    for op in own:
        if ROLE in op.attributes:
            del op.attributes[ROLE]
    return own


def _prune(outer: Op, needed: Slice, own: set[int], launches: set[int]) -> None:
    """A wait for the kernel before this one stays, whichever threads it was meant for."""
    for block in blocks(outer):
        for op in reversed(ops(block)[:-1]):
            if identity(op) in own:
                continue
            if op in needed:
                _prune(op, needed, own, launches)
                continue
            if identity(op) in launches:
                with before(op):
                    nvvm.griddepcontrol(nvvm.GridDepActionKind.wait)
            drop(op)


def _produce(role: Op, rings: Rings) -> None:
    for op in _keep_own(role, {}):
        if isinstance(op, tile.FetchOp):
            with before(op):
                rings[op.ring].start(op)
            drop(op)
    with at_end(role):
        for ring in rings.values():
            # The block must outlive its partner's last arrival on the barriers here.
            if attribute(origin(ring.channel), "scope") == "cluster":
                tile.drain(ring.channel)


def _await(fetch: tile.FetchOp, rings: Rings) -> None:
    with before(fetch):
        rings[fetch.ring].wait(fetch)
    fetch.erase()


def _consume(role: Op, own: Rings, rings: Rings) -> None:
    for op in reversed([op for op in walk(role) if ROLE in op.attributes or _uses(op, rings)]):
        if not _uses(op, own):
            drop(op)
        elif isinstance(op, tile.FetchOp):
            _await(op, own)


def _multiply(kernel: tile.KernelOp, role: Op, rings: Rings, paired: bool) -> None:
    for op in _keep_own(role, rings):
        if isinstance(op, tile.FetchOp):
            _await(op, rings)
        elif isinstance(op, tile.CommitOp | tile.ReleaseOp):
            set_attribute(op, "by", "mma")
            if _uses(op, rings):
                _hoist(op)
    done = new_channel(kernel, "products")
    with at_end(role):
        # No arrival may still be on its way when the block's memory goes.
        commit(done, tile.acquire(done), "mma")
        tile.await_(done)
    if paired:
        statements = ops(body(role))[:-1]
        with at_start(role):
            leads = arith.cmpi(arith.CmpIPredicate.eq, tile.cluster_rank(), constant(0))
            with when(leads) as block:
                move_to_end(statements, block)


def _hoist(release: Op) -> None:
    """It waits for all earlier MMAs, so it goes right after the last that reads its ring."""
    statements, ring = ops(block_of(release)), origin(release.ring).payload
    for op in reversed(statements[: statements.index(release)]):
        if any(access.root == ring for access in accesses(op, "shared")):
            release.move_after(op)
            return
