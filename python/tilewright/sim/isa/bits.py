"""Logic, shifts and bit fields."""

from __future__ import annotations

import numpy as np

from tilewright.sim.isa.decoder import Decoder, Form, computed, form, rule
from tilewright.sim.isa.elementwise import Function, elementwise, moves_bits
from tilewright.sim.machine.op import Step
from tilewright.sim.ptx.types import INTEGER_TYPES, STORAGE, WORD_TYPES, Array, unsigned

_LOGIC_TYPES = ("pred", *INTEGER_TYPES)
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
# The selectors that prmt's named modes stand for, by the low two bits of its control.
_PRMT_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _bits(values: Array) -> Array:
    return values.view(unsigned(values.itemsize))


def _ones(count: Array, like: Array) -> Array:
    """A mask of the `count` lowest bits. NumPy shifts by the width or more to zero, as PTX does."""
    dtype = unsigned(like.itemsize)
    return np.asarray(~(~np.zeros((), dtype) << count.astype(dtype)))


def _bit_length(values: Array) -> Array:
    smeared = _bits(values).copy()
    for shift in (1, 2, 4, 8, 16, 32):
        smeared |= smeared >> shift
    return np.asarray(np.bitwise_count(smeared), np.int32)


@rule("and", "or", "xor")
def _logic(d: Decoder) -> Form:
    t = d.choice(_LOGIC_TYPES)
    return form(d.name, t, t, t)


@rule("not")
def _not(d: Decoder) -> Form:
    t = d.choice(_LOGIC_TYPES)
    return form("not", t, t)


@rule("cnot")
def _cnot(d: Decoder) -> Step:
    t = d.choice(INTEGER_TYPES)
    return elementwise(np.logical_not, d.result(t), d.source(t))


@rule("lop3.b32")
def _lop3(d: Decoder) -> Step:
    operands, table = (d.result("b32"), *d.sources("b32", "b32", "b32")), d.literal()
    return computed(form("lop3", *["b32"] * 4, option=table & 255), *operands)


@rule("shl", "shr")
def _shift(d: Decoder) -> Form:
    t = d.choice(INTEGER_TYPES)
    return form(d.name, t, t, "u32")


@rule("shf.l", "shf.r")
def _funnel_shift(d: Decoder) -> Form:
    t, clamps = d.choice(("b32",)), d.choice(("clamp", "wrap")) == "clamp"
    return form(d.name, t, t, t, "u32", option=int(clamps))


@rule("popc", "clz")
def _count(d: Decoder) -> Step:
    t = d.choice(INTEGER_TYPES)
    width = 8 * STORAGE[t].itemsize
    count: Function = np.bitwise_count if d.name == "popc" else lambda a: width - _bit_length(a)
    return elementwise(count, d.result("u32"), d.source(t))


@rule("bfind")
def _bfind(d: Decoder) -> Step:
    t, wants_shift = d.choice(INTEGER_TYPES), d.flag("shiftamt")

    def find(a: Array) -> Array:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(length == 0, -1, 8 * a.itemsize - length if wants_shift else length - 1)

    return elementwise(find, d.result("u32"), d.source(t))


@rule("fns.b32")
def _fns(d: Decoder) -> Step:
    def find(mask: Array, base: Array, offset: Array) -> Array:
        places, base, offset = np.arange(32), base[:, None], offset[:, None]
        is_set = mask[:, None] >> places & 1 != 0
        upward = (is_set & (places >= base)).cumsum(axis=1)
        downward = (is_set & (places <= base))[:, ::-1].cumsum(axis=1)[:, ::-1]
        counts = np.where(offset > 0, upward, -downward)
        hits = is_set & np.where(offset == 0, places == base, counts == offset)
        return np.where(hits.any(axis=1), hits.argmax(axis=1), -1)

    return elementwise(find, d.result("b32"), *d.sources("b32", "u32", "s32"))


@rule("brev")
def _brev(d: Decoder) -> Step:
    def reverse(a: Array) -> Array:
        return np.asarray(_REVERSED_BYTES[a.byteswap().view(np.uint8)].view(a.dtype))

    t = d.choice(INTEGER_TYPES)
    return elementwise(reverse, d.result(t), d.source(t), spread=moves_bits(reverse, 1))


@rule("bfe")
def _bfe(d: Decoder) -> Form:
    t = d.choice(INTEGER_TYPES)
    return form("bfe", t, t, "u32", "u32")


@rule("bfi")
def _bfi(d: Decoder) -> Form:
    t = d.choice(("b32", "b64"))
    return form("bfi", t, t, t, "u32", "u32")


@rule("szext")
def _szext(d: Decoder) -> Step:
    t, clamps = d.choice(WORD_TYPES), d.choice(("clamp", "wrap")) == "clamp"

    def extend(a: Array, count: Array) -> Array:
        count = np.minimum(count, 32) if clamps else count & 31
        spare = (32 - count).astype(a.dtype)
        return np.asarray(a << spare >> spare)

    return elementwise(extend, d.result(t), *d.sources(t, "u32"), spread=moves_bits(extend, 1))


@rule("bmsk")
def _bmsk(d: Decoder) -> Step:
    t, clamps = d.choice(("b32",)), d.choice(("clamp", "wrap")) == "clamp"

    def mask(position: Array, length: Array) -> Array:
        if not clamps:
            position, length = position & 31, length & 31
        return _ones(length, length) << position

    return elementwise(mask, d.result(t), *d.sources(t, t))


@rule("prmt.b32")
def _prmt(d: Decoder) -> Form:
    selectors = _PRMT_MODES.get(d.option(_PRMT_MODES), ())
    return form("prmt", *["b32"] * 4, option=sum(s << 16 * n for n, s in enumerate(selectors)))
