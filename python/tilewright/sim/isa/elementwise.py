"""Steps for instructions in which each thread computes a value from its own registers.

The common ones have native kernels instead: see `Form`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.sim.isa.decoder import Decoder, computed, form, in_turn
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand, Registers
from tilewright.sim.machine.threads import Threads, to_bits
from tilewright.sim.ptx.types import STORAGE, Array

Function = Callable[..., Array]
# Given the sources' values and masks of their undefined bits, gives the mask of the result.
# Without one, any undefined byte in a source makes the whole result undefined.
Spread = Callable[[Sequence[Array], Sequence[Array]], Array]

_TYPE_NAMES = {dtype: name for name, dtype in STORAGE.items()}
_BYTE_MASKS = (
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little") * 255
).view(np.uint64)[:, 0]


def elementwise(
    function: Function, result: Operand, *sources: Operand, spread: Spread | None = None
) -> Step:
    """The step that computes `result = function(*sources)` in each thread."""
    return functools.partial(_apply, function, result, sources, spread)


def _apply(
    function: Function,
    result: Operand,
    sources: Sequence[Operand],
    spread: Spread | None,
    block: Block,
    threads: Threads,
) -> None:
    registers = block.registers
    values = [registers.read(source)[threads.select] for source in sources]
    suspects = [source for source in sources if registers.undefined_threads(source, threads)]
    marks = _undefined(registers, threads, sources, values, spread) if suspects else 0
    origin = registers.origin(suspects[0]) if marks else None
    registers.write(result, function(*values), threads)
    if origin:
        registers.mark(result.id, marks, origin)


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
    types = _TYPE_NAMES[result.dtype], _TYPE_NAMES[source.dtype]
    return computed(form("copy", *types), result, source)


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
