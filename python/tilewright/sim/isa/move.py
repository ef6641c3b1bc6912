"""Moves between registers, and conversions between address spaces."""

from __future__ import annotations

import numpy as np

from tilewright.sim.isa import special
from tilewright.sim.isa.decoder import Decoder, Form, Unsupported, computed, form, in_turn, rule
from tilewright.sim.isa.elementwise import elementwise
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.memory import RANK_SHIFT, SLOT_BITS, SPACE_BASE
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Vector
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.syntax import Group, Name
from tilewright.sim.ptx.types import ADDRESS_TYPES, STORAGE, Array, bits_type

_RANK_BITS = 0xFF << RANK_SHIFT


@rule("mov")
def _mov(d: Decoder) -> Step:
    d.is_move = True
    if d.flag("b128"):
        return _repack(d, d.halves(d.result), d.halves(d.source))
    if d.option(("v2", "v4")):
        t = d.type()
        return _repack(d, d.result_vector(t), d.source_vector(t))
    t, (result, source) = d.type(), (*d.terms, None, None)[:2]
    if isinstance(result, Group) or isinstance(source, Group):
        return _move_parts(d, STORAGE[t].itemsize)
    if not (isinstance(source, Name) and source.text in special.CLOCKS):
        return d.compute(form("copy", t, t))
    target, _ = d.result(t), d.term()
    return lambda block, threads: block.registers.write(target, block.time, threads)


def _move_parts(d: Decoder, size_bytes: int) -> Step:
    targets, parts = d.items(), d.items()
    if not all(items and size_bytes % len(items) == 0 for items in (targets, parts)):
        raise d.malformed("the vector does not fill the type")
    to, t = (bits_type(size_bytes // len(items)) for items in (targets, parts))
    results, sources = d.result_vector(to, Group(targets)), d.source_vector(t, Group(parts))
    if len(results) == 1 and len(sources) <= 4:
        return computed(form("pack", to, *[t] * len(sources)), *results.operands, *sources.operands)
    if len(sources) > 1 or sources.ids[0] in results.ids.tolist():
        return _repack(d, results, sources)
    shifts = range(0, 8 * size_bytes, 8 * size_bytes // len(results))
    forms = (form("unpack", to, t, option=shift) for shift in shifts)
    pairs = zip(forms, results.operands, strict=True)
    return in_turn(*(computed(each, result, *sources.operands) for each, result in pairs))


def _repack(d: Decoder, results: Vector, sources: Vector) -> Step:
    dtype = results.operands[0].dtype
    if len(results) * dtype.itemsize != len(sources) * sources.operands[0].dtype.itemsize:
        raise d.malformed("the two sides differ in size")

    def step(block: Block, threads: Threads) -> None:
        registers = block.registers
        values = registers.gather_bytes(sources, threads).view(dtype)
        registers.scatter(results, values, threads, registers.undefined_in(sources, threads))

    return step


@rule("cvta")
def _cvta(d: Decoder) -> Form:
    sign, space, t = -1 if d.flag("to") else 1, d.space(), d.type()
    if t != "u64":
        raise Unsupported("generic addresses have 64 bits")
    return form("offset", t, t, option=sign * SPACE_BASE[space] % (1 << 64))


@rule("isspacep")
def _isspacep(d: Decoder) -> Step:
    space = d.space()
    operands = d.result("pred"), d.source("u64")
    if space == "global":
        low, high = SPACE_BASE["shared"], SPACE_BASE["const"] + (1 << SLOT_BITS)
        return elementwise(lambda address: (address < low) | (address >= high), *operands)
    if space != "shared":
        slot = SPACE_BASE[space] >> SLOT_BITS
        return elementwise(lambda address: address >> SLOT_BITS == slot, *operands)
    rank, first = d.source("u32", Name("%cluster_ctarank")), SPACE_BASE[space] >> RANK_SHIFT
    return elementwise(lambda address, own: address >> RANK_SHIFT == first + own, *operands, rank)


@rule("mapa")
def _mapa(d: Decoder) -> Step:
    d.space()
    t = d.choice(ADDRESS_TYPES)

    def move(address: Array, rank: Array) -> Array:
        return np.asarray(address ^ address & _RANK_BITS | rank << RANK_SHIFT)

    return elementwise(move, d.result(t), *d.sources(t, "u32"))


@rule("getctarank")
def _getctarank(d: Decoder) -> Step:
    d.space()
    t = d.choice(ADDRESS_TYPES)
    return elementwise(lambda a: (a & _RANK_BITS) >> RANK_SHIFT, d.result("u32"), d.source(t))


@rule("createpolicy")
def _createpolicy(d: Decoder) -> Step:
    result = d.result("b64")
    d.ignore_rest()
    return lambda block, threads: block.registers.write(result, 0, threads)
