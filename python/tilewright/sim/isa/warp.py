"""Instructions that exchange values between the lanes of a warp. They order no memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilewright.sim.isa.atomic import REDUCTIONS
from tilewright.sim.isa.converge import FULL_MASK, checked_masks, lane_masks, members
from tilewright.sim.isa.decoder import Decoder, rule
from tilewright.sim.isa.floating import extreme
from tilewright.sim.limits import WARP_THREADS
from tilewright.sim.machine.block import CONVERGENCE, Block, Waiter
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand, Origin
from tilewright.sim.machine.threads import Threads, to_bits
from tilewright.sim.ptx.types import WORD_TYPES, Array

_LANES = np.arange(WARP_THREADS, dtype=np.uint32)

_Route = tuple[Array, Array, bool]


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


def _route(mode: str, threads: Threads, group: Threads, b: Array, c: Array) -> _Route:
    lane = threads.index % WARP_THREADS
    lanes, in_range = _source_lanes(mode, lane, b, c)
    senders = threads.index - lane + lanes
    return senders, in_range, bool(group.mask[senders].all())


@functools.lru_cache(maxsize=1024)
def _fixed_route(mode: str, threads: Threads, group: Threads, b: int, c: int) -> _Route:
    return _route(mode, threads, group, np.array(b), np.array(c))


@rule("shfl.sync")
def _shfl(d: Decoder) -> Step:
    return _Shuffle(d)


class _Shuffle:
    """Lanes meet at any `shfl` of one mode and mask, since compilers copy it into branches."""

    def __init__(self, d: Decoder) -> None:
        self._mode, t = d.choice(("up", "down", "bfly", "idx")), d.type()
        target, *predicate = d.items()
        self._result, self._flags = d.result(t, target), [d.result("pred", p) for p in predicate]
        self._value, self._offset, self._control = d.sources(t, "s32", "s32")
        self._mask = d.source("b32")
        self._alone = members(self._mask, self._exchange)

    def __call__(self, block: Block, threads: Threads) -> int | None:
        waiting = block.waiting.get(CONVERGENCE)
        met = self._meet_others(block, threads, waiting) & threads.bits if waiting else 0
        if met == threads.bits:
            return None
        return self._alone(block, block.subset(threads.bits & ~met) if met else threads)

    def _meet_others(self, block: Block, threads: Threads, waiting: list[Waiter]) -> int:
        """Exchanges among the lanes here and those held at other shuffles. Gives all that did."""
        sides = {self: threads.bits}
        for waiter in waiting:
            step = waiter.op.step
            if isinstance(step, _Shuffle) and step is not self and step._mode == self._mode:
                sides[step] = sides.get(step, 0) | waiter.bits
        if len(sides) == 1:
            return 0
        registers, codes = block.registers, np.zeros(block.width, np.uint8)
        masks, values = np.zeros((2, block.width), np.uint32)
        for step, bits in sides.items():
            own = block.subset(bits)
            masks[own.select] = checked_masks(block, own, step._mask)[own.select]
            values[own.select] = registers.read(step._value)[own.select]
            codes[own.select] = registers.undefined_codes(step._value)[own.select]
        in_warp = np.repeat(masks.reshape(-1, WARP_THREADS), WARP_THREADS, axis=0)
        absent = lane_masks(block.subset(block.live).mask) & ~_pack(in_warp == masks[:, None])
        met = (
            block.subset(functools.reduce(operator.or_, sides.values()))
            .where(masks & absent == 0)
            .bits
        )
        for step, bits in sides.items():
            if bits & met:
                step._exchange(block, block.subset(bits & met), (block.subset(met), values, codes))
        for waiter in waiting:
            block.resume(waiter.op.index + 1, waiter.bits & met)
        left = (replace(waiter, bits=waiter.bits & ~met) for waiter in waiting)
        waiting[:] = [waiter for waiter in left if waiter.bits]
        return met

    def _exchange(
        self, block: Block, threads: Threads, sent: tuple[Threads, Array, Array] | None = None
    ) -> None:
        """`sent` has who takes part, their values and their undefined bytes, if not only these."""
        registers, value, steering = block.registers, self._value, (self._offset, self._control)
        group, values, undefined = sent or (threads, registers.read(value), None)
        offset, control = (
            registers.uniform(self._offset, threads),
            registers.uniform(self._control, threads),
        )
        if offset is None or control is None:
            b, c = (block.defined(operand, threads)[threads.select] for operand in steering)
            senders, in_range, all_take_part = _route(self._mode, threads, group, b, c)
        else:
            senders, in_range, all_take_part = _fixed_route(
                self._mode, threads, group, offset, control
            )
        marks, origin = 0, None
        if sent or registers.undefined_threads(value, threads) or not all_take_part:
            codes = np.zeros(block.width, np.uint8)
            undefined = registers.undefined_codes(value) if undefined is None else undefined
            codes[threads.select] = np.where(group.mask[senders], undefined[senders], 255)
            marks, origin = to_bits(codes), registers.origin(value)
            if not all_take_part:
                origin = Origin("a lane that is not in the shfl", block.witness("shfl", threads))
            elif sent and marks:
                origin = Origin("a lane that sent no value", block.witness("shfl", threads))
        registers.write(self._result, values[senders], threads)
        if origin:
            registers.mark(self._result.id, marks, origin)
        for flag in self._flags:
            registers.write(flag, in_range, threads)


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


def _elected(threads: Threads, masks: Array | int) -> tuple[Array, Array]:
    """For each thread, the lowest lane that takes part, and whether that is its own."""
    present = (masks & lane_masks(threads.mask))[threads.select]
    lowest = np.bitwise_count(~present & present - 1).astype(np.uint32)
    return lowest, lowest == threads.index % WARP_THREADS


@functools.lru_cache(maxsize=256)
def _elected_of_all(threads: Threads) -> tuple[Array, Array]:
    return _elected(threads, FULL_MASK)


@rule("elect.sync")
def _elect(d: Decoder) -> Step:
    *lanes, chosen = d.items()
    leaders, is_leader = [d.result("b32", term) for term in lanes], d.result("pred", chosen)
    mask = d.source("b32")

    def elect(block: Block, threads: Threads) -> None:
        if block.registers.uniform(mask, threads) == FULL_MASK:
            lowest, is_lowest = _elected_of_all(threads)
        else:
            lowest, is_lowest = _elected(threads, block.registers.read(mask))
        for leader in leaders:
            block.registers.write(leader, lowest, threads)
        block.registers.write(is_leader, is_lowest, threads)

    return members(mask, elect)


@rule("activemask")
def _activemask(d: Decoder) -> Step:
    result = d.result(d.type())

    def step(block: Block, threads: Threads) -> None:
        block.registers.write(result, lane_masks(threads.mask)[threads.select], threads)

    return step
