"""wgmma. The result is computed at once; the checker holds the operands until it is awaited."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilewright.sim import _core
from tilewright.sim.check.events import Actor, Completion, Unit
from tilewright.sim.check.lending import Loan
from tilewright.sim.isa.converge import whole_groups
from tilewright.sim.isa.decoder import Decoder, rule
from tilewright.sim.isa.groups import Groups
from tilewright.sim.isa.matrix import check_registers, fragment, register_type, take_shape
from tilewright.sim.isa.mma import take_bit_operation
from tilewright.sim.isa.operands import K_BYTES, Layout
from tilewright.sim.isa.product import (
    ELEMENT_BITS,
    Matrix,
    as_a_operand,
    as_fragments,
    has_native_product,
)
from tilewright.sim.isa.sparse import Metadata
from tilewright.sim.isa.swizzle import MatrixDescriptor
from tilewright.sim.limits import WARP_THREADS, WARPGROUP_THREADS
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand, Undefined, Vector
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.syntax import Group
from tilewright.sim.ptx.types import Array

_M = 64
_SPANS = (0, 128, 64, 32)

_Chunks = tuple[Array, Undefined | None]


@dataclass(slots=True)
class _InFlight:
    completion: Completion
    loans: list[Loan]


def _groups(block: Block) -> Groups[_InFlight]:
    return Groups()


@rule("wgmma.mma_async.sync.aligned")
def _mma(d: Decoder) -> Step:
    (m, n, k), saturates = take_shape(d), d.flag("satfinite")
    d_type, a_type, b_type = (d.choice(ELEMENT_BITS) for _ in range(3))
    width, is_sparse = ELEMENT_BITS[a_type], d.flag("sp")
    if take_bit_operation(d, a_type):
        raise d.malformed("wgmma has no .xor")
    if m != _M or n % 8 or not 8 <= n <= 256 or k * width != 8 * K_BYTES << is_sparse:
        raise d.malformed(f"m{m}n{n}k{k} is no shape of wgmma on .{a_type}")
    results = d.result_vector(register_type(d_type))
    check_registers(d, "D", results, m * n * ELEMENT_BITS[d_type] // 8 // WARPGROUP_THREADS)
    from_registers = bool(d.terms) and isinstance(d.terms[0], Group)
    a: Vector | Operand = d.source_vector("b32") if from_registers else d.source("b64")
    b, metadata = d.source("b64"), Metadata.of(d, k, width, False) if is_sparse else None
    accumulates = d.source("pred")
    sign = d.literal() * d.literal() if d_type != "s32" else 1
    a_is_k_major = not (width == 16 and not from_registers and d.literal())
    b_is_k_major = not (width == 16 and d.literal())
    written = frozenset(operand.register for operand in results.operands)
    read = frozenset(o.register for o in a.operands) if isinstance(a, Vector) else frozenset()
    read = frozenset(register for register in read if register.constant is None)
    if isinstance(a, Vector):
        check_registers(d, "A", a, m * K_BYTES // WARPGROUP_THREADS)
    d.lent += [*written, *read]
    a_layout = Layout.of(a_type, m, a_is_k_major, True, K_BYTES)
    b_layout = Layout.of(b_type, n, b_is_k_major, True, K_BYTES << is_sparse)
    is_native = not is_sparse and has_native_product(d_type, a_type, b_type, d_type)

    def fetch(block: Block, actor: Actor, bits: Operand, layout: Layout) -> _Chunks:
        value = block.uniform(bits, actor.threads)
        return layout.read(
            block, actor, block.rank, MatrixDescriptor.of(value, _SPANS[value >> 62])
        )

    def natively(
        block: Block, group: Threads, left: Vector | _Chunks, right: _Chunks, adds: bool
    ) -> bool:
        if right[1] or (isinstance(left, tuple) and left[1]):
            return False
        first = (left[0], a_is_k_major) if isinstance(left, tuple) else left
        operands = results, first, (right[0], b_is_k_major), results if adds else None
        return _core.multiply_halves(block.registers, group, *operands, k, a_type == "bf16", sign)

    def product(block: Block, group: Threads, held: Vector | _Chunks, chunks: _Chunks) -> Matrix:
        if isinstance(held, Vector):
            left = fragment(block, group, held, a_type, lambda x: as_a_operand(x, 32 // width))
        else:
            left = a_layout.decode(*held).arranged(lambda x: x.reshape(-1, 16, k >> is_sparse))
        left, right = left.scaled(sign), b_layout.decode(*chunks).arranged(np.transpose)
        if metadata:
            return metadata.times(block, group, left, right.arranged(lambda x: x[None]))
        return left.times(right)

    def multiply(block: Block, group: Threads) -> None:
        completion = Completion("wgmma.commit_group and wgmma.wait_group")
        actor = block.actor(group, Unit.WGMMA, completion, collective=True, pipeline=(n, d_type))
        left = a if isinstance(a, Vector) else fetch(block, actor, a, a_layout)
        right, adds = fetch(block, actor, b, b_layout), bool(block.uniform(accumulates, group))
        if not (is_native and natively(block, group, left, right, adds)):
            total = product(block, group, left, right).arranged(as_fragments)
            if adds:
                total = total.combined(np.add, fragment(block, group, results, d_type, lambda x: x))
            values, undefined = total.encode(d_type, saturates)
            block.registers.scatter(results, values, group, undefined)
        loans = block.lending.lend_to_wgmma(actor, written, read, adds)
        block.state(_groups).add(group, _InFlight(completion, loans))

    def action(block: Block, threads: Threads) -> None:
        for group in threads.groups(WARPGROUP_THREADS):
            multiply(block, group)

    return whole_groups(WARPGROUP_THREADS, action)


@rule("wgmma.fence.sync.aligned")
def _fence(d: Decoder) -> Step:
    return whole_groups(WARPGROUP_THREADS, lambda block, threads: block.lending.fence(threads))


@rule("wgmma.commit_group.sync.aligned")
def _commit(d: Decoder) -> Step:
    return whole_groups(WARP_THREADS, lambda block, threads: block.state(_groups).commit(threads))


@rule("wgmma.wait_group.sync.aligned")
def _wait(d: Decoder) -> Step:
    allowed = d.count()

    def action(block: Block, threads: Threads) -> None:
        now = block.machine.tick()
        loans: dict[int, list[Loan]] = {}
        for bits, work in block.state(_groups).wait(threads, allowed):
            work.completion.wait(block.subset(bits), now)
            loans.setdefault(bits, []).extend(work.loans)
        for bits, settled in loans.items():
            block.lending.settle(settled, bits)
        if not allowed:
            block.lending.drain(threads)

    return whole_groups(WARP_THREADS, action)
