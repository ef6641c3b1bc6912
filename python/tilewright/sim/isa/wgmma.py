"""wgmma. The result is computed at once; the checker holds the operands until it is awaited."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilewright.sim.check.events import Actor, Completion, Unit
from tilewright.sim.check.lending import Loan
from tilewright.sim.isa.converge import whole_groups
from tilewright.sim.isa.decoder import Decoder, rule
from tilewright.sim.isa.groups import Groups
from tilewright.sim.isa.matrix import check_registers, fragment, register_type, take_shape
from tilewright.sim.isa.mma import take_bit_operation
from tilewright.sim.isa.operands import K_BYTES, shared_operand
from tilewright.sim.isa.product import ELEMENT_BITS, Matrix, as_a_operand, as_fragments
from tilewright.sim.isa.sparse import Metadata
from tilewright.sim.isa.swizzle import MatrixDescriptor
from tilewright.sim.limits import WARP_THREADS, WARPGROUP_THREADS
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand, Vector
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.syntax import Group

_M = 64
_SPANS = (0, 128, 64, 32)


@dataclass(frozen=True)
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

    def operand(
        block: Block, actor: Actor, bits: Operand, t: str, extent: int, is_k_major: bool
    ) -> Matrix:
        value = block.uniform(bits, actor.threads)
        matrix = MatrixDescriptor.of(value, _SPANS[value >> 62])
        k_bytes = K_BYTES << (is_sparse and bits is b)
        return shared_operand(
            block, actor, block.rank, matrix, t, extent, is_k_major, k_bytes=k_bytes
        )

    def multiply(block: Block, group: Threads) -> None:
        completion = Completion("wgmma.commit_group and wgmma.wait_group")
        actor = block.actor(group, Unit.WGMMA, completion, collective=True, pipeline=(n, d_type))
        if isinstance(a, Vector):
            left = fragment(block, group, a, a_type, lambda x: as_a_operand(x, 32 // width))
        else:
            left = operand(block, actor, a, a_type, m, a_is_k_major)
            left = left.arranged(lambda x: x.reshape(-1, 16, k >> is_sparse))
        right = operand(block, actor, b, b_type, n, b_is_k_major).arranged(np.transpose)
        if metadata:
            total = metadata.times(
                block, group, left.scaled(sign), right.arranged(lambda x: x[None])
            )
        else:
            total = left.scaled(sign).times(right)
        total, adds = total.arranged(as_fragments), block.uniform(accumulates, group)
        if adds:
            total = total.combined(np.add, fragment(block, group, results, d_type, lambda x: x))
        values, undefined = total.encode(d_type, saturates)
        block.registers.scatter(results, values, group, undefined)
        loans = block.lending.lend_to_wgmma(actor, written, read, bool(adds))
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
        for bits, work in block.state(_groups).wait(threads, allowed):
            work.completion.wait(block.subset(bits), now)
            block.lending.settle(work.loans, bits)
        if not allowed:
            block.lending.drain(threads)

    return whole_groups(WARP_THREADS, action)
