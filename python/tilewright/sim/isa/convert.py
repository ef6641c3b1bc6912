"""Conversions between number types."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tilewright.sim.isa import decoder, formats
from tilewright.sim.isa.decoder import Decoder, Form, Unsupported, rule
from tilewright.sim.isa.elementwise import elementwise
from tilewright.sim.isa.floating import format_of
from tilewright.sim.isa.formats import F32, ROUNDINGS
from tilewright.sim.machine.op import Step
from tilewright.sim.ptx.types import INTEGER_TYPES, STORAGE, Array, DType, bits_type, unsigned

_TO_INTEGRAL = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}

# The conversions that have a native kernel, where they only round to nearest.
_NATIVE = ("f32.f16", "f32.bf16", "f32.integer", "f16.f32", "bf16.f32", "f16x2.f32", "bf16x2.f32")

_Stage = Callable[[Array], Array]


@rule("cvt")
def _cvt(d: Decoder) -> Step | Form:
    to, source = d.type(), d.type()
    if to in INTEGER_TYPES and source in INTEGER_TYPES:
        return _clamp(d, to, source) if d.flag("sat") else decoder.form("copy", to, source)
    kernel = f"{to}.{'integer' if source in INTEGER_TYPES else source}"
    if kernel in _NATIVE and d.modifiers in ([], ["rn"]):
        d.ignore("rn")
        sources = [source] * (1 + to.endswith("x2"))
        return decoder.form(f"cvt.{kernel}", bits_type(STORAGE[to].itemsize), *sources)
    if source.endswith("x2") and not to.endswith("x2"):
        raise Unsupported(f"a pair of values does not fit .{to}")
    flushes = d.flag("ftz")
    stages = _reading(source, flushes)
    if integral := d.option(_TO_INTEGRAL):
        stages.append(_TO_INTEGRAL[integral])
    if to in INTEGER_TYPES:
        d.ignore("sat")
        stages.append(lambda values: _to_integer(values, STORAGE[to], source == "f64"))
    else:
        stages += _writing(d, to, source, flushes)

    def convert(values: Array) -> Array:
        for stage in stages:
            values = stage(values)
        return values

    result = d.result(to if to in INTEGER_TYPES else f"b{8 * STORAGE[to].itemsize}")
    if not to.endswith("x2"):
        return elementwise(convert, result, d.source(source))

    def pack(parts: Array) -> Array:
        if to == "e2m1x2":
            return np.asarray(parts[::2] | parts[1::2] << 4)
        return parts.view(STORAGE[to])

    if source.endswith("x2"):
        return elementwise(lambda a: pack(convert(a)), result, d.source(source))

    def interleave(high: Array, low: Array) -> Array:
        both = np.empty(2 * len(low), low.dtype)
        both[::2], both[1::2] = low, high
        return both

    def spread(values: Sequence[Array], masks: Sequence[Array]) -> Array:
        part = unsigned(format_of(to).dtype.itemsize)
        return pack((interleave(*masks) != 0) * ~np.zeros((), part))

    operands = result, *d.sources(source, source)
    return elementwise(lambda a, b: pack(convert(interleave(a, b))), *operands, spread=spread)


def _clamp(d: Decoder, to: str, source: str) -> Step:
    ranges = np.iinfo(STORAGE[to]), np.iinfo(STORAGE[source])
    low, high = max(r.min for r in ranges), min(r.max for r in ranges)
    return elementwise(lambda values: np.clip(values, low, high), d.result(to), d.source(source))


def _reading(source: str, flushes: bool) -> list[_Stage]:
    """From a source's bits to floats that hold it exactly, or rounded to odd."""
    if source in INTEGER_TYPES:
        return [lambda values: values]
    if source in ("f32", "f64"):
        return [F32.flush] if flushes and source == "f32" else []
    form = format_of(source)
    if source == "e2m1x2":
        return [lambda bits: form.decode(np.stack([bits & 15, bits >> 4], axis=1).ravel())]
    return [lambda bits: form.decode(np.ascontiguousarray(bits))]


def _writing(d: Decoder, to: str, source: str, flushes: bool) -> list[_Stage]:
    form, rounding, finite = format_of(to), d.option(ROUNDINGS, "rn"), d.flag("satfinite")
    stages: list[_Stage] = []
    if source in INTEGER_TYPES:
        if to == "f64" and rounding != "rn":
            stages.append(lambda values: _integer_to_f64(values, rounding))
        else:
            stages.append((lambda values: values.astype("f8")) if to == "f64" else _integer_to_odd)
    if d.flag("sat"):
        stages.append(formats.saturate)
    if d.flag("relu"):
        stages.append(formats.relu)
    if to == "ue8m0x2":
        return [*stages, lambda values: _to_exponent(values, rounding, finite)]
    stages.append(lambda values: form.encode(values, "rn" if to == "f64" else rounding, finite))
    if flushes and to == "f32":
        stages.append(lambda bits: F32.flush(bits.view(np.float32)).view(np.uint32))
    return stages


def _nearest_and_error(values: Array) -> tuple[Array, Array]:
    low = values & 0x7FF
    high, rest = (values - low).astype(np.float64), low.astype(np.float64)
    nearest = high + rest
    return nearest, rest - (nearest - high)


def _integer_to_odd(values: Array) -> Array:
    if values.itemsize < 8:
        return values.astype(np.float64)
    return formats.to_odd(*_nearest_and_error(values))


def _integer_to_f64(values: Array, rounding: str) -> Array:
    nearest, error = _nearest_and_error(values.astype(f"{values.dtype.kind}8"))
    toward = {"rm": -np.inf, "rp": np.inf}.get(rounding, 0.0)
    overshot = (error != 0) & ((error > 0) == (toward > nearest))
    return np.where(overshot, np.nextafter(nearest, toward), nearest)


def _to_integer(values: Array, dtype: DType, from_f64: bool) -> Array:
    info, values = np.iinfo(dtype), values.astype(np.float64)
    inside = np.maximum(values, info.min).astype(dtype)
    clamped = np.where(values >= float(info.max), dtype.type(info.max), inside)
    # NaN becomes zero, except that the 64-bit converter gives only the top bit.
    nan = np.array(1 << info.bits - 1 if from_f64 or info.bits == 64 else 0, np.uint64)
    return np.where(np.isnan(values), nan.astype(dtype), clamped)


def _to_exponent(values: Array, rounding: str, finite: bool) -> Array:
    bits = np.abs(values.astype(np.float32)).view(np.uint32)
    rounds_up = (bits & 0x7FFFFF != 0) & (bits > 0x400000) & (rounding == "rp")
    exponent = np.minimum((bits >> 23) + rounds_up, 254 if finite else 255)
    return np.where(np.isnan(values), 255, exponent).astype(np.uint8)


@rule("cvt.pack.sat")
def _cvt_pack(d: Decoder) -> Step:
    to = d.choice([f"{kind}{bits}" for kind in "us" for bits in (2, 4, 8, 16)])
    bits = int(to[1:])
    low = -(1 << bits - 1) if to[0] == "s" else 0
    d.ignore("s32", "b32")

    def pack(a: Array, b: Array, rest: Array | int = 0) -> Array:
        upper, lower = (np.clip(x, low, low + (1 << bits) - 1) & (1 << bits) - 1 for x in (a, b))
        return np.asarray(rest << 2 * bits | upper << bits | lower)

    return elementwise(pack, d.result("b32"), *d.sources(*["s32"] * (2 if bits == 16 else 3)))
