"""How many registers the threads need, and how many they can have."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import BLOCKS_PER_SM
from tilewright_ir.targets import (
    MAX_THREAD_REGISTERS,
    REGISTER_FILES,
    REGISTERS_PER_SM,
    WARP_THREADS,
    in_register_grains,
)
from tilewright_ir.types import element_bytes, is_tile, shape_of, space_of

from .buffers import root_of
from .code_size import elements_held, may_be_registers
from .effects import accesses
from .mma import AROUND_WGMMA, plan_mma
from .structure import (
    LOOPS,
    Op,
    attribute,
    blocks,
    body,
    definer,
    enclosing,
    identity,
    ops,
    origin,
    threads_inside,
    threads_of,
    walk,
)

OVERHEAD = 32
"""Addresses, counters and temporaries, on top of the live tiles and local buffers."""
_ADDRESSES = 4
"""That an access to a tile needs, since a swizzle keeps them from being a constant apart."""


def tile_registers(value: ir.Value) -> int:
    """The 32-bit registers that each thread needs for a tile. A constant needs none."""
    if not is_tile(value) or isinstance(definer(value), tile.SplatOp | tile.UndefOp):
        return 0
    return -(-elements_held(value, origin(value)) * max(element_bytes(value), 1) // 4)


def peak_registers(kernel: tile.KernelOp) -> int:
    """An estimate that takes each op to reuse the registers of operands that die in it."""
    return _Liveness().peak(body(kernel), set()) + OVERHEAD


def crowded_statements(kernel: tile.KernelOp) -> list[Op]:
    """Those on tiles in the loops that lack the registers to hold all their addresses."""
    by_role: dict[int, tuple[Op, list[Op]]] = {}
    for op in walk(kernel, tile.ParallelOp | tile.ReadOp | tile.WriteOp):
        if enclosing(op, LOOPS) is not None:
            role = enclosing(op, tile.RoleOp) or kernel
            by_role.setdefault(identity(role), (role, []))[1].append(op)
    found, start = [], launch_registers(kernel.threads.value, attribute(kernel, BLOCKS_PER_SM, 1))
    for role, own in by_role.values():
        threads = threads_inside(role)
        changes = (op for op in walk(kernel, tile.SetRegistersOp) if threads_of(op).holds(threads))
        have = min((op.count.value for op in changes), default=start)
        addresses = _ADDRESSES * sum(bool(accesses(op, "shared", "global")) for op in own)
        if (
            addresses > OVERHEAD // 2
            and _Liveness().peak(body(role), set()) + OVERHEAD // 4 + addresses > have
        ):
            found += own
    return found


def _registers(value: ir.Value) -> int:
    if is_tile(value):
        return tile_registers(value)
    return math.prod(shape_of(value)) * element_bytes(value) // 4


def _operands(op: Op) -> set[ir.Value]:
    """Its tiles, and the local buffers that it touches."""
    found = set()
    for value in op.operands:
        if is_tile(value):
            found.add(value)
        elif space_of(value) == "local" and may_be_registers(root := root_of(value)):
            found.add(root)
    return found


class _Liveness:
    """It looks at each op and value once, however deep they lie."""

    def __init__(self) -> None:
        self._registers = cache(_registers)
        self._uses: dict[ir.Block, list[tuple[Op, set[ir.Value]]]] = {}

    def peak(self, block: ir.Block, outer: set[ir.Value]) -> int:
        """A local buffer is live from its first use, wherever it is allocated."""
        live, peak = set(outer), sum(map(self._registers, outer))
        uses = self._uses_in(block)
        held = _held_until_waits(op for op, _ in uses)
        first = {value: op for op, used in reversed(uses) for value in used if not is_tile(value)}
        for op, used in reversed(uses):
            live -= set(op.results) - outer
            live |= held.get(identity(op), set())
            if op.regions and not isinstance(op, tile.ParallelOp | tile.ReduceOp):
                through = live | used if isinstance(op, LOOPS) else live
                peak = max(peak, *(self.peak(inner, through) for inner in blocks(op)))
            live |= used | _operands(op) if isinstance(op, LOOPS) else used
            peak = max(peak, sum(map(self._registers, live)))
            live -= {value for value in used if first.get(value) is op} - outer
        return peak

    def _uses_in(self, block: ir.Block) -> list[tuple[Op, set[ir.Value]]]:
        if block not in self._uses:
            self._uses[block] = [(op, self._used_by(op)) for op in ops(block)]
        return self._uses[block]

    def _used_by(self, op: Op) -> set[ir.Value]:
        """Those from outside `op` that its regions use, or for a plain op its operands."""
        if not op.regions or isinstance(op, tile.ParallelOp | tile.ReduceOp):
            return _operands(op)
        used: set[ir.Value] = set()
        for block in blocks(op):
            uses = self._uses_in(block)
            own = {*block.arguments, *(value for other, _ in uses for value in other.results)}
            used |= {value for _, values in uses for value in values} - own
        return used if isinstance(op, LOOPS) else used | _operands(op)


def _held_until_waits(statements: Iterable[Op]) -> dict[int, set[ir.Value]]:
    """For each wait, the register operands of the products that may be in flight until then."""
    held: dict[int, set[ir.Value]] = {}
    flying: list[ir.Value] = []
    for op in statements:
        if isinstance(op, tile.GemmOp) and op.in_flight:
            flying.append(op.a)
        elif isinstance(op, tile.MmaWaitOp):
            held[identity(op)] = set(filter(is_tile, flying))
            flying = flying[max(len(flying) - op.pending.value, 0) :]
    return held


def launch_registers(threads: int, blocks_per_sm: int) -> int:
    """What each thread can have when that many blocks share an SM."""
    warps = -(-(-(-threads // WARP_THREADS) * blocks_per_sm) // REGISTER_FILES)
    each = in_register_grains(REGISTERS_PER_SM // REGISTER_FILES // WARP_THREADS // warps)
    return min(each, MAX_THREAD_REGISTERS)


def least_at_launch(kernel: tile.KernelOp) -> int:
    """`ptxas` fits each single wgmma into the registers at launch, whatever `setmaxnreg` adds."""
    gemms = (op for op in walk(kernel, tile.GemmOp) if attribute(op, "via") == "wgmma")
    return max((plan_mma(op).instruction_n // 2 + AROUND_WGMMA for op in gemms), default=0)
