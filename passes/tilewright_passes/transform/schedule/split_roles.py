"""Warp specialisation: splits a kernel into the author's threads, a producer and an MMA warp."""

from __future__ import annotations

from collections.abc import Container

from mlir import ir
from mlir.dialects import arith, nvvm

from tilewright_ir import tile
from tilewright_ir.attributes import BLOCKS_PER_SM, ROLE
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import space_of

from ...analysis.channels import MMA, PRODUCER
from ...analysis.effects import accesses_by_root, own_effects, ptx_of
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
    blocks,
    body,
    holders_of,
    identity,
    ops,
    origin,
    preceding,
    users,
    walk,
)
from ...base import KernelPass
from ...edit import after, at_end, at_start, before, drop, in_role, move_to_end, set_attribute, when
from .channels import OpenRing, await_mmas, in_role_of, open_ring

Rings = dict[ir.Value, OpenRing]
Buffers = Container[ir.Value]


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
        moved = moved_ops(kernel)
        mmas = [op for op in moved if isinstance(op, tile.TensorMmaOp)]
        multiplied = dict.fromkeys(ring for op in mmas for ring in fetched_operands(op))
        unused = multiplied.keys() - thread_uses(kernel).keys() if mmas else set()
        for ring in multiplied:
            _release_by_mma(ring, alone=ring in unused)
        paired = any(op.pair for op in mmas)
        fetched = dict.fromkeys(op.ring for op in walk(kernel, tile.FetchOp))
        rings = {ring: open_ring(ring, paired and ring in multiplied) for ring in fetched}
        authors = _split(kernel, moved, rings, multiplied, paired) if moved else kernel
        _open_fetches(authors, rings, rings.keys() - unused)


def _release_by_mma(ring: ir.Value, alone: bool) -> None:
    """The tensor cores release once all earlier MMAs are done, so they ask as soon as they can."""
    for release in users(ring, tile.ReleaseOp):
        with after(
            next((op for op in preceding(release) if ring in accesses_by_root(op)), release)
        ):
            in_role_of(MMA, tile.ReleaseOp(ring))
        if alone:
            release.erase()


def _split(
    kernel: tile.KernelOp, moved: list[Op], rings: Rings, multiplied: Buffers, paired: bool
) -> Op:
    """Appends the helper warps, and returns the role of the author's threads."""
    plan, authors = _plan(kernel, moved), _enclose(kernel)
    set_attribute(kernel, "threads", plan.helpers.last)
    with at_end(kernel), in_role(plan.helpers.first, plan.helpers.last) as helpers:
        in_role_of(PRODUCER, helpers.owner)
        if plan.helper_registers is not None:
            tile.set_registers(plan.helper_registers)
            with at_start(authors):
                tile.set_registers(plan.registers, increase=True)
        _finish_producer(_copy(authors, plan.producer, PRODUCER, rings, ()), rings)
        if plan.mma is not None:
            _finish_mma(kernel, _copy(authors, plan.mma, MMA, rings, multiplied), paired)
    for op in reversed(walk(authors)):
        if ROLE in op.attributes and not isinstance(op, tile.FetchOp):
            drop(op)
    return authors


def _plan(kernel: tile.KernelOp, moved: list[Op]) -> Resources:
    sharers = max(blocks_per_sm(kernel, placed_pool(kernel)), 1)
    set_attribute(kernel, BLOCKS_PER_SM, sharers)
    plan = plan_resources(kernel, moved, peak_registers(kernel), sharers)
    remark(kernel, "roles", f"{plan.producer} only copy")
    if plan.mma is not None:
        remark(kernel, "roles", f"{plan.mma} issue the products")
    kept = plan.helper_registers
    reason = "" if kept is None else f", as the producer keeps {kept}"
    count = f"{sharers} blocks" if sharers > 1 else "one block"
    text = f"with {count} on an SM, each thread can have {plan.registers} registers{reason}"
    remark(kernel, "registers", text)
    return plan


def _enclose(kernel: tile.KernelOp) -> Op:
    """Puts all into a role, but for what the whole block shares."""
    statements = ops(body(kernel))
    with at_end(kernel), in_role(0, kernel.threads.value) as block:
        move_to_end(statements, block)
    for op in walk(block.owner, tile.AllocOp | tile.AllocBarriersOp | tile.ChannelOp):
        if space_of(op.result) != "local" and attribute(op, "scope") != "turns":
            op.move_before(block.owner)
    return block.owner


def _copy(authors: Op, threads: Threads, name: str, rings: Rings, awaited: Buffers) -> Op:
    """Emits a role with the ops that have its name, the fetches it awaits, and what these need."""
    role = authors.clone()
    set_attribute(role, "first", threads.first)
    set_attribute(role, "last", threads.last)
    inner = walk(role)
    own = [op for op in inner if attribute(op, ROLE) == name]
    kept = own + [op for op in inner if isinstance(op, tile.FetchOp) and op.ring in awaited]
    assembly = (op for op in inner if isinstance(op, nvvm.GriddepcontrolOp) or ptx_of(op))
    launches = holders_of([op for op in assembly if Effect.LAUNCH in own_effects(op)])
    _prune(role, backward_slice(inputs_of(*own), kept), set(map(identity, kept)), launches)
    for op in (op for op in own if not isinstance(op, tile.FetchOp)):
        del op.attributes[ROLE]
    _open_fetches(in_role_of(name, role), rings, awaited)
    return role


def _prune(outer: Op, needed: Slice, kept: set[int], launches: set[int]) -> None:
    """A wait for the kernel before this one stays, whichever threads it was meant for.

    So does a trigger that all threads reach, lest these warps hold up the next kernel.
    """
    for block in blocks(outer):
        for op in reversed(ops(block)[:-1]):
            if identity(op) in kept or isinstance(op, nvvm.GriddepcontrolOp):
                continue
            if op in needed:
                _prune(op, needed, kept, launches)
                continue
            if identity(op) in launches:
                with before(op):
                    nvvm.griddepcontrol(nvvm.GridDepActionKind.wait)
            drop(op)


def _open_fetches(role: Op, rings: Rings, awaited: Buffers) -> None:
    """Replaces each by the halves of it that fall to this role."""
    for fetch in walk(role, tile.FetchOp):
        starts = attribute(fetch, ROLE) == attribute(role, ROLE)
        rings[fetch.ring].expand(fetch, starts, waits=fetch.ring in awaited)


def _finish_producer(role: Op, rings: Rings) -> None:
    """The block must outlive its partner's last arrival on the barriers here."""
    with at_end(role):
        for ring in rings.values():
            if attribute(origin(ring.channel), "scope") == "cluster":
                tile.drain(ring.channel)


def _finish_mma(kernel: tile.KernelOp, role: Op, paired: bool) -> None:
    """No arrival may still be on its way when the block's memory goes."""
    for op in walk(role, tile.CommitOp | tile.ReleaseOp):
        set_attribute(op, "by", "mma")
    with at_end(role):
        await_mmas(kernel, "products")
    if paired:
        statements = ops(body(role))[:-1]
        with at_start(role):
            leads = arith.cmpi(arith.CmpIPredicate.eq, tile.cluster_rank(), constant(0))
            with when(leads) as block:
                move_to_end(statements, block)
