"""cp.async. The bytes move at once; the checker holds them in flight until they are awaited."""

from __future__ import annotations

import numpy as np

from tilewright.sim.check.clocks import Plane
from tilewright.sim.check.events import Actor, Completion, Unit
from tilewright.sim.isa.control import by_operand
from tilewright.sim.isa.decoder import Decoder, rule
from tilewright.sim.isa.groups import Groups
from tilewright.sim.isa.mbarrier import barriers
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Register, Undefined
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.syntax import Name
from tilewright.sim.ptx.types import Array

_Data = tuple[Array, Undefined | None]


def _groups(block: Block) -> Groups[Completion]:
    return Groups()


@rule("cp.async.ca", "cp.async.cg")
def _copy(d: Decoder) -> Step:
    d.cache_hints()
    target, source, size = d.pointer(d.space()), d.pointer(d.space()), d.literal()
    if size not in (4, 8, 16):
        raise d.malformed("the size must be 4, 8 or 16")
    last = d.lookup(d.terms[0].text) if d.terms and isinstance(d.terms[0], Name) else None
    is_flag = isinstance(last, Register) and last.size_bytes == 1
    limit = d.source("pred" if is_flag else "u32") if d.terms else None

    def read(block: Block, actor: Actor, part: Threads, count: int) -> _Data:
        if count > size:
            block.halt("invalid-operand", f"a copy of {size} bytes is told to read {count}", part)
        rows = access.Rows(source.space, source.each(block, part), count, part.column, size)
        return access.load(block, actor, rows)

    def read_in_part(block: Block, actor: Actor, counts: list[tuple[int, Threads]]) -> _Data:
        """Zeros follow what each thread reads."""
        data, undefined = np.zeros((len(actor.threads.index), size), np.uint8), None
        for count, part in counts:
            if count:
                chosen = part.mask[actor.threads.select]
                data[chosen, :count], found = read(block, actor, part, count)
                if found is not None:
                    undefined = undefined or Undefined(np.zeros(data.shape, np.bool_), found.origin)
                    undefined.bytes[chosen, :count] = found.bytes
        return data, undefined

    def step(block: Block, threads: Threads) -> None:
        completion = Completion("cp.async.wait_group", Plane.CP_ASYNC_DONE)
        actor, counts = block.actor(threads, Unit.CP_ASYNC, completion), [(size, threads)]
        if limit is not None:
            parts = by_operand(block, threads, limit)
            counts = [(size * (not value) if is_flag else value, part) for value, part in parts]
        if counts == [(size, threads)]:
            data, undefined = read(block, actor, threads, size)
        else:
            data, undefined = read_in_part(block, actor, counts)
        rows = access.Rows.per_thread(target.space, target.each(block, threads), size, threads)
        access.store(block, actor, rows, data, undefined)
        block.state(_groups).add(threads, completion)

    return step


@rule("cp.async.commit_group")
def _commit(d: Decoder) -> Step:
    return lambda block, threads: block.state(_groups).commit(threads)


@rule("cp.async.wait_group", "cp.async.wait_all")
def _wait(d: Decoder) -> Step:
    commits = d.name.endswith("all")
    allowed = 0 if commits else d.count()

    def step(block: Block, threads: Threads) -> None:
        groups, now = block.state(_groups), block.machine.tick()
        if commits:
            groups.commit(threads)
        for bits, completion in groups.wait(threads, allowed):
            completion.wait(block.subset(bits), now)

    return step


@rule("cp.async.mbarrier.arrive")
def _arrive(d: Decoder) -> Step:
    d.ignore("b64")
    counts, pointer = d.flag("noinc"), d.pointer(d.space())

    def step(block: Block, threads: Threads) -> None:
        for barrier, part in barriers(block, threads, pointer):
            clock = block.clocks.completed(part, Plane.CP_ASYNC_DONE, block.machine.now)
            barrier.arrive(block, part, len(part.index) if counts else 0, clock)

    return step
