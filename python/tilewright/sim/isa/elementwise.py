"""Steps for instructions in which each thread computes a value from its own registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.sim.isa.decoder import Decoder, in_turn
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand, Registers
from tilewright.sim.machine.threads import Threads, to_bits
from tilewright.sim.ptx.types import Array

Function = Callable[..., Array]
# Given the sources' values and masks of their undefined bits, gives the mask of the result.
# Without one, any undefined byte in a source makes the whole result undefined.
Spread = Callable[[Sequence[Array], Sequence[Array]], Array]

_BYTE_MASKS = (
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little") * 255
).view(np.uint64)[:, 0]


def elementwise(
    function: Function, result: Operand, *sources: Operand, spread: Spread | None = None
) -> Step:
    """The step that computes `result = function(*sources)` in each thread."""
    steps = _Steps(function, result, sources, spread)
    if len(sources) > 3 or any(source.negated for source in sources):
        return steps.general
    return (steps.unary, steps.binary, steps.ternary)[len(sources) - 1]


class _Steps:
    """Most of a run is spent here, so defined operands get a step for each number of sources.

    This is a class because a closure is a score of objects for the garbage collector to visit.
    """

    __slots__ = ("_function", "_places", "_result", "_sources", "_spread")

    def __init__(
        self, function: Function, result: Operand, sources: Sequence[Operand], spread: Spread | None
    ) -> None:
        self._function, self._result = function, result
        self._sources, self._spread = sources, spread
        self._places = tuple(n for o in (result, *sources) for n in (o.view, o.row, o.id))

    def unary(self, block: Block, threads: Threads) -> None:
        view, row, mark, av, ar, a = self._places
        views, marks, at = block.registers.views, block.registers.undefined, threads.select
        if marks[a] & threads.wide:
            self.general(block, threads)
        else:
            views[view][row, at] = self._function(views[av][ar, at])
            marks[mark] &= threads.others

    def binary(self, block: Block, threads: Threads) -> None:
        view, row, mark, av, ar, a, bv, br, b = self._places
        views, marks, at = block.registers.views, block.registers.undefined, threads.select
        if (marks[a] | marks[b]) & threads.wide:
            self.general(block, threads)
        else:
            views[view][row, at] = self._function(views[av][ar, at], views[bv][br, at])
            marks[mark] &= threads.others

    def ternary(self, block: Block, threads: Threads) -> None:
        view, row, mark, av, ar, a, bv, br, b, cv, cr, c = self._places
        views, marks, at = block.registers.views, block.registers.undefined, threads.select
        if (marks[a] | marks[b] | marks[c]) & threads.wide:
            self.general(block, threads)
        else:
            values = views[av][ar, at], views[bv][br, at], views[cv][cr, at]
            views[view][row, at] = self._function(*values)
            marks[mark] &= threads.others

    def general(self, block: Block, threads: Threads) -> None:
        registers, sources = block.registers, self._sources
        values = [registers.read(source)[threads.select] for source in sources]
        suspects = [source for source in sources if registers.undefined[source.id] & threads.wide]
        marks = _undefined(registers, threads, sources, values, self._spread) if suspects else 0
        origin = registers.origin(suspects[0]) if marks else None
        registers.write(self._result, self._function(*values), threads)
        if origin:
            registers.mark(self._result.id, marks, origin)


def _undefined(
    registers: Registers,
    threads: Threads,
    sources: Sequence[Operand],
    values: Sequence[Array],
    spread: Spread | None,
) -> int:
    if spread is None:
        union = 0
        for source in sources:
            union |= registers.undefined_threads(source, threads)
        return union * 255
    masks = [
        _BYTE_MASKS[registers.undefined_codes(source)[threads.select]].astype(
            np.bool_ if source.dtype.kind == "b" else f"u{source.dtype.itemsize}"
        )
        for source in sources
    ]
    flags = np.ascontiguousarray(spread(values, masks)).view(np.uint8) != 0
    codes = np.zeros(threads.width, np.uint8)
    codes[threads.select] = np.packbits(
        flags.reshape(len(threads.index), -1), axis=1, bitorder="little"
    )[:, 0]
    return to_bits(codes)


def moves_bits(function: Function, data_sources: int) -> Spread:
    """For a function that only rearranges its first sources' bits, as the others direct."""

    def spread(values: Sequence[Array], masks: Sequence[Array]) -> Array:
        data = [m.view(v.dtype) for m, v in zip(masks[:data_sources], values, strict=False)]
        moved = np.array(function(*data, *values[data_sources:]))
        for control in masks[data_sources:]:
            moved[control != 0] = ~np.zeros((), moved.dtype)
        return moved

    return spread


def by_parts(values: Sequence[Array], masks: Sequence[Array]) -> Array:
    """For functions in which each part of the result depends on the same part of each source."""
    return np.asarray(np.bitwise_or.reduce(masks))


def copy(result: Operand, source: Operand) -> Step:
    if source.negated:
        return elementwise(lambda a: a, result, source)
    return functools.partial(_copy, result, source)


def _copy(result: Operand, source: Operand, block: Block, threads: Threads) -> None:
    registers, at = block.registers, threads.select
    views, marks = registers.views, registers.undefined
    views[result.view][result.row, at] = views[source.view][source.row, at]
    inherited = marks[source.id] & threads.wide
    marks[result.id] &= threads.others
    if inherited:
        registers.mark(result.id, inherited, registers.origin(source))


def two_results(
    d: Decoder, first: tuple[Function, Operand], second: tuple[Function, Operand], *sources: Operand
) -> Step:
    """Computes two results, either of which may be a source too."""
    held = d.scratch("second result", "pred" if second[1].dtype.kind == "b" else "u32")
    return in_turn(
        elementwise(second[0], held, *sources),
        elementwise(*first, *sources),
        copy(second[1], held),
    )
