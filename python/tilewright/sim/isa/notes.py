"""Notes: instructions in `//@sim` comments, in which a compiler tells what its PTX cannot."""

from __future__ import annotations

import math

import numpy as np

from tilewright.sim.isa.decoder import Decoder, rule
from tilewright.sim.limits import MAX_LOCAL_BYTES
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.memory import SPACE_BASE
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Origin
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.syntax import Number, Text


def _name(d: Decoder) -> str:
    term = d.term()
    if not isinstance(term, Text):
        raise d.malformed("expected a name in quotes")
    return term.text


def _sizes(d: Decoder) -> list[int]:
    sizes = [item.value for item in d.items() if isinstance(item, Number)]
    if not sizes or not all(isinstance(size, int) and 0 < size < 1 << 31 for size in sizes):
        raise d.malformed("expected positive sizes in braces")
    return list(map(int, sizes))


@rule("index")
def _index(d: Decoder) -> Step:
    """The run ends at an index outside, since the access would go on to damage other buffers."""
    verb, t, name = d.choice(("read", "write", "use")), d.choice(("s32", "s64")), _name(d)
    starts, extents, shape = [d.source(t, item) for item in d.items()], _sizes(d), _sizes(d)
    if not len(starts) == len(extents) == len(shape):
        raise d.malformed("the starts, the extents and the shape differ in length")
    lasts = [size - extent for size, extent in zip(shape, extents, strict=True)]

    def step(block: Block, threads: Threads) -> None:
        use = f"is used as an index of {name}"
        columns = [block.defined(start, threads, use)[threads.select] for start in starts]
        outside = np.logical_or.reduce(
            [(column < 0) | (column > last) for column, last in zip(columns, lasts, strict=True)]
        )
        if not outside.any():
            return
        start = [int(column[outside.argmax()]) for column in columns]
        rows = zip(start, lasts, shape, strict=True)
        element = [max(first, size) if first > last else first for first, last, size in rows]
        message = f"a {verb} of {name}{element} is outside {name}, whose shape is {tuple(shape)}"
        help = (
            "only tensors mask their edges: keep the index inside, or put the access under an `if`"
        )
        block.halt("out-of-bounds", message, threads.pick(threads.index[outside]), help)

    return step


@rule("unset")
def _unset(d: Decoder) -> Step:
    what, result = f"{_name(d)}, which was never written", d.result("b8")

    def step(block: Block, threads: Threads) -> None:
        origin = Origin(what, block.witness("allocated", threads))
        block.registers.mark(result.id, threads.wide, origin)

    return step


@rule("unset.array")
def _unset_array(d: Decoder) -> Step:
    name, address, shape, element_bytes = _name(d), d.source("s64"), _sizes(d), d.count()
    size_bytes = math.prod(shape) * element_bytes
    if not 0 < size_bytes <= MAX_LOCAL_BYTES:
        raise d.malformed(f"local memory cannot hold {size_bytes:,} bytes")

    def describe(offset: int) -> str:
        return f"{name}{[int(n) for n in np.unravel_index(offset // element_bytes, shape)]}"

    def step(block: Block, threads: Threads) -> None:
        start, stride = (
            block.uniform(address, threads) - SPACE_BASE["local"],
            block.program.local_bytes,
        )
        if not 0 <= start <= stride - size_bytes:
            block.halt("out-of-bounds", f"{name} is not in local memory", threads)
        block.local.region.rows(size_bytes, flags=True)[threads.index * stride + start] = True
        block.local_names[range(start, start + size_bytes)] = describe

    return step


@rule("map")
def _map(d: Decoder) -> Step:
    term = d.term()
    address, result, size = d.source("u64", term), d.result("u64", term), d.source("u64")

    def step(block: Block, threads: Threads) -> None:
        use, simulated = "is used as the address of a tensor", block.machine.pointers.simulated
        columns = (block.defined(each, threads, use)[threads.select] for each in (address, size))
        rows = list(zip(*(column.tolist() for column in columns), strict=True))
        found = {row: simulated(*row) for row in set(rows)}
        block.registers.write(result, np.array([found[row] for row in rows], np.uint64), threads)

    return step
