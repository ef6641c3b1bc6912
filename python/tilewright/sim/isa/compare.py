"""Comparison and selection."""

from __future__ import annotations

import functools

import numpy as np

from tilewright.sim.isa.decoder import Decoder, Form, Unsupported, computed, form, in_turn, rule
from tilewright.sim.isa.elementwise import Function, copy, elementwise, two_results
from tilewright.sim.isa.floating import FLOAT_TYPES, format_of
from tilewright.sim.isa.formats import F32
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand
from tilewright.sim.ptx.types import INTEGER_TYPES, STORAGE, Array, bits_type

_COMPARISONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
_FLOAT_COMPARISONS: dict[str, Function] = _COMPARISONS | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_TYPES = (*INTEGER_TYPES, *FLOAT_TYPES)
_COMBINATIONS = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _comparison(d: Decoder, type_name: str) -> Function:
    """Compares two sources. A packed type gives two answers for each thread."""
    if type_name not in FLOAT_TYPES:
        return _COMPARISONS[d.choice(_COMPARISONS)]
    compare, kind = _FLOAT_COMPARISONS[d.choice(_FLOAT_COMPARISONS)], format_of(type_name)
    flushes = d.flag("ftz")
    if type_name in ("f32", "f64") and not flushes:
        return compare

    def value(bits: Array) -> Array:
        values = kind.decode(np.ascontiguousarray(bits))
        return kind.flush(values) if flushes else values

    return lambda a, b: compare(value(a), value(b))


def _combined(d: Decoder, type_name: str) -> tuple[Function, list[Operand]]:
    """The function that folds in the optional predicate, and all the sources."""
    sources, name = d.sources(type_name, type_name), d.option(_COMBINATIONS)
    if not name:
        return (lambda answer: answer), sources
    return _COMBINATIONS[name], [*sources, d.source("pred")]


@functools.cache
def _predicate(type_name: str, name: str, combination: str, flushes: bool, negates: bool) -> Form:
    """The kernel takes the answers for less, equal, greater and unordered, by the third source."""
    compare = (_FLOAT_COMPARISONS if type_name in FLOAT_TYPES else _COMPARISONS)[name]
    answers = np.tile(compare(np.array([0, 0, 1, np.nan]), np.array([1, 0, 0, 0])) ^ negates, 2)
    if combination:
        answers = _COMBINATIONS[combination](answers, np.arange(8) >= 4)
    option = int(np.packbits(answers, bitorder="little")[0]) << 4 | flushes
    kernel = "setp.float" if type_name in FLOAT_TYPES else "setp"
    return form(kernel, "pred", type_name, type_name, *["pred"] * bool(combination), option=option)


@rule("setp")
def _setp(d: Decoder) -> Step:
    t, results = d.choice(_TYPES), [d.result("pred", item) for item in d.items()]
    if not 1 <= len(results) <= 2:
        raise d.malformed("expected one or two results")
    if t not in (*INTEGER_TYPES, "f32", "f64"):
        return _compare_halves(d, t, results)
    name = d.choice(_FLOAT_COMPARISONS if t in FLOAT_TYPES else _COMPARISONS)
    how = t, name, d.option(_COMBINATIONS), t in FLOAT_TYPES and d.flag("ftz")
    sources = d.sources(*_predicate(*how, False).sources)
    first = computed(_predicate(*how, False), results[0], *sources)
    if len(results) == 1:
        return first
    held = d.scratch("second result", "pred")
    return in_turn(computed(_predicate(*how, True), held, *sources), first, copy(results[1], held))


def _compare_halves(d: Decoder, t: str, results: list[Operand]) -> Step:
    compare, (combine, sources) = _comparison(d, t), _combined(d, t)

    def first(a: Array, b: Array, *c: Array) -> Array:
        return combine(compare(a, b)[::2] if t.endswith("x2") else compare(a, b), *c)

    def second(a: Array, b: Array, *c: Array) -> Array:
        return combine(compare(a, b)[1::2] if t.endswith("x2") else ~compare(a, b), *c)

    if len(results) == 1:
        return elementwise(first, results[0], *sources)
    return two_results(d, (first, results[0]), (second, results[1]), *sources)


@rule("set")
def _set(d: Decoder) -> Step:
    to, t = d.choice(_TYPES), d.choice(_TYPES)
    if to in FLOAT_TYPES and to.endswith("x2") != t.endswith("x2"):
        raise Unsupported(f"a comparison of .{t} does not fit .{to}")
    storage, parts = STORAGE[bits_type(STORAGE[to].itemsize)], 1 + t.endswith("x2")
    compare, result = _comparison(d, t), d.result(bits_type(storage.itemsize))
    combine, sources = _combined(d, t)
    true = ~np.zeros(1, f"u{storage.itemsize // parts}")
    if to in FLOAT_TYPES:
        true = format_of(to).encode(np.ones(1, np.float32))

    def answer(a: Array, b: Array, *c: Array) -> Array:
        answers = combine(compare(a, b), *(np.repeat(flags, parts) for flags in c))
        return np.asarray(answers * true).view(storage)

    return elementwise(answer, result, *sources)


@rule("selp")
def _selp(d: Decoder) -> Form:
    t = d.type()
    return form("selp", t, t, t, "pred")


@rule("slct")
def _slct(d: Decoder) -> Step:
    t, by, flushes = d.type(), d.type(), d.flag("ftz")

    def picks_first(c: Array) -> Array:
        return np.asarray((F32.flush(c) if flushes else c) >= 0)

    result, (a, b, c), choice = d.result(t), d.sources(t, t, by), d.scratch("the choice", "pred")
    choose = computed(form("selp", t, t, t, "pred"), result, a, b, choice)
    return in_turn(elementwise(picks_first, choice, c), choose)
