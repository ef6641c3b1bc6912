"""Builds tensor maps on the device."""

from __future__ import annotations

from tilewright.sim.isa.converge import whole_groups
from tilewright.sim.isa.decoder import Decoder, Pointer, rule
from tilewright.sim.limits import WARP_THREADS
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.threads import Threads
from tilewright.sim.tensormap import LAYOUT, MAGIC, MAP_BYTES


def _maps(block: Block, threads: Threads, pointer: Pointer) -> access.Rows:
    return access.Rows.per_thread(pointer.space, pointer.each(block, threads), MAP_BYTES, threads)


@rule("tensormap.replace.tile")
def _replace(d: Decoder) -> Step:
    d.ignore("b1024")
    name, pointer = d.choice(LAYOUT.names or ()), d.pointer(d.space())
    position = [d.count()] if LAYOUT[name].shape else []
    if position and position[0] >= LAYOUT[name].shape[0]:
        raise d.malformed(f"there is no dimension {position[0]}")
    value = d.source(d.type())

    def step(block: Block, threads: Threads) -> None:
        actor, rows = block.actor(threads), _maps(block, threads, pointer)
        data = access.load(block, actor, rows)[0]
        maps = data.view(LAYOUT)[:, 0]
        maps["magic"] = MAGIC
        field = maps[name][:, position[0]] if position else maps[name]
        field[:] = block.defined(value, threads)[threads.select]
        access.store(block, actor, rows, data)

    return step


@rule("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release")
def _publish(d: Decoder) -> Step:
    d.ignore("cta", "cluster", "gpu", "sys", "sync", "aligned")
    target, source = d.pointer("global"), d.pointer("shared")
    if d.literal() != MAP_BYTES:
        raise d.malformed(f"the size must be {MAP_BYTES}")

    def copy(block: Block, threads: Threads) -> None:
        actor, leaders = block.actor(threads, collective=True), threads.pick(threads.leaders)
        data, undefined = access.load(block, actor, _maps(block, leaders, source))
        access.store(block, actor, _maps(block, leaders, target), data, undefined)

    return whole_groups(WARP_THREADS, copy)
