"""Barriers and fences."""

from __future__ import annotations

import functools

from tilewright.sim.check import tensormaps
from tilewright.sim.check.clocks import Plane, Scope
from tilewright.sim.isa.control import by_operand, by_value
from tilewright.sim.isa.converge import FULL_MASK, checked_masks
from tilewright.sim.isa.decoder import Decoder, Unsupported, nothing, rule
from tilewright.sim.isa.ordering import Ordering
from tilewright.sim.machine import access
from tilewright.sim.machine.barriers import NamedBarriers, WarpBarriers
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.threads import Threads
from tilewright.sim.tma.fields import MAP_BYTES

_PROXY_PLANES = {
    "": [Plane.ASYNC_SHARED, Plane.ASYNC_GLOBAL],
    "global": [Plane.ASYNC_GLOBAL],
    "shared": [Plane.ASYNC_SHARED],
    "shared::cluster": [Plane.ASYNC_SHARED],
}


@rule("bar", "barrier")
def _bar(d: Decoder) -> Step:
    d.ignore("cta", "aligned")
    action = d.choice(("sync", "arrive", "red"))
    reduction = d.choice(("popc", "and", "or")) if action == "red" else ""
    result = d.result(d.type()) if reduction else None
    number = d.source("u32")
    count = d.source("u32") if len(d.terms) > bool(reduction) else None
    vote = d.source("pred") if reduction else None

    def reduce(block: Block, part: Threads, votes: list[bool]) -> None:
        assert result is not None
        answer = {"popc": sum(votes), "and": all(votes), "or": any(votes)}[reduction]
        block.registers.write(result, answer, part)

    def step(block: Block, threads: Threads) -> int:
        barriers = block.state(NamedBarriers)
        for value, part in by_operand(block, threads, number):
            expected = None if count is None else block.uniform(count, part)
            votes = None if vote is None else block.defined(vote, part, "is a vote")
            on_votes = functools.partial(reduce, block) if reduction else None
            barriers.arrive(value, expected, part, action != "arrive", votes, on_votes)
        return 0 if action == "arrive" else threads.bits

    return step


@rule("bar.warp.sync")
def _bar_warp(d: Decoder) -> Step:
    mask = d.source("b32")

    def step(block: Block, threads: Threads) -> int:
        if block.registers.uniform(mask, threads) == FULL_MASK:
            return block.state(WarpBarriers).sync(FULL_MASK, threads)
        left = 0
        for value, part in by_value(threads, checked_masks(block, threads, mask)[threads.select]):
            left |= block.state(WarpBarriers).sync(value, part)
        return left

    return step


@rule("barrier.cluster.arrive")
def _cluster_arrive(d: Decoder) -> Step:
    d.ignore("aligned")
    releases = Ordering.of(d, "release").releases
    return lambda block, threads: block.cluster.barrier.arrive(block, threads, releases)


@rule("barrier.cluster.wait")
def _cluster_wait(d: Decoder) -> Step:
    d.ignore("aligned", "acquire")
    return lambda block, threads: block.cluster.barrier.wait(block, threads)


@rule("fence", "membar")
def _fence(d: Decoder) -> Step:
    d.ignore("gl", "sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    order = Ordering.of(d, "acq_rel")
    scope = Scope.GPU if order.scope is None else order.scope

    def step(block: Block, threads: Threads) -> None:
        if order.acquires:
            block.clocks.acquire_fence(threads, scope)
        if order.releases:
            block.clocks.release_fence(threads, scope, block.machine.tick())

    return step


@rule("fence.proxy.async", "fence.proxy.async::generic")
def _proxy_fence(d: Decoder) -> Step:
    if (planes := _PROXY_PLANES.get(space := d.space(""))) is None:
        raise Unsupported(f"the async proxy does not reach .{space}")
    if d.name.endswith("generic"):
        d.modifiers.clear()
        planes = _PROXY_PLANES["shared"]
    return lambda block, threads: block.clocks.proxy_fence(threads, planes, block.machine.tick())


@rule("fence.mbarrier_init.release.cluster")
def _init_fence(d: Decoder) -> Step:
    return lambda block, threads: block.clocks.stamp(
        threads, Plane.MBARRIER_INIT, block.machine.tick()
    )


@rule("fence.proxy.tensormap::generic")
def _map_fence(d: Decoder) -> Step:
    if Ordering.of(d, "release").releases:
        return tensormaps.release
    pointer = d.pointer("generic")
    if d.literal() != MAP_BYTES:
        raise d.malformed(f"the size must be {MAP_BYTES}")

    def step(block: Block, threads: Threads) -> None:
        for address, part in by_value(threads, pointer.each(block, threads)):
            if window := access.find_window(block, "generic", address):
                tensormaps.acquire(block, block.actor(part), window.region, address - window.origin)

    return step


# No address has an alias here.
@rule("fence.proxy.alias", "membar.proxy.alias")
def _idle_fence(d: Decoder) -> Step:
    d.ignore_rest()
    return nothing
