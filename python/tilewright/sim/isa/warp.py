"""Instructions that exchange values between the lanes of a warp. They order no memory."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from tilewright.sim.isa.atomic import REDUCTIONS
from tilewright.sim.isa.converge import lane_masks, members
from tilewright.sim.isa.decoder import Decoder, rule
from tilewright.sim.isa.floating import extreme
from tilewright.sim.limits import WARP_THREADS
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand, Origin
from tilewright.sim.machine.threads import Threads, to_bits
from tilewright.sim.ptx.types import WORD_TYPES, Array

_LANES = np.arange(WARP_THREADS, dtype=np.uint32)


def _source_lanes(mode: str, lane: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """The lane that each lane of a shfl reads, and whether it was in range."""
    b, clamp, segment = b & 31, c & 31, c >> 8 & 31
    first = lane & segment
    bound = first | clamp & ~segment
    if mode == "up":
        wanted = lane - b
    else:
        wanted = (
            lane + b if mode == "down" else lane ^ b if mode == "bfly" else first | b & ~segment
        )
    in_range = wanted >= bound if mode == "up" else wanted <= bound
    return np.where(in_range, wanted, lane), in_range


@rule("shfl.sync")
def _shfl(d: Decoder) -> Step:
    mode, t, (target, *predicate) = d.choice(("up", "down", "bfly", "idx")), d.type(), d.items()
    result, flags = d.result(t, target), [d.result("pred", term) for term in predicate]
    value, offset, control = d.sources(t, "s32", "s32")

    def route(threads: Threads, b: Array, c: Array) -> tuple[Array, Array, bool]:
        lane = threads.index % WARP_THREADS
        lanes, in_range = _source_lanes(mode, lane, b, c)
        senders = threads.index - lane + lanes
        return senders, in_range, bool(threads.mask[senders].all())

    @functools.lru_cache(maxsize=16)
    def fixed_route(threads: Threads) -> tuple[Array, Array, bool]:
        return route(threads, *(np.array(o.register.constant) for o in (offset, control)))

    def shuffle(block: Block, threads: Threads) -> None:
        registers = block.registers
        if offset.register.constant is None or control.register.constant is None:
            b, c = (block.defined(o, threads)[threads.select] for o in (offset, control))
            senders, in_range, all_take_part = route(threads, b, c)
        else:
            senders, in_range, all_take_part = fixed_route(threads)
        marks, origin = 0, None
        if registers.undefined[value.id] & threads.wide or not all_take_part:
            codes = np.zeros(block.width, np.uint8)
            sent = registers.undefined_codes(value)[senders]
            codes[threads.select] = np.where(threads.mask[senders], sent, 255)
            marks, origin = to_bits(codes), registers.origin(value)
            if not all_take_part:
                origin = Origin("a lane that is not in the shfl", block.witness("shfl", threads))
        registers.write(result, registers.read(value)[senders], threads)
        if origin:
            registers.mark(result.id, marks, origin)
        for flag in flags:
            registers.write(flag, in_range, threads)

    return members(d.source("b32"), shuffle)


def _across_members(
    d: Decoder, results: list[Operand], compute: Callable[..., list[Array]], *sources: Operand
) -> Step:
    """`compute` takes threads, then arrays shaped (threads, 32): who takes part, each source."""
    mask = d.source("b32")

    def action(block: Block, threads: Threads) -> None:
        registers, warps = block.registers, threads.index // WARP_THREADS
        present = (registers.read(mask) & lane_masks(threads.mask))[threads.select]
        takes_part = present[:, None] >> _LANES & 1 != 0
        values = (registers.read(s).reshape(-1, WARP_THREADS)[warps] for s in sources)
        outputs, marks, origin = compute(threads, takes_part, *values), 0, None
        for source in sources:
            if undefined := registers.undefined_threads(source, threads):
                tainted = registers.read(mask) & lane_masks(block.subset(undefined).mask) != 0
                marks, origin = threads.where(tainted).wide, registers.origin(source)
        for result, output in zip(results, outputs, strict=False):
            registers.write(result, output, threads)
            if origin:
                registers.mark(result.id, marks, origin)

    return members(mask, action)


def _pack(flags: Array) -> Array:
    return np.packbits(flags, axis=1, bitorder="little").view(np.uint32)[:, 0]


@rule("vote.sync")
def _vote(d: Decoder) -> Step:
    mode = d.choice(("all", "any", "uni", "ballot"))

    def vote(threads: Threads, takes_part: Array, votes: Array) -> list[Array]:
        ayes, noes = _pack(takes_part & votes), _pack(takes_part & ~votes)
        answers = {"all": noes == 0, "any": ayes != 0, "uni": (ayes == 0) | (noes == 0)}
        return [answers.get(mode, ayes)]

    return _across_members(d, [d.result(d.type())], vote, d.source("pred"))


@rule("match.any.sync", "match.all.sync")
def _match(d: Decoder) -> Step:
    t, wants_all = d.type(), "all" in d.name
    results = [d.result(u, term) for u, term in zip(("b32", "pred"), d.items(), strict=False)]

    def match(threads: Threads, takes_part: Array, values: Array) -> list[Array]:
        own = values[np.arange(len(values)), threads.index % WARP_THREADS]
        peers = _pack(takes_part & (values == own[:, None]))
        agree = peers == _pack(takes_part)
        return [peers * agree, agree] if wants_all else [peers]

    return _across_members(d, results, match, d.source(t))


@rule("redux.sync")
def _redux(d: Decoder) -> Step:
    name, t = d.choice(REDUCTIONS), d.choice((*WORD_TYPES, "f32"))
    takes_size, keeps_nan = d.flag("abs"), d.flag("NaN")

    def reduce(threads: Threads, takes_part: Array, values: Array) -> list[Array]:
        values = np.abs(values) if takes_size else values
        own = values[np.arange(len(values)), threads.index % WARP_THREADS]
        values = np.where(takes_part, values, 0 if name in ("add", "xor") else own[:, None])
        if t != "f32":
            return [REDUCTIONS[name].reduce(values, axis=1)]
        while values.shape[1] > 1:
            values = extreme(values[:, ::2], values[:, 1::2], name == "max", keeps_nan)
        return [values[:, 0]]

    return _across_members(d, [d.result(t)], reduce, d.source(t))


@rule("elect.sync")
def _elect(d: Decoder) -> Step:
    *lanes, chosen = d.items()
    leaders, is_leader = [d.result("b32", term) for term in lanes], d.result("pred", chosen)
    mask = d.source("b32")

    def elect(block: Block, threads: Threads) -> None:
        present = (block.registers.read(mask) & lane_masks(threads.mask))[threads.select]
        lowest = np.bitwise_count(~present & present - 1)
        for leader in leaders:
            block.registers.write(leader, lowest, threads)
        block.registers.write(is_leader, lowest == threads.index % WARP_THREADS, threads)

    return members(mask, elect)


@rule("activemask")
def _activemask(d: Decoder) -> Step:
    result = d.result(d.type())

    def step(block: Block, threads: Threads) -> None:
        block.registers.write(result, lane_masks(threads.mask)[threads.select], threads)

    return step
