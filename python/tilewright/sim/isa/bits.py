"""Logic, shifts and bit fields."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.sim.isa.decoder import Decoder, rule
from tilewright.sim.isa.elementwise import Function, by_parts, elementwise, moves_bits
from tilewright.sim.machine.op import Step
from tilewright.sim.ptx.types import INTEGER_TYPES, STORAGE, WORD_TYPES, Array, unsigned

_LOGIC_TYPES = ("pred", *INTEGER_TYPES)
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
_NIBBLE_SHIFTS = np.arange(0, 16, 4, dtype=np.uint32)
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
    return values if values.dtype.kind == "b" else values.view(unsigned(values.itemsize))


def _ones(count: Array, like: Array) -> Array:
    """A mask of the `count` lowest bits. NumPy shifts by the width or more to zero, as PTX does."""
    dtype = unsigned(like.itemsize)
    return np.asarray(~(~np.zeros((), dtype) << count.astype(dtype)))


def _field(like: Array, position: Array, length: Array) -> tuple[Array, Array]:
    # PTX says that both are cut to 8 bits, but the hardware does so only for 32-bit fields.
    if like.itemsize == 4:
        return position & 255, length & 255
    return np.minimum(position, 255), np.minimum(length, 255)


def _bit_length(values: Array) -> Array:
    smeared = _bits(values).copy()
    for shift in (1, 2, 4, 8, 16, 32):
        smeared |= smeared >> shift
    return np.asarray(np.bitwise_count(smeared), np.int32)


@rule("and", "or")
def _and_or(d: Decoder) -> Step:
    t, is_and = d.choice(_LOGIC_TYPES), d.name == "and"

    def spread(values: Sequence[Array], masks: Sequence[Array]) -> Array:
        # A defined 0 decides an `and`, and a defined 1 an `or`.
        a, b = (_bits(value) if is_and else ~_bits(value) for value in values)
        return np.asarray(masks[0] & (masks[1] | b) | masks[1] & a)

    function = np.bitwise_and if is_and else np.bitwise_or
    return elementwise(function, d.result(t), *d.sources(t, t), spread=spread)


@rule("xor")
def _xor(d: Decoder) -> Step:
    t = d.choice(_LOGIC_TYPES)
    return elementwise(np.bitwise_xor, d.result(t), *d.sources(t, t), spread=by_parts)


@rule("not")
def _not(d: Decoder) -> Step:
    t = d.choice(_LOGIC_TYPES)
    return elementwise(np.invert, d.result(t), d.source(t), spread=by_parts)


@rule("cnot")
def _cnot(d: Decoder) -> Step:
    t = d.choice(INTEGER_TYPES)
    return elementwise(np.logical_not, d.result(t), d.source(t))


@rule("lop3.b32")
def _lop3(d: Decoder) -> Step:
    operands, table = (d.result("b32"), *d.sources("b32", "b32", "b32")), d.literal()

    def lookup(a: Array, b: Array, c: Array) -> Array:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return elementwise(lookup, *operands, spread=by_parts)


@rule("shl", "shr")
def _shift(d: Decoder) -> Step:
    t, shift = d.choice(INTEGER_TYPES), np.left_shift if d.name == "shl" else np.right_shift
    spread = moves_bits(lambda a, b: shift(a, b).astype(a.dtype), 1)
    return elementwise(shift, d.result(t), *d.sources(t, "u32"), spread=spread)


@rule("shf.l", "shf.r")
def _funnel_shift(d: Decoder) -> Step:
    t, clamps, is_left = (
        d.choice(("b32",)),
        d.choice(("clamp", "wrap")) == "clamp",
        d.name == "shf.l",
    )

    def funnel(low: Array, high: Array, count: Array) -> Array:
        count = np.minimum(count, 32) if clamps else count & 31
        both = high.astype(np.uint64) << 32 | low
        return np.asarray(both << count >> 32 if is_left else both >> count).astype(np.uint32)

    return elementwise(funnel, d.result(t), *d.sources(t, t, "u32"), spread=moves_bits(funnel, 2))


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
def _bfe(d: Decoder) -> Step:
    def extract(a: Array, position: Array, length: Array) -> Array:
        position, length = _field(a, position, length)
        mask = _ones(length, a)
        field = _bits((a >> position).astype(a.dtype)) & mask
        if a.dtype.kind == "i":
            top = np.minimum(position + length - 1, 8 * a.itemsize - 1)
            field = np.where((a >> top & 1 != 0) & (length != 0), field | ~mask, field)
        return np.asarray(field)

    t = d.choice(INTEGER_TYPES)
    operands = d.result(t), *d.sources(t, "u32", "u32")
    return elementwise(extract, *operands, spread=moves_bits(extract, 1))


@rule("bfi")
def _bfi(d: Decoder) -> Step:
    def insert(a: Array, b: Array, position: Array, length: Array) -> Array:
        position, length = _field(a, position, length)
        mask = _ones(length, a) << position
        return np.asarray(b & ~mask | a << position & mask)

    t = d.choice(("b32", "b64"))
    operands = d.result(t), *d.sources(t, t, "u32", "u32")
    return elementwise(insert, *operands, spread=moves_bits(insert, 2))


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
def _prmt(d: Decoder) -> Step:
    mode = d.option(_PRMT_MODES)

    def permute(a: Array, b: Array, control: Array) -> Array:
        if mode:
            control = np.array(_PRMT_MODES[mode], np.uint32)[control & 3]
        nibbles = control[:, None] >> _NIBBLE_SHIFTS
        both = b.astype(np.uint64) << 32 | a
        picked = (both[:, None] >> (nibbles & 7) * 8).astype(np.int8)
        return np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)[:, 0]

    operands = d.result("b32"), *d.sources("b32", "b32", "b32")
    return elementwise(permute, *operands, spread=moves_bits(permute, 2))
