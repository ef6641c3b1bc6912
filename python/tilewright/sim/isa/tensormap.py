"""Builds tensor maps on the device."""

from __future__ import annotations

import numpy as np

from tilewright.sim.check import tensormaps
from tilewright.sim.isa.converge import whole_groups
from tilewright.sim.isa.decoder import Decoder, Pointer, rule
from tilewright.sim.limits import WARP_THREADS
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.syntax import Number
from tilewright.sim.tma.fields import ELEMENTS, MAP_BYTES, REPLACEABLE, Fields


def _maps(block: Block, threads: Threads, pointer: Pointer) -> access.Rows:
    return access.Rows.per_thread(pointer.space, pointer.each(block, threads), MAP_BYTES, threads)


@rule("tensormap.replace.tile")
def _replace(d: Decoder) -> Step:
    d.ignore("b1024")
    name, pointer = d.choice(REPLACEABLE), d.pointer(d.space())
    position = d.count() if REPLACEABLE[name] else 0
    if position >= max(REPLACEABLE[name], 1):
        raise d.malformed(f"there is no dimension {position}")
    t, code = d.type(), d.count() if name == "elemtype" else None
    if code is not None and code >= len(ELEMENTS):
        raise d.malformed(f"no type has the code {code}")
    value = d.source(t, None if code is None else Number(code))

    def step(block: Block, threads: Threads) -> None:
        actor, rows = block.actor(threads), _maps(block, threads, pointer)
        data = access.load(block, actor, rows)[0]
        for row, new in zip(data, block.defined(value, threads)[threads.select], strict=True):
            fields = Fields(row.tobytes())
            if lost := fields.loss(name, int(new), position):
                block.halt("invalid-operand", f"the tensor map cannot hold {lost}", threads)
            fields.replace(name, int(new), position)
            row[:] = np.frombuffer(bytes(fields), np.uint8)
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
        tensormaps.release(block, threads)

    return whole_groups(WARP_THREADS, copy)
