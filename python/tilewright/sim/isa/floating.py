"""Floating-point arithmetic. Approximate instructions give the correctly rounded result."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from tilewright.sim.isa import decoder, float64, formats
from tilewright.sim.isa.decoder import Decoder, Form, Unsupported, rule
from tilewright.sim.isa.elementwise import Function, by_parts, elementwise
from tilewright.sim.isa.formats import F32, FORMATS, Format
from tilewright.sim.machine.op import Step
from tilewright.sim.ptx.types import STORAGE, Array, unsigned
from tilewright.sim.tma.fields import FILL_NAN

FLOAT_TYPES = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f32x2", "f64")
_SINGLES = ("f32", "f32x2")
_ROUNDINGS = ("rn", "rz", "rm", "rp")

_NEAREST: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "fma": float64.fma,
}
_APPROXIMATE: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}


def format_of(type_name: str) -> Format:
    if type_name.removesuffix("x2") not in FORMATS:
        raise Unsupported(f".{type_name} is no floating-point type")
    return FORMATS[type_name.removesuffix("x2")]


def _native(d: Decoder, name: str, type_name: str, count: int) -> Form:
    """An operation on float32 values, or on pairs of them, that rounds to nearest."""
    option = (
        d.flag("ftz") | d.flag("sat") << 1 | (name[:3] in ("min", "max") and d.flag("NaN")) << 2
    )
    return decoder.form(f"{name}.f32", *[type_name] * (1 + count), option=option)


def _in_float64(name: str, rounding: str) -> Function:
    """An operation on narrower floats whose result can be rounded again without harm."""
    total = functools.partial(formats.sum_to_odd, rounding=rounding)
    exact: dict[str, Function] = {
        "add": total,
        "sub": lambda a, b: total(a, -b),
        "fma": lambda a, b, c: total(a * b, c),
    }
    function = (_NEAREST | _APPROXIMATE | exact)[name]
    return lambda *values: function(*(value.astype(np.float64) for value in values))


def _then(first: Function, second: Callable[[Array], Array]) -> Function:
    return lambda *values: second(first(*values))


def _on_each(prepare: Callable[[Array], Array], function: Function) -> Function:
    return lambda *values: function(*map(prepare, values))


def _step(d: Decoder, type_name: str, function: Function, count: int) -> Step:
    """Applies a function from values to values that the type holds exactly."""
    form = format_of(type_name)
    if d.flag("ftz"):
        function = _then(_on_each(form.flush, function), form.flush)
    if d.flag("sat"):
        function = _then(function, formats.saturate)
    if d.flag("relu"):
        function = _then(function, formats.relu)
    operands = d.result(type_name), *d.sources(*[type_name] * count)
    if type_name in ("f32", "f64"):
        return elementwise(function, *operands)
    storage = STORAGE[type_name]

    def on_bits(*bits: Array) -> Array:
        values = function(*(form.decode(np.ascontiguousarray(part)) for part in bits))
        return values.astype(form.dtype).view(storage)

    return elementwise(on_bits, *operands, spread=by_parts if type_name.endswith("x2") else None)


@functools.cache
def _rounded(name: str, form: Format, rounding: str, flushes: bool) -> Function:
    if form.dtype == np.float64:
        nearest = (_NEAREST | _APPROXIMATE)[name]
        return nearest if rounding == "rn" else float64.directed(name, nearest, rounding)
    if rounding == "rn" and name in ("add", "sub", "mul"):  # float32 has bits enough for halves.
        return _then(_NEAREST[name], lambda x: form.decode(form.encode(x)))
    if flushes and form is F32:  # Whether a result is subnormal is decided at full precision.
        unbounded = dataclasses.replace(form, least_exponent=4 * form.least_exponent)
        return _then(_in_float64(name, rounding), lambda x: unbounded.round(x, rounding))
    return _then(_in_float64(name, rounding), lambda x: form.decode(form.encode(x, rounding)))


@rule("add", "sub", "mul", "fma", "mad", "div", "rcp", "sqrt", *_APPROXIMATE, types=FLOAT_TYPES)
def _arithmetic(d: Decoder) -> Step | Form:
    t, name = d.type(), "fma" if d.name == "mad" else d.name
    if t == "f32" and name in ("add", "sub", "fma") and (half := d.option(("f16", "bf16"))):
        return _mixed(d, name, half)
    if name == "fma" and "16" in t and d.flag("oob"):
        return _zeroing_fill(d, t)
    rounding = "rn" if name in _APPROXIMATE else d.option(_ROUNDINGS, "rn")
    is_rough = d.option(("approx", "full")) == "approx" and name == "div"
    count = 3 if name == "fma" else 2 if name in ("add", "sub", "mul", "div") else 1
    if t in _SINGLES and rounding == "rn":
        return _native(d, "div.approx" if is_rough else name, t, count)
    return _step(d, t, _rounded(name, format_of(t), rounding, "ftz" in d.modifiers), count)


def _zeroing_fill(d: Decoder, type_name: str) -> Step:
    """An fma that gives 0 where a factor is the NaN that a tensor map fills with."""
    t, kept = "b32" if "x2" in type_name else "b16", list(d.terms)
    function = _rounded("fma", format_of(type_name), d.option(("rn",), "rn"), False)
    fma, mask = _step(d, type_name, function, 3), d.scratch("the mask of fma.oob", t)
    result, a, b = d.result(t, kept[0]), d.source(t, kept[1]), d.source(t, kept[2])

    def ordinary(*factors: Array) -> Array:
        is_fill = [np.ascontiguousarray(x).view(np.uint16) & 0x7FFF == FILL_NAN for x in factors]
        return (np.uint16(0xFFFF) * ~(is_fill[0] | is_fill[1])).view(mask.dtype)

    masking = elementwise(np.bitwise_and, result, result, mask)
    return decoder.in_turn(elementwise(ordinary, mask, a, b), fma, masking)


def _mixed(d: Decoder, name: str, half: str) -> Step:
    """A float32 operation in which every source but the last is a half."""
    function, widen = _rounded(name, F32, d.option(_ROUNDINGS, "rn"), False), FORMATS[half].decode
    if d.flag("sat"):
        function = _then(function, formats.saturate)
    operands = d.result("f32"), *d.sources(*[half] * (2 if name == "fma" else 1), "f32")
    return elementwise(lambda *values: function(*map(widen, values[:-1]), values[-1]), *operands)


@rule("abs", "neg", types=FLOAT_TYPES)
def _sign(d: Decoder) -> Step | Form:
    if (t := d.type()) in _SINGLES:
        return _native(d, d.name, t, 1)
    return _step(d, t, np.abs if d.name == "abs" else np.negative, 1)


@rule("copysign")
def _copysign(d: Decoder) -> Step:
    return _step(d, d.type(), lambda a, b: np.copysign(b, a), 2)


def extreme(a: Array, b: Array, is_max: bool, keeps_nan: bool = False) -> Array:
    """The larger or smaller, where -0 is less than 0 and a NaN loses unless it is kept."""
    low, high = (b, a) if is_max else (a, b)
    wins = (low < high) | (a == b) & np.signbit(low)
    return np.where(wins | np.isnan(a if keeps_nan else b), a, b)


@rule("min", "max", types=FLOAT_TYPES)
def _extreme(d: Decoder) -> Step:
    count = 3 if len(d.terms) == 4 else 2
    if "abs" not in d.modifiers and (t := d.option(_SINGLES)):
        return d.compute(_native(d, d.name + "3" * (count == 3), t, count))
    pick = functools.partial(extreme, is_max=d.name == "max", keeps_nan=d.flag("NaN"))
    function: Function = pick if count == 2 else lambda a, b, c: pick(pick(a, b), c)
    if d.flag("abs"):
        function = _on_each(np.abs, function)
    if count == 2 and d.flag("xorsign"):
        size = function
        return _step(
            d, d.type(), lambda a, b: size(a, b) * np.copysign(1, a) * np.copysign(1, b), 2
        )
    return _step(d, d.type(), function, count)


@rule("testp")
def _testp(d: Decoder) -> Step:
    t = d.type()
    form = format_of(t)

    def is_subnormal(a: Array) -> Array:
        return np.asarray((form.flush(a) == 0) & (a.view(unsigned(a.itemsize)) << 1 != 0))

    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: ~np.isnan(a),
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & ~is_subnormal(a),
        "subnormal": is_subnormal,
    }
    return elementwise(tests[d.choice(tests)], d.result("pred"), d.source(t))
