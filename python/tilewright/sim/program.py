"""Links a kernel and the functions that it calls into one list of decoded instructions."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tilewright.errors import LaunchError
from tilewright.sim import isa
from tilewright.sim.check.lending import watched_ops
from tilewright.sim.flow.polling import volatile_data
from tilewright.sim.flow.provenance import shared_variables
from tilewright.sim.machine.op import Op
from tilewright.sim.machine.order import schedule_order
from tilewright.sim.machine.registers import Register, RegisterPlan
from tilewright.sim.machine.stretch import Stretch, stretches
from tilewright.sim.ptx.parser import parse
from tilewright.sim.ptx.syntax import Function, Module
from tilewright.sim.symbols import Symbol, Symbols

if TYPE_CHECKING:
    from tilewright.sim.variables import Variables

_ORDERED_READ = re.compile(r"atom\.|ld(?!.*\.shared).*\.(volatile|relaxed|acquire)")


@dataclass(frozen=True, eq=False)
class Program:
    """A decoded kernel. The lists have one entry for each op."""

    entry: Function
    symbols: Symbols
    ops: list[Op]
    start: int
    ranks: list[int]
    starts_block: list[bool]
    watched: list[bool]
    stretches: list[Stretch | None]
    has_wgmma: bool
    registers: RegisterPlan
    local_bytes: int
    # Where dynamic shared memory begins, after the reserved and the static.
    dynamic_offset: int
    # The shared variables that an op may access, where they are known.
    extents: dict[Op, tuple[Symbol, ...]]
    volatile_data: frozenset[Op]

    def altered(self, change: Callable[[Op], Op]) -> Program:
        """The same program with other steps for some ops."""
        ops = list(map(change, self.ops))
        return replace(self, ops=ops, stretches=stretches(ops, self.starts_block, self.watched))

    @functools.cached_property
    def used(self) -> set[Register]:
        """The registers that some instruction reads."""
        return {register for op in self.ops for register in op.reads}

    @functools.cached_property
    def ordered_reads(self) -> list[Op]:
        """The atomics and strong loads whose results are used, and depend on who came first."""
        reads = (op for op in self.ops if _ORDERED_READ.match(op.opcode))
        return [op for op in reads if not self.used.isdisjoint(op.writes)]

    @functools.cached_property
    def sums_across_lanes(self) -> bool:
        opcodes = {op.opcode for op in self.ops}
        return any(".bfly" in x for x in opcodes) and any(x.startswith("fma") for x in opcodes)


@functools.lru_cache(maxsize=8)
def module(ptx: str) -> Module:
    return parse(ptx)


@functools.lru_cache(maxsize=8)
def load(ptx: str, entry: str | None, variables: Variables | None = None) -> Program:
    kernel = _choose_entry(module(ptx), entry)
    symbols = Symbols(module(ptx), kernel, variables)
    ops: list[Op] = []
    for function in symbols.functions:
        for instruction in symbols.bodies[function]:
            ops.append(isa.decode(symbols, function, instruction, len(ops)))
    symbols.place_pointees()
    # Callees rank first, so that threads inside a call catch up with those that skipped it.
    entries = [symbols.starts[function] for function in symbols.functions]
    ranks, starts_block = schedule_order(ops, entries)
    watched = watched_ops(ops)
    return Program(
        kernel,
        symbols,
        ops,
        symbols.starts[kernel],
        ranks,
        starts_block,
        watched,
        stretches(ops, starts_block, watched),
        any(op.lent and op.opcode.startswith("wgmma") for op in ops),
        symbols.registers,
        -(-symbols.sizes["local"] // 32) * 32,
        symbols.dynamic_offset,
        shared_variables(ops, starts_block, symbols.shared_bases),
        volatile_data(ops),
    )


def _choose_entry(module: Module, name: str | None) -> Function:
    entries = {f.name: f for f in module.functions.values() if f.is_entry and f.is_defined}
    if name in entries or (name is None and len(entries) == 1):
        return entries[name or next(iter(entries))]
    if not entries:
        raise LaunchError("the PTX defines no kernel (.entry)")
    problem = f"has no kernel named {name}" if name else "has several kernels"
    raise LaunchError(f"the PTX {problem}; choose an entry from: {', '.join(entries)}")
