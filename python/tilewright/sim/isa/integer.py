"""Integer arithmetic."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright.sim.isa.decoder import Decoder, Form, Unsupported, form, rule
from tilewright.sim.isa.elementwise import Function, by_parts, elementwise, two_results
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand
from tilewright.sim.ptx.types import INTEGER_TYPES, STORAGE, WORD_TYPES, Array, unsigned

_PAIRS = {"s16x2": np.int16, "u16x2": np.uint16}


def _wider(type_name: str) -> str:
    return f"{type_name[0]}{2 * int(type_name[1:])}"


def _saturate(values: Array) -> Array:
    return np.clip(values, -(2**31), 2**31 - 1)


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
def _add(d: Decoder) -> Step | Form:
    t, function = d.type(), np.add if d.name.startswith("add") else np.subtract
    carries = d.name.endswith("c") or "cc" in d.modifiers
    if not (carries or t in _PAIRS or d.flag("sat")):
        return form(d.name, t, t, t)
    operands = d.result(t), *d.sources(t, t)
    if carries:
        return _with_carry(d, lambda a, b: (a, b), *operands)
    if t in _PAIRS:
        return elementwise(_in_pairs(function, t), *operands, spread=by_parts)
    return elementwise(lambda a, b: _saturate(function(a, b, dtype=np.int64)), *operands)


def _product(d: Decoder, type_name: str, half: str) -> Function:
    """A multiplication whose result has the type of its sources."""
    if half == "wide":
        raise Unsupported("it has no .wide form with these modifiers")
    if not d.name.endswith("24"):
        return np.multiply if half == "lo" else high_product
    shift, dtype = 16 * (half == "hi"), STORAGE[type_name]
    return lambda a, b: (np.multiply(a << 8 >> 8, b << 8 >> 8, dtype="i8") >> shift).astype(dtype)


@rule("mul", "mul24", "mad", "mad24", "madc", types=INTEGER_TYPES)
def _multiply(d: Decoder) -> Step | Form:
    t, half, adds = d.choice(INTEGER_TYPES), d.choice(("lo", "hi", "wide")), "mad" in d.name
    if half == "wide" and t.endswith("64"):
        raise d.malformed("there is no wider type than 64 bits")
    if d.name in ("mul", "mad") and half != "hi" and not d.modifiers:
        to = _wider(t) if half == "wide" else t
        return form(f"{d.name}.{half}", to, t, t, *[to] * adds)
    product, operands = _product(d, t, half), (d.result(t), *d.sources(t, t, *[t] * adds))
    if not adds:
        return elementwise(product, *operands)
    if d.name == "madc" or "cc" in d.modifiers:
        return _with_carry(d, lambda a, b, c: (product(a, b), c), *operands)
    if d.flag("sat"):
        return elementwise(lambda a, b, c: _saturate(product(a, b) + c.astype("i8")), *operands)
    return elementwise(lambda a, b, c: product(a, b) + c, *operands)


@rule("div", "rem", types=INTEGER_TYPES)
def _divide(d: Decoder) -> Step:
    t, wants_quotient = d.type(), d.name == "div"

    def divide(a: Array, b: Array) -> Array:
        rest = np.fmod(a, b)
        # PTX leaves division by zero to the machine, which gives all ones.
        return np.where(b == 0, ~b, (a - rest) // b if wants_quotient else rest)

    return elementwise(divide, d.result(t), *d.sources(t, t))


@rule("abs", "neg", types=INTEGER_TYPES)
def _sign(d: Decoder) -> Form:
    t = d.type()
    return form(d.name, t, t)


@rule("min", "max", types=(*INTEGER_TYPES, *_PAIRS))
def _extreme(d: Decoder) -> Step | Form:
    t, pick, clamps = d.type(), np.minimum if d.name == "min" else np.maximum, d.flag("relu")
    if t not in _PAIRS and not clamps:
        return form(d.name, t, t, t)
    function: Function = (lambda a, b: np.maximum(pick(a, b), 0)) if clamps else pick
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
