"""The twin of a kernel, which has one more output for each launch: its records."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mlir import ir

from tilewright.explain.facts import block_limits
from tilewright.program import Program, TensorParam
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.options import Options
from tilewright.runtime.variant import Variant
from tilewright_ir import new_context
from tilewright_ir.attributes import MAX_REGISTERS, NAME, RECORDS
from tilewright_ir.types import buffer_type, integer
from tilewright_passes.analysis.registers import launch_registers
from tilewright_passes.analysis.structure import body
from tilewright_passes.edit import set_attribute
from tilewright_passes.mark_table import FINISH_CELLS


def twin_for(kernel: Kernel, target: str, args: Sequence[Any], blocks: int, marks: int) -> Kernel:
    """If the marks tempt `ptxas` to take registers that cost an SM a block, it is denied them."""
    plain = kernel.variant_for(*args)
    make = functools.partial(twin, kernel.program, target, plain.job.options, blocks, marks)
    free = make()
    limits = tuple(
        (symbol, launch_registers(info.threads, _blocks_per_sm(plain, symbol)))
        for symbol, info in plain.kernels.items()
        if _blocks_per_sm(free.variant_for(*args), symbol) < _blocks_per_sm(plain, symbol)
    )
    return make(limits) if limits else free


@functools.lru_cache(maxsize=16)
def twin(
    program: Program,
    target: str,
    options: Options,
    blocks: int,
    marks: int,
    registers: tuple[tuple[str, int], ...] = (),
) -> Kernel:
    """Until `tile-mark-time` the records are an unused argument, which steers no pass."""
    shape = blocks * marks + FINISH_CELLS, 2
    names = {call.symbol: f"records of {call.symbol}" for call in program.calls}
    with new_context(), ir.Location.unknown():
        module = ir.Module.parse(program.ir)
        for op in module.body.operations:
            attributes = {
                NAME: ir.StringAttr.get(names[op.sym_name.value]),
                RECORDS: ir.IntegerAttr.get(integer(64), blocks),
            }
            op.arg_attrs = ir.ArrayAttr.get([*op.arg_attrs, ir.DictAttr.get(attributes)])
            body(op).add_argument(buffer_type("global", shape, integer(32)), op.location)
            if most := dict(registers).get(op.sym_name.value):
                set_attribute(op, MAX_REGISTERS, most)
        text = module.operation.get_asm(enable_debug_info=True)
    tensors = (
        TensorParam(name, np.dtype(np.int32), shape, source="output", is_cleared=True)
        for name in names.values()
    )
    calls = (
        dataclasses.replace(call, arguments=(*call.arguments, names[call.symbol]))
        for call in program.calls
    )
    derived = dataclasses.replace(
        program,
        params=(*program.params, *tensors),
        calls=tuple(calls),
        ir=text,
        returns=(*program.returns, *names.values()),
    )
    return Kernel(derived, target, options)


def disturbances(symbol: str, plain: Variant, traced: Variant) -> Iterator[str]:
    """How the machine code of a twin differs in more than its marks."""
    before, after = plain.resources_of(symbol), traced.resources_of(symbol)
    if after.spill_bytes > before.spill_bytes:
        yield f"traced, it spills {after.spill_bytes:,} bytes, and otherwise {before.spill_bytes:,}"
    now, usual = (_blocks_per_sm(variant, symbol) for variant in (traced, plain))
    if now != usual:
        yield f"traced, its registers let {now} of its blocks onto an SM, and otherwise {usual}"
    yield from (f"traced, `ptxas` says: {note}" for note in after.notes if not before.notes)


def _blocks_per_sm(variant: Variant, symbol: str) -> int:
    used, threads = variant.resources_of(symbol), variant.kernels[symbol].threads
    return min(block_limits(used, threads, variant.machine.card).values())
