"""Integer arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tilewright.sim.isa.decoder import Decoder, rule
from tilewright.sim.isa.elementwise import Function, by_parts, elementwise, two_results
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand
from tilewright.sim.ptx.types import INTEGER_TYPES, STORAGE, WORD_TYPES, Array, unsigned

_PAIRS = {"s16x2": np.int16, "u16x2": np.uint16}


def _wider(type_name: str) -> str:
    return f"{type_name[0]}{2 * int(type_name[1:])}"


def _saturate(values: Array) -> Array:
    return np.clip(values, -(2**31), 2**31 - 1)


def _upward(values: Sequence[Array], masks: Sequence[Array]) -> Array:
    """The low bits of a sum or a product do not depend on the high bits of its operands."""
    union = by_parts(values, masks)
    return np.asarray(union | -union)


def high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        wide = np.multiply(a, b, dtype=f"{a.dtype.kind}8")
        return np.asarray(wide >> 8 * a.itemsize).astype(a.dtype)
    x, y, low = a.view(np.uint64), b.view(np.uint64), np.uint64(2**32 - 1)
    first = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    second = (x & low) * (y >> 32) + (first & low)
    high: Array = (x >> 32) * (y >> 32) + (first >> 32) + (second >> 32)
    if a.dtype.kind == "i":
        high = high - y * (a < 0) - x * (b < 0)
    return high.view(a.dtype)


def _in_pairs(function: Function, type_name: str) -> Function:
    def paired(*values: Array) -> Array:
        halves = (np.ascontiguousarray(value).view(_PAIRS[type_name]) for value in values)
        return function(*halves).view(np.uint32)

    return paired


def _with_carry(
    d: Decoder, terms: Callable[..., tuple[Array, Array]], result: Operand, *sources: Operand
) -> Step:
    """Adds or subtracts the two `terms` of the sources, with a carry in, out or both."""
    carry, subtracts = d.scratch("the carry flag", "pred"), d.name.startswith("sub")
    takes_carry = d.name.endswith("c")

    def parts(*values: Array) -> tuple[Array, Array]:
        a, b = (term.view(unsigned(term.itemsize)) for term in terms(*values[: len(sources)]))
        c = values[-1] if takes_carry else np.zeros(len(a), np.bool_)
        if subtracts:
            return a - b - c, (a < b) | (a == b) & c
        return a + b + c, (a + b < a) | (a + b + c < a + b)

    inputs = (*sources, carry) if takes_carry else sources
    if not d.flag("cc"):
        return elementwise(lambda *values: parts(*values)[0], result, *inputs)
    total, carried = (lambda *v: parts(*v)[0]), (lambda *v: parts(*v)[1])
    return two_results(d, (total, result), (carried, carry), *inputs)


@rule("add", "sub", "addc", "subc", types=(*INTEGER_TYPES, *_PAIRS))
def _add(d: Decoder) -> Step:
    t, function = d.type(), np.add if d.name.startswith("add") else np.subtract
    operands = d.result(t), *d.sources(t, t)
    if d.name.endswith("c") or "cc" in d.modifiers:
        return _with_carry(d, lambda a, b: (a, b), *operands)
    if t in _PAIRS:
        return elementwise(_in_pairs(function, t), *operands, spread=by_parts)
    if d.flag("sat"):
        return elementwise(lambda a, b: _saturate(function(a, b, dtype=np.int64)), *operands)
    return elementwise(function, *operands, spread=_upward)


def _product(d: Decoder, type_name: str) -> tuple[Function, str]:
    """The multiplication that the modifiers ask for, and the type of its result."""
    half = d.choice(("lo", "hi", "wide"))
    if d.name.endswith("24"):
        shift, dtype = 16 * (half == "hi"), STORAGE[type_name]
        return (
            lambda a, b: (np.multiply(a << 8 >> 8, b << 8 >> 8, dtype="i8") >> shift).astype(dtype)
        ), type_name
    if half != "wide":
        return np.multiply if half == "lo" else high_product, type_name
    if type_name.endswith("64"):
        raise d.malformed("there is no wider type than 64 bits")
    wide = STORAGE[_wider(type_name)]
    return (lambda a, b: np.multiply(a, b, dtype=wide)), _wider(type_name)


@rule("mul", "mul24", types=INTEGER_TYPES)
def _mul(d: Decoder) -> Step:
    t = d.choice(INTEGER_TYPES)
    product, wide = _product(d, t)
    spread = _upward if product is np.multiply else None
    return elementwise(product, d.result(wide), *d.sources(t, t), spread=spread)


@rule("mad", "mad24", "madc", types=INTEGER_TYPES)
def _mad(d: Decoder) -> Step:
    t = d.choice(INTEGER_TYPES)
    product, wide = _product(d, t)
    operands = d.result(wide), *d.sources(t, t, wide)
    if d.name == "madc" or "cc" in d.modifiers:
        return _with_carry(d, lambda a, b, c: (product(a, b), c), *operands)
    if d.flag("sat"):
        return elementwise(lambda a, b, c: _saturate(product(a, b) + c.astype("i8")), *operands)
    spread = _upward if product is np.multiply else None
    return elementwise(lambda a, b, c: product(a, b) + c, *operands, spread=spread)


@rule("div", "rem", types=INTEGER_TYPES)
def _divide(d: Decoder) -> Step:
    t, wants_quotient = d.type(), d.name == "div"

    def divide(a: Array, b: Array) -> Array:
        rest = np.fmod(a, b)
        # PTX leaves division by zero to the machine, which gives all ones.
        return np.where(b == 0, ~b, (a - rest) // b if wants_quotient else rest)

    return elementwise(divide, d.result(t), *d.sources(t, t))


@rule("abs", "neg", types=INTEGER_TYPES)
def _sign(d: Decoder) -> Step:
    t = d.type()
    function, spread = (np.abs, None) if d.name == "abs" else (np.negative, _upward)
    return elementwise(function, d.result(t), d.source(t), spread=spread)


@rule("min", "max", types=(*INTEGER_TYPES, *_PAIRS))
def _extreme(d: Decoder) -> Step:
    t, pick = d.type(), np.minimum if d.name == "min" else np.maximum
    function: Function = (lambda a, b: np.maximum(pick(a, b), 0)) if d.flag("relu") else pick
    operands = d.result(t), *d.sources(t, t)
    if t in _PAIRS:
        return elementwise(_in_pairs(function, t), *operands, spread=by_parts)
    return elementwise(function, *operands)


@rule("sad")
def _sad(d: Decoder) -> Step:
    t = d.choice(INTEGER_TYPES)
    return elementwise(
        lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, d.result(t), *d.sources(t, t, t)
    )


@rule("dp4a", "dp2a")
def _dot(d: Decoder) -> Step:
    count = int(d.name[2])
    first = 2 if count == 2 and d.choice(("lo", "hi")) == "hi" else 0
    a_type, b_type = d.choice(WORD_TYPES), d.choice(WORD_TYPES)

    def parts(values: Array, number: int) -> Array:
        dtype = f"{values.dtype.kind}{4 // number}"
        return np.ascontiguousarray(values).view(dtype).reshape(-1, number).astype(np.int64)

    def dot(a: Array, b: Array, c: Array) -> Array:
        return np.asarray((parts(a, count) * parts(b, 4)[:, first : first + count]).sum(1) + c)

    return elementwise(dot, d.result("u32"), *d.sources(a_type, b_type, "u32"))
