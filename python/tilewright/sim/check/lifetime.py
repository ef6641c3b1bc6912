"""A block's shared memory exists only while the block runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilewright.sim.check.clocks import Clock, Plane
from tilewright.sim.check.events import Actor, Unit

if TYPE_CHECKING:
    from tilewright.sim.machine.block import Block

_END_WITH_THE_BLOCK = {Unit.THREAD, Unit.CP_ASYNC, Unit.TENSOR_MAP}
_CLOSING_BARRIER = "end the kernel with barrier.cluster, after asynchronous work has been awaited"


def visit(block: Block, actor: Actor, owner: Block) -> None:
    """Notes that `actor` uses the shared memory of `owner`, which must outlive the use."""
    if owner is not block:
        _check_running(block, actor, owner)
    elif actor.unit in _END_WITH_THE_BLOCK:
        return
    owner.visitors[actor] = None
    if len(owner.visitors) > owner.visitor_limit:
        known = owner.clocks.release(owner.threads, block.machine.now)
        owner.visitors = {a: None for a in owner.visitors if not _is_over(a, known)}
        owner.visitor_limit += len(owner.visitors)


def _check_running(block: Block, actor: Actor, owner: Block) -> None:
    target = f"the shared memory of block {owner.identity.index}"
    if not owner.live:
        message = f"{target} is used after that block has exited"
        block.report("peer-lifetime", message, actor.threads, help=_CLOSING_BARRIER)
    elif any(
        not view.clock.knows_block(owner.identity.serial)
        for _, view in block.clocks.views(actor.threads.bits)
    ):
        message = f"{target} is used before that block is known to have started"
        help = "begin the kernel with barrier.cluster"
        block.report("peer-lifetime", message, actor.threads, help=help)


def check_exit(block: Block) -> None:
    """Reports the uses of a block's shared memory that may come after its last thread's exit."""
    known = block.clocks.release(block.threads, block.machine.now)
    for actor in block.visitors:
        if _is_over(actor, known):
            continue
        rule, what = "exit-in-flight", "an asynchronous operation"
        if _only_the_arrival_is_left(actor, known):
            rule, what = "exit-before-commit", "the arrival of a tcgen05.commit"
        elif actor.block is not block.identity:
            rule, what = "peer-lifetime", "another block"
        elif ".bulk_group" in actor.op.opcode:
            rule, what = "exit-before-store", "a bulk store"
        help = _CLOSING_BARRIER
        if actor.completion is not None and rule != "peer-lifetime":
            help = f"await it with {actor.completion.awaited_by}"
        message = f"block {block.identity.index} exits while {what} may still use its shared memory"
        block.machine.findings.add(rule, message, [actor.witness("use")], help)


def _only_the_arrival_is_left(actor: Actor, known: Clock) -> bool:
    """Whether it is a commit that was issued, and whose work another has shown to be over."""
    work = actor.pipeline
    return (
        isinstance(work, Actor)
        and _is_over(work, known)
        and not actor.threads.bits & ~actor.issued(known, Plane.REACHED)
    )


def _is_over(actor: Actor, known: Clock) -> bool:
    return not actor.threads.bits & ~actor.finished(known)
